"""Tables on which a bracket would be false, so that no run may call it guaranteed."""

import csv
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import beta
from torch import nn

import robust_transfer
from clinic import trained
from robust_transfer.cli.summary import print_result
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import compare_with_baselines
from robust_transfer.experiment.results.theory import bounds_of
from robust_transfer.tracking.store import Store
from robust_transfer_plugins.threats.balls import Linf
from small import learn

pytestmark = pytest.mark.usefixtures("no_pictures")


def config(frame, auxiliary=None, **data):
    return {
        "data": {"name": "table", "path": frame, "label_column": "y", **data},
        "threat": {"name": "linf", "eps": 0.01},
        "representation": {"name": "identity", "normalize": True},
        "algorithm": {"name": "arerm", "lam": 0.01},
        "evaluation": {"attacks": ["exact_linear"]},
        "auxiliary": auxiliary,
        "baselines": {},
        "bounds": ["holdout"],
    }


def caveats(frame, auxiliary=None, **data):
    return " ".join(prepare(config(frame, auxiliary, **data)).tasks.caveats)


def mostly_zeros():
    """Independent rows. 70% are all zeros with a coin for a label, so the least error is 0.35."""
    random = np.random.default_rng(0)
    x = np.where(random.random((3000, 1)) < 0.7, 0, random.integers(-9, 10, (3000, 3)))
    y = np.where((x == 0).all(1), random.random(3000) < 0.5, x.sum(1) > 0)
    return pd.DataFrame(x, columns=list("abc")).assign(y=y)


def visits(noise=0.5):
    """Ten visits of each of 40 patients, whose label is a coin."""
    random, who = np.random.default_rng(0), np.repeat(np.arange(40), 10)
    x = random.normal(size=(40, 6))[who] + noise * random.normal(size=(400, 6))
    frame = (
        pd.DataFrame(x.round(3)).add_prefix("x").assign(who=who, y=(random.random(40) < 0.5)[who])
    )
    return frame.sample(frac=1, random_state=0)


def plain(rows=400):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)).round(4), columns=["a", "B", "c"])
    return frame.assign(
        ward=random.choice(["p", "q"], rows), y=frame.a + random.normal(size=rows) > 0
    )


def test_dropping_duplicates_voids_the_guarantee_and_keeping_them_does_not(store):
    dropped = robust_transfer.run(config(mostly_zeros(), duplicates="drop"), [store])
    assert dropped.metrics["guarantee/robust_error_upper"] < 0.35
    assert not dropped.bounds[0]["guaranteed"]
    kept = robust_transfer.run(config(mostly_zeros()), [store])
    assert kept.metrics["guarantee/robust_error_upper"] > 0.35
    assert kept.bounds[0]["guaranteed"]
    assert "duplicates" not in " ".join(kept.warnings)


@pytest.mark.parametrize("how", ["dropped", "copies", "subjects"])
def test_a_few_rows_that_are_not_fresh_widen_the_bracket(how, store):
    frame, data = plain().assign(use=["train", "test"] * 200), {"split_column": "use"}
    if how == "subjects":
        frame["patient_id"], data["drop"] = [0, 0, 1, 1, *range(2, 398)], ["patient_id"]
    elif how == "copies":
        frame.loc[[1, 3], ["a", "B", "c", "ward"]] = frame.loc[
            [0, 2], ["a", "B", "c", "ward"]
        ].values
    else:
        frame, data["duplicates"] = pd.concat([frame, frame[:4]]), "drop"
    result = robust_transfer.run(config(frame, **data), [store])
    metrics, share = result.metrics, 4 / 404 if how == "dropped" else 2 / 200
    assert result.bounds[0]["guaranteed"] and not result.details["caveats"]
    broken, open_ = (
        round(200 * metrics[f"target/test/{n}_error"]) for n in ("attacked", "certified")
    )
    lower, upper = beta.ppf(0.025, broken, 201 - broken), beta.ppf(0.975, open_ + 1, 200 - open_)
    assert metrics["guarantee/robust_error_lower"] == pytest.approx(lower - share)
    assert metrics["guarantee/robust_error_upper"] == pytest.approx(upper + share)
    assert result.bounds[0]["theoretical"] == pytest.approx(upper + share)


