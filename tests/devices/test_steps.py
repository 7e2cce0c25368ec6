"""Each wait for the device leaves a GPU idle, so a training step may wait at most twice."""

from collections import Counter

import pytest

from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.ranks import world_of
from robust_transfer.training.fitter import Ledger
from robust_transfer.training.module import StageModule
from simulated_device import built_in, simulated
from small import small

IMAGES = {
    "data": {"name": "digits", "sources": 2, "source_size": 20, "train_size": 20},
    "threat": {"name": "linf", "eps": 0.05, "domain": [0, 1]},
    "representation": {"name": "cnn", "features": 4},
}


def waits_in_a_step(monkeypatch, config):
    """The waits by line from the start of the second step to the start of the third."""
    totals, training_step = [], StageModule.training_step

    def counted(module, batch, batch_idx):
        totals.append(Counter(device.waits))
        return training_step(module, batch, batch_idx)

    monkeypatch.setattr(StageModule, "training_step", counted)
    with simulated() as device:
        job = prepare(config)
        Learner(job, world_of(job), Ledger()).pretrain()
    assert totals[-1], "Moving the model to the device waits for it."
    return totals[2] - totals[1]


def config_with(source, **changes):
    algorithm = {"source": {"epochs": 1, "batch_size": 5, **source}}
    return small(**(IMAGES | changes), algorithm=algorithm)


@pytest.mark.parametrize("objective", built_in("objective"))
def test_every_objective(monkeypatch, objective):
    waits = waits_in_a_step(monkeypatch, config_with({"objective": objective}))
    assert waits.total() <= 2, waits


@pytest.mark.parametrize("objective", ["adversarial", "certified"])
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_with_batch_norm_and_a_penalty_and_an_average(monkeypatch, objective, norm):
    source = {"objective": objective, "ema": 0.9, "lam": 0.01, "ramp": 0.5}
    config = config_with(
        source,
        threat=IMAGES["threat"] | {"name": norm},
        representation={"name": "cnn", "features": 4, "batch_norm": True},
        head={"norm_limit": 3},
    )
    waits = waits_in_a_step(monkeypatch, config)
    assert waits.total() <= 2, waits
