import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from with_bounds import bounds_of

TRAINING = {"objective": "standard", "epochs": 20, "learning_rate": 0.3, "batch_size": 2000}
SCRATCH = {"algorithm": {"name": "scratch", "target": TRAINING}, "bounds": ["margin"]}
MTRL = {"algorithm": {"name": "mtrl", "source": TRAINING, "target": TRAINING}, "bounds": ["margin"]}
LARGE = ["data.train_size=2000"]


def raw_weights(model):
    with torch.no_grad():
        outputs = model(torch.cat([torch.eye(4), torch.zeros(1, 4)]))[:, 0].double().numpy()
    return outputs[:4] - outputs[4], outputs[4]


def searched(run, centres, dual=1, stretch=2.0, eps=0.03):
    """The least bound over the documented grids, with the multiple of the weights found by scan."""
    (w, b), task = raw_weights(run.model), run.tasks.train
    x, sign, n = task.x.double().numpy(), 2 * task.y.numpy() - 1, len(task)
    margins = sign * (x @ w + b) - eps * np.linalg.norm(w, dual)
    widths, best = 2 ** (np.arange(-20, 21) / 2), math.inf
    for centre in [None, *centres]:
        for bias in (1 / 8, 1, 8):
            v = np.r_[w, b / bias]
            origin = np.zeros(5) if centre is None else np.r_[centre[:4], centre[4] / bias]
            origin /= np.linalg.norm(origin) or 1
            radii = [1] if centre is None else 2 ** (-np.arange(14) / 2)
            multiples = np.linspace(0, 2, 20_001) / np.linalg.norm(v)
            distances = np.linalg.norm(multiples[:, None] * v - origin, axis=1)
            for radius in (r for r in radii if (distances <= r + 1e-12).any()):
                scaled = multiples[distances <= radius + 1e-12].max() * margins
                ramp = np.clip(1.001 - scaled / widths[:, None], 0, 1).mean(1)
                size = math.sqrt((x**2).sum(1).mean() + bias**2)
                spread = radius * stretch + min(radius * stretch, np.linalg.norm(origin[:4], dual))
                complexity = (radius * size + eps * spread / 2) / math.sqrt(n)
                choices = (1 + len(centres)) * 3 * 41 * len(radii)
                confidence = 3 * math.sqrt(math.log(2 * choices / 0.05) / (2 * n))
                best = min(best, (ramp + 2 * complexity / widths).min() + confidence)
    return best


@pytest.mark.parametrize(
    ("overrides", "norms"),
    [
        ([], {}),
        (["threat={name: l2, eps: 0.03}"], {"dual": 2, "stretch": 1.0}),
        # What was fitted on the training rows is folded into weights on the raw inputs.
        (["representation={name: linear, features: 2, normalize: true}"], {}),
    ],
)
def test_from_scratch_against_a_search(untracked, overrides, norms):
    run = untracked(SCRATCH, [*LARGE, *overrides])
    record = run.bounds["margin"]
    assert record["theoretical"] == pytest.approx(searched(run, [], **norms), abs=1e-4)
    assert record["theoretical"] == pytest.approx(sum(record["terms"].values()))
    assert record["guaranteed"]
    assert not record["vacuous"]


def test_sources_like_the_target_centre_the_class_and_tighten_the_bound(untracked):
    def alike(tasks):
        truth, generator = tasks.truth, torch.Generator().manual_seed(0)
        return replace(tasks, sources=(truth.draw("s", truth.target_head, 1000, generator),))

    run, alone = untracked(MTRL, LARGE, alike), untracked(SCRATCH, LARGE)
    centre = run.learner.transferred.all_heads()[0].matrix().detach().double().numpy()[0, 0]
    value = run.bounds["margin"]["theoretical"]
    assert value == pytest.approx(searched(run, [centre]), abs=1e-4)
    assert "of transferred" in run.bounds["margin"]["inputs"]["margin/complexity"]["note"]
    assert value < alone.bounds["margin"]["theoretical"] - 0.1


