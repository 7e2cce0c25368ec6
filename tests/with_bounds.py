"""Runs that go as far as their bounds, with no store."""

import json
from pathlib import Path

import pytest

from robust_transfer.cli.calculator import calculate
from robust_transfer.evaluation import assess
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.results.theory import final_bounds
from small import learn


def bounds_of(config, *overrides):
    """The run's records by name. Its figure and quantities land in the working directory."""
    return records_of(*learn(config, *overrides))


def records_of(learner, model):
    tasks, plan = learner.job.tasks, plan_of(learner.job)
    reports = {name: assess(model, getattr(tasks, name), plan) for name in ("train", "test")}
    records, warnings = final_bounds(learner, model, reports, Path())
    assert not warnings
    json.dumps(records, allow_nan=False)
    return {record["name"]: record for record in records}


def stored_quantities():
    return json.loads(Path("quantities.json").read_text())


def assert_logged(records, names):
    """Each has a number and a measurement below it, and the calculator gives the number again."""
    for name in names:
        record = records[name]
        assert record["theoretical"] is not None, (name, record["reason"])
        assert record["empirical"] is not None, (name, record["reason"])
        assert record["empirical"] <= record["theoretical"] or record["validity"] == "refuted", name
        again = calculate(name, [f"{key}={value}" for key, value in record["arguments"].items()])
        assert again.value == pytest.approx(record["theoretical"], rel=1e-12), name
