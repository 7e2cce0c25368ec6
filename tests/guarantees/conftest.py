from dataclasses import replace
from types import SimpleNamespace

import pytest

from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.results.theory import _evaluate, _evidence
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

BASE = {
    "data": {
        "name": "synthetic",
        "dimension": 4,
        "features": 2,
        "sources": 3,
        "source_size": 60,
        "train_size": 120,
        "test_size": 200,
    },
    "threat": {"name": "linf", "eps": 0.03},
    "representation": "identity",
    "evaluation": {"attacks": []},
    "baselines": {},
}


@pytest.fixture
def untracked():
    """Learn and compute the bounds as a run does. `change` may alter the tasks first."""

    def run(config, overrides=(), change=lambda tasks: tasks):
        job = prepare(BASE | config, overrides)
        job = replace(job, tasks=change(job.tasks))
        learner = Learner(job, World(), Ledger())
        model = learner.learn()
        reports = {
            name: assess(model, getattr(job.tasks, name), plan_of(job))
            for name in ("train", "test")
        }
        known = {"train": reports["train"], "heldout": reports["test"]}
        records, warnings, _ = _evaluate(learner, _evidence(learner, model, job.tasks.test, known))
        assert not warnings
        bounds = {record["name"]: record for record in records}
        inputs = {
            key: quantity["value"]
            for record in records
            for key, quantity in record["inputs"].items()
        }
        return SimpleNamespace(
            tasks=job.tasks, learner=learner, model=model, bounds=bounds, inputs=inputs, **reports
        )

    return run