def test_other_ways_of_dropping_rows():
    frame = plain()
    assert not caveats(pd.concat([frame, frame[:1]]), duplicates="drop")
    sites = pd.concat(
        [
            frame.assign(site="north"),
            frame[:200].assign(site="south"),
            plain(9).assign(site="south", a=9),
        ]
    )
    assert "50.0%" in caveats(sites, duplicates="drop", task_column="site", target_task="north")
    job = prepare(config(frame.assign(a=frame.a.where(frame.index >= 100)), missing="drop"))
    assert "25.0% of the target's rows were dropped" in job.tasks.cautions[0]


@pytest.mark.parametrize("name", ["patient_id", "subject#", "CustomerNo", "MRN", "cage", "eye id"])
@pytest.mark.parametrize("form", ["number", "text", "dropped"])
def test_a_subject_on_both_sides_of_the_split(name, form):
    frame = visits(noise=3).rename(columns={"who": name})
    frame[name] = (
        frame[name].map("P{}".format)
        if form == "text"
        else frame[name] + 10**9 * (form == "dropped")
    )
    drop = [name] * (form == "dropped")
    assert f"data.group_column={name!r}" in caveats(frame, drop=drop)


def test_a_subject_at_the_start_of_each_rows_name():
    frame = visits()
    frame["name"] = [f"S{who}_{row}" for row, who in enumerate(frame.pop("who"))]
    assert "same start of 'name'" in caveats(frame, drop=["name"])
    unrelated = plain().assign(name=[f"S{row % 40}_{row}" for row in range(400)])
    assert not caveats(unrelated, drop=["name"])


def test_the_advised_split_keeps_subjects_apart():
    frame = visits()
    tasks = prepare(config(frame, group_column="who")).tasks
    train, test = (set(frame.who.iloc[tasks.positions[use]]) for use in ("train", "test"))
    assert train.isdisjoint(test)


def test_ordinary_columns_are_no_subjects():
    frame, random = plain(), np.random.default_rng(1)
    others = {
        "patient_age": (50 + 8 * frame.a).round(),
        "store_id": random.integers(30, size=400),
        "family": 1 + (frame.a > 0) + random.integers(4, size=400),
        "town": [f"t{code}" for code in random.integers(40, size=400)],
        "patient_id": random.permutation(400),
    }
    assert not caveats(frame.assign(**others))


def test_a_subject_in_the_sources():
    sites = {"task_column": "site", "target_task": "north"}
    twice = visits().rename(columns={"who": "patient"}).groupby("patient").head(2)
    twice["site"] = np.where(twice.duplicated("patient"), "north", "south")
    assert "the same 'patient' as a source row" in caveats(twice, **sites)
    own_numbers = plain().assign(
        patient=np.arange(400) % 200, site=np.repeat(["north", "south"], 200)
    )
    assert not caveats(own_numbers, **sites)


@pytest.fixture
def first():
    """The folder of a model of `plain`."""
    trained(config(plain()), folder=Path("first"))
    return Path("first")


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_loaded_model_knows_its_rows_in_any_column_order(first, wrapped):
    model = robust_transfer.load(first)
    model = nn.Sequential(model) if wrapped else model
    other = plain().iloc[:, ::-1].sample(frac=1, random_state=1)
    tasks = prepare(config(other, model)).tasks
    earlier = set(prepare(config(plain())).tasks.positions["train"].tolist())
    count = len(earlier & set(other.index[tasks.positions["test"]]))
    assert f"{count} of the 200 test rows" in tasks.caveats[0]
    assert not caveats(other.assign(a=other.a + 1), model)


