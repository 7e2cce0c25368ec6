"""Ranking sources, with useless ones planted among them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.theory import bounds_of
from robust_transfer.experiment.running.learning import Learner, pretrained, stage_cache
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger
from robust_transfer_plugins.algorithms.heads.ranking import greedy_order
from small import command, learn, small, small_file

SOURCE = {"objective": "certified", "epochs": 8, "learning_rate": 0.1, "ramp": 0, "lam": 0.01}
MTRL = {"source": SOURCE, "target": {"objective": "certified", "lam": 0.01}}
MODELS = {"algorithm": {"name": "arerm"}, "auxiliary": "sources", "representation": "identity"}
USEFUL = {"b-useful", "d-useful"}


def planted(seed=0, real=False, only=None, held_out_sign=1):
    """The target is x0 + x1. Two sources each see a part; the others are noise or about x4."""
    rng, parts = np.random.default_rng(seed), []
    rules = {"a-noise": {}, "b-useful": {0: 1, 1: 0.3}, "c-other": {4: 1}}
    rules |= {"d-useful": {0: 0.3, 1: 1}, "e-noise": {}, "target": {0: 1, 1: 1}}
    for name, rule in rules.items():
        x, noise = rng.normal(size=(100, 6)), rng.normal(size=100)
        y = sum(x[:, j] * w for j, w in rule.items()) + noise * (0.1 if rule else 1)
        split = np.where((np.arange(100) < 60) | (name != "target"), "train", "test")
        y = y * np.where(split == "test", held_out_sign, 1)
        if only is None or name in (*only, "target"):
            parts.append((x, 1e4 * (y + 5) if real else (y > 0).astype(int), [name] * 100, split))
    columns = (np.concatenate(column) for column in zip(*parts, strict=True))
    np.savez("planted.npz", **dict(zip(("x", "y", "task", "split"), columns, strict=True)))
    return {"name": "arrays", "path": "planted.npz", "target_task": "target"}


def kept(learner):
    return {entry["name"] for entry in learner.ledger.facts["ranking"] if entry["kept"]}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("way", [{"algorithm": MTRL}, MODELS], ids=["tasks", "models"])
def test_the_useful_sources_are_kept(way, real, seed):
    learner, _ = learn(small(data=planted(seed, real), ranking={"keep": 2}, **way))
    assert kept(learner) == USEFUL
    trained_on = {
        task.name
        for path, fitted in learner.ledger.fits.items()
        for task in fitted.stage.tasks
        if path.startswith("pretrain/")
    }
    assert trained_on == USEFUL


def test_networks_are_ranked_under_attack():
    source = {"objective": "standard", "epochs": 8, "learning_rate": 0.03}
    network = {"name": "mlp", "hidden": [], "features": 16}
    config = small(data=planted(), representation=network, algorithm={"source": source})
    learner, _ = learn(config, "ranking=true")
    ranking = learner.ledger.facts["ranking"]
    assert {entry["name"] for entry in ranking[:2]} == USEFUL
    assert len(kept(learner)) == len(learner.job.tasks.sources) == 5
    assert "sources_chosen_by" not in learner.ledger.facts


@pytest.mark.parametrize(("keep", "warned"), [(2, False), (4, True)])
def test_keeping_a_useless_source_is_warned_of(keep, warned):
    learner, _ = learn(small(data=planted(), ranking={"keep": keep}, **MODELS))
    assert any("no better than a constant" in text for text in learner.ledger.warnings) == warned


def test_a_copy_falls_behind_a_weaker_source_that_adds_something():
    a, b, c = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])[..., None]
    order = greedy_order([0.5, 0.49, 0.2, 0.01, -0.1], [a, 7 - 2 * a, a + b, c, b])
    assert [index for index, _ in order] == [0, 2, 1, 3, 4]
    assert [diversity for _, diversity in order] == pytest.approx([1, 0.5**0.5, 0, 1, 0], abs=1e-6)


def test_test_rows_do_not_steer_it_and_the_cache_keeps_the_two_phases_apart():
    def cached(data, **changes):
        job = prepare(small(data=data, algorithm=MTRL, **changes))
        learner = Learner(job, World(), Ledger(), cache=stage_cache(job, Path(), "earlier"))
        return learner, learner.learn().state_dict()

    everything, _ = cached(planted())
    first, ours = cached(planted(), ranking={"keep": 2})
    assert not everything.ledger.reused and not first.ledger.reused
    flipped, _ = cached(planted(held_out_sign=-1), ranking={"keep": 2})
    assert flipped.ledger.facts["ranking"] == first.ledger.facts["ranking"]
    assert list(flipped.ledger.reused) == ["pretrain/source"]
    theirs = learn(small(data=planted(only=USEFUL), algorithm=MTRL))[1].state_dict()
    for name, value in ours.items():
        torch.testing.assert_close(value, theirs[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("ranking", "rows"), [(True, 60), ({"keep": 2}, None), ({"keep": 2, "rows": 25}, 35)], ids=str
)
def test_rows_that_chose_the_sources_never_count_towards_a_guarantee(ranking, rows):
    config = small(data=planted(), algorithm=MTRL, ranking=ranking, bounds=["margin", "holdout"])
    (margin, holdout), _ = bounds_of(*learn(config))
    assert holdout["guaranteed"] and margin["guaranteed"] == (rows is not None)
    if rows is None:
        assert margin["theoretical"] is None and "sources chosen" in margin["reason"]
    else:
        assert margin["arguments"]["samples"] == rows


@pytest.mark.parametrize(
    "way",
    [
        MODELS,
        {"algorithm": MTRL},
        {"algorithm": {"name": "pacbayes", "source": SOURCE, "steps": 2, "draws": 50}},
    ],
    ids=["arerm", "mtrl", "pacbayes"],
)
def test_a_choice_leaves_only_the_held_out_bounds(way):
    def numbers(ranking):
        config = small(data=planted(), ranking=ranking, bounds=["auto"], head=limit, **way)
        records, _ = bounds_of(*learn(config))
        return {record["name"] for record in records if record["theoretical"] is not None}

    limit = {} if way["algorithm"].get("name") == "pacbayes" else {"norm_limit": 10}
    left, before = numbers({"keep": 2}), numbers(False)
    assert left == {name for name in before if name.startswith("holdout")} != before


def test_a_run_shows_and_stores_the_ranking(capsys, store):
    baselines = {
        "all": {"ranking": False},
        "alone": {"algorithm": {"name": "scratch", "target": {"epochs": 1}}},
    }
    cheap = {"attacks": ["fgsm"], "source_rows": 20}
    file = small_file(data=planted(), algorithm=MTRL, baselines=baselines, evaluation=cheap)
    code, out, err = command(capsys, "run", file, store, "ranking.keep=2")
    assert code == 0, err
    lines = out.split("Sources, best first")[1].splitlines()[2:7]
    assert {line.split()[0] for line in lines if line.split()[-1] == "yes"} == USEFUL
    assert "2 source tasks" in out
    run_id = out.split("Run ")[-1].split(".")[0]
    _, stored, _ = command(capsys, "run", "--resume", run_id, store, "--json")
    assert len(json.loads(stored)["details"]["facts"]["ranking"]) == 5


def test_baselines_choose_too_only_if_they_have_the_same_sources():
    baselines = {"scratch": {}, "plain": {"algorithm": {"source": {"objective": "standard"}}}}
    job = prepare({**small(ranking={"keep": 1}), "baselines": baselines})
    assert job.baselines["plain"].config.ranking.keep == 1
    assert job.baselines["scratch"].config.ranking is False


def test_replicates_cannot_share_a_choice():
    with pytest.raises(InputError, match="one sample"):
        pretrained(prepare(small(ranking={"keep": 1})), Path())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ranking": {"keep": 0}}, "keep must be positive"),
        ({"ranking": {"keep": 4}}, "only 3 source tasks"),
        ({"ranking": {"rows": 5}}, "needs keep"),
        ({"ranking": {"keep": 1, "rows": 40}}, "leaves none"),
        ({"ranking": True, "algorithm": "scratch"}, "cannot rank"),
        ({**MODELS, "ranking": True, "auxiliary": None}, "the run has none"),
        (
            {**MODELS, "ranking": {"keep": 2}, "algorithm": {"name": "arerm", "beta": [1, 0, 0]}},
            "With ranking.keep=2: algorithm.beta has 3",
        ),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        prepare(small(**changes))