@pytest.mark.parametrize(
    ("algorithm", "betas"),
    [
        ({"name": "arerm", "beta": [0.9, 0.1], "lam": 0.1}, [[0.9, 0.1]]),
        ({"name": "psat", "beta": [0.9, 0.1]}, [[0.9, 0.1]]),
        # A beta that the rows chose is no centre, but each model and their mean still are.
        ({"name": "arerm", "beta": "learned", "lam": 0.1}, [[1, 0], [0, 1], [0.5, 0.5]]),
    ],
)
def test_auxiliary_models_centre_the_class(untracked, algorithm, betas):
    def labelled(tasks):
        return replace(tasks, train=replace(tasks.train, y=(tasks.train.x[:, 0] > 0).long()))

    rows = np.array([[9.0, 1, 0, 0, 0.1], [9, -5, 4, 0, 0]])
    models = [torch.nn.Linear(4, 1) for _ in rows]
    for model, row in zip(models, torch.tensor(rows), strict=True):
        model.load_state_dict({"weight": row[None, :4], "bias": row[4:]})
    config = {"algorithm": algorithm, "auxiliary": models, "bounds": ["margin"]}
    record = (run := untracked(config, ["data.train_size=150"], labelled)).bounds["margin"]
    assert record["theoretical"] == pytest.approx(searched(run, np.array(betas) @ rows), abs=1e-4)
    assert record["theoretical"] < searched(run, []) - 0.05
    assert record["guaranteed"]


def test_a_learned_subspace_pays_for_its_features_and_not_for_the_inputs(untracked):
    wide = [*LARGE, "data.dimension=40", "data.source_size=1000", "threat.eps=0.001"]
    learned, alone = (
        untracked(MTRL, [*wide, "representation={name: linear, features: 2}"]),
        untracked(SCRATCH, wide),
    )
    assert learned.bounds["margin"]["theoretical"] < alone.bounds["margin"]["theoretical"] - 0.03


def test_rows_that_the_sources_saw_count_as_errors(untracked):
    run = untracked(MTRL, change=lambda t: replace(t, sources=(t.train.select(slice(90)),)))
    assert run.inputs["margin/ramp_risk"] >= 0.75


@pytest.mark.parametrize(
    ("overrides", "sampling", "condition"),
    [
        (["data.sources=0", "threat.units=std"], "independent", "threat sized without"),
        (["data.kind=multiclass"], "independent", "two classes"),
        (["representation=mlp"], "independent", "linear model"),
        ([], "shots", "shots"),
    ],
)
def test_violated_conditions_give_no_number(untracked, overrides, sampling, condition):
    run = untracked(SCRATCH, overrides, lambda tasks: replace(tasks, sampling=sampling))
    record = run.bounds["margin"]
    assert (record["theoretical"], record["guaranteed"]) == (None, False)
    assert condition in record["reason"]


@pytest.mark.parametrize(("sources", "guaranteed"), [(None, False), ("site", True)])
def test_values_imputed_from_the_training_rows_tie_them_together(sources, guaranteed):
    values = np.random.default_rng(0).normal(size=(400, 2))
    lines = [
        f"{'ab'[i % 2]},{u},{v if i % 7 else ''},{int(u > v)}" for i, (u, v) in enumerate(values)
    ]
    Path("rows.csv").write_text("\n".join(["site,u,v,y", *lines]))
    data = {"name": "table", "path": "rows.csv", "label_column": "y", "missing": "impute"}
    data |= {"task_column": sources, "target_task": sources and "a"}
    config = {"data": data, "threat": {"name": "linf", "eps": 0.01}, "algorithm": "arerm"}
    records = bounds_of(config | {"representation": "identity", "bounds": ["margin", "holdout"]})
    assert records["holdout"]["guaranteed"]
    assert records["margin"]["guaranteed"] == guaranteed
    assert guaranteed or "missing values" in records["margin"]["reason"]


def test_a_threat_sized_on_the_sources_is_allowed(untracked):
    assert untracked(SCRATCH, ["threat.units=std"]).bounds["margin"]["guaranteed"]