def test_a_loaded_model_gets_its_columns_in_its_own_order(first):
    model, straight = robust_transfer.load(first), prepare(config(plain())).tasks.test.x
    job = prepare(config(plain().iloc[:, ::-1], model))
    assert torch.equal(job.setup.auxiliary[0].inputs(job.tasks.test.x), straight)


def test_rows_are_remembered_through_a_chain_of_models(first):
    fresh = plain().iloc[:, ::-1].assign(a=lambda frame: frame.a + 1)
    trained(config(fresh, robust_transfer.load(first)), folder=Path("second"))
    third = plain()[["B", "ward", "a", "c", "y"]]
    assert "200 of the 200 training rows" in caveats(third, robust_transfer.load(Path("second")))


def test_a_run_knows_its_rows_under_other_columns_and_fills(store):
    frame = plain().assign(c=lambda frame: frame.c.where(frame.index % 4 == 0))
    run = robust_transfer.run(config(frame, missing="impute"), [store])
    wider = frame.iloc[:, ::-1].assign(extra=frame.a**2)
    job = prepare(config(wider, run.run_id, missing="impute", train_size=50), [store])
    assert "150 of the 350 test rows and 50 of the 50 training" in job.tasks.caveats[0]


def test_a_model_stored_by_the_release_knows_its_rows():
    with tarfile.open(Path(__file__).parents[1] / "released/0.1/stored.tar.xz") as archive:
        archive.extractall(filter="data")
    run_id = json.loads(Path("expected.json").read_bytes())["table"]["run_id"]
    frame = pd.read_csv("visits.csv", dtype=str).iloc[:, ::-1].rename(columns={"outcome": "y"})
    south = frame[frame.clinic == "south"].drop(columns="clinic")  # a source of that run
    for auxiliary in (run_id, robust_transfer.load(run_id)):
        assert "30 of the 30 test rows" in caveats(south, auxiliary, missing="impute")


def test_a_threat_that_calibrates_on_the_target_gets_no_bound_on_its_rows():
    @dataclass(frozen=True)
    class Calibrated(Linf):
        def for_tasks(self, tasks):
            return Linf(0.01 * float(tasks.train.x.std()))

    for threat, fixed in ((Linf(0.01), True), (Calibrated(0.01), False)):
        learner, model = learn(config(plain()) | {"threat": threat, "bounds": ["margin"]})
        (record,), _ = bounds_of(learner, model)
        assert record["guaranteed"] == fixed


def test_stored_rows_join_back_to_the_file_and_shots_are_qualified(store, capsys):
    frame = plain().assign(a=lambda frame: frame.a.where(frame.index % 9 > 0))
    Path("t.csv").write_text("A title\n\n" + frame.to_csv(index=False))
    result = robust_transfer.run(config("t.csv", missing="drop", shots=20), [store])
    lines = dict(enumerate(csv.reader(Path("t.csv").read_text().splitlines()), start=1))
    tables = {}
    for name in ("rows", "split"):
        with Store(store.partition("=")[2]).artifact(result.run_id, f"{name}.csv") as file:
            tables[name] = pd.read_csv(file, dtype={"label": str})
    rows, split = tables.values()
    assert [lines[number][-1] for number in rows.file_row] == rows.label.tolist()
    assert sorted(split.file_row) == [4 + row for row in range(400) if row % 9]
    assert split.file_row[split.split == "test"].tolist() == rows.file_row.tolist()
    assert (split.split == "train").sum() == 40
    print_result(result)
    assert "at the test rows' mix of classes" in " ".join(capsys.readouterr().out.split())


def test_a_baseline_wins_only_by_more_than_luck():
    job = prepare(config(plain(526)) | {"baselines": {"other": {"algorithm": {"lam": 1}}}})
    ours = {"target/test/attacked_error": 53 / 263}
    for wrong, warned in ((52, False), (40, True)):
        theirs = {"other": {"target/test/attacked_error": wrong / 263}}
        assert bool(compare_with_baselines(job, ours, theirs)[1]) == warned
