import numpy as np
import pytest
import torch

from robust_transfer.experiment.prepare import prepare
from small import learn
from transfer import GOOD, linear, on_rows


def plain_psat(x, y, order, kind, norm, eps, c, lam, l1_ratio):
    """Every iterate of the paper's update, started at GOOD and centred there."""
    w = GOOD[0].copy()
    for t, row in enumerate(order):
        slopes = w[:-1]
        uphill = {
            "linf": np.sign(slopes),
            "l2": slopes / np.linalg.norm(slopes),
            "l1": np.sign(slopes) * (np.abs(slopes) == np.abs(slopes).max()),
        }[norm]
        if kind == "binary":
            sign = 2 * y[row] - 1
            point = np.append(x[row] - sign * eps * uphill, 1)
            gradient = -sign * point / (1 + np.exp(sign * w @ point))
        else:
            sign = np.sign(x[row] @ slopes + w[-1] - y[row])
            point = np.append(x[row] + sign * eps * uphill, 1)
            gradient = 2 * (w @ point - y[row]) * point
        size = c / (t + 1)
        moved = w - size * gradient - GOOD[0]
        moved = np.sign(moved) * np.maximum(np.abs(moved) - size * lam * l1_ratio, 0)
        w = GOOD[0] + moved / (1 + 2 * size * lam * (1 - l1_ratio))
        yield w


@pytest.mark.parametrize(
    ("kind", "norm", "regularizer", "l1_ratio"),
    [
        ("binary", "linf", "l2", 0),
        ("binary", "l2", "elastic_net", 0.5),
        ("binary", "l1", "l1", 1),
        ("regression", "linf", "elastic_net", 0.5),
        ("regression", "l2", "l2", 0),
    ],
)
def test_every_step_is_the_papers(kind, norm, regularizer, l1_ratio, monkeypatch):
    from robust_transfer.solvers.heads import Trainable

    iterates = []
    monkeypatch.setattr(Trainable, "keep_within", lambda own, _: iterates.append(own.weights()))
    algorithm = {"name": "psat", "lam": 0.05, "step_constant": 0.3}
    config = on_rows(kind, auxiliary=linear(GOOD), algorithm=algorithm, regularizer=regularizer)
    learner, model = learn({**config, "threat": {"name": norm, "eps": 0.1}})
    task, facts = learner.job.tasks.train, learner.ledger.facts
    order = learner.ledger.fits["adapt/target"].stage.order.tolist()
    assert sorted(order) == list(range(40)) != order
    x, y = task.x.double().numpy(), task.y.numpy()
    expected = np.stack(list(plain_psat(x, y, order, kind, norm, 0.1, 0.3, 0.05, l1_ratio)))
    np.testing.assert_allclose(torch.cat(iterates).numpy() + GOOD, expected, atol=2e-6)
    outputs = x @ expected[-1, :-1] + expected[-1, -1]
    np.testing.assert_allclose(model(task.x)[:, 0].detach(), outputs, atol=1e-5)
    assert np.abs(expected[-1] - GOOD).max() > 1e-3
    assert facts["steps"] == 40
    assert facts["departures"] == ["regularizer"] * (regularizer == "l1")


def test_options_are_recorded_as_departures():
    algorithm = {"name": "psat", "batch_size": 10, "epochs": 2, "schedule": "constant"}
    learner, _ = learn(on_rows("multiclass", algorithm=algorithm, attack="fgsm"))
    assert learner.ledger.facts["departures"] == ["batch_size", "epochs", "schedule"]
    assert learner.ledger.facts["steps"] == 8
    assert "leaves the conditions" in learner.ledger.warnings[0]


def test_sampling_with_replacement_and_the_default_step():
    learner, _ = learn(on_rows("binary", algorithm={"name": "psat", "with_replacement": True}))
    order = learner.ledger.fits["adapt/target"].stage.order
    assert len(order) == 40 > len(order.unique())
    reach = (learner.job.tasks.train.x + 0.05).square().sum(dim=1).max() + 1
    assert learner.ledger.facts["step_constant"] == pytest.approx(min(1, 0.9 / (reach / 4)))


def test_a_network_is_attacked_by_gradient_and_scratch_is_solved():
    network = torch.nn.Sequential(linear(GOOD), torch.nn.Tanh())
    job = prepare(on_rows("binary", auxiliary=network, algorithm="psat"))
    assert job.registry.name_of(job.config.attack) == "pgd"
    assert job.registry.name_of(job.baselines["scratch"].config.algorithm) == "arerm"


def test_two_layers_start_exactly_at_the_auxiliary_model():
    algorithm = {
        "name": "psat",
        "hypothesis": "two_layer",
        "step_constant": 1e-12,
        "batch_size": 40,
    }
    learner, model = learn(on_rows("binary", auxiliary=linear(GOOD), algorithm=algorithm))
    x = learner.job.tasks.test.x
    torch.testing.assert_close(model(x), linear(GOOD)(x))
