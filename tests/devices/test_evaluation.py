"""`evaluate` on a GPU, and on one without float64, for every attack, certifier and threat."""

import copy

import pytest
import torch
from torch import nn

from attacks.toys import (
    ATTACKS,
    LINF,
    every_attack,
    inputs,
    network,
    network_for,
    predictions,
    spec,
)
from robust_transfer import evaluate
from robust_transfer.nn.affine import linear_layer
from robust_transfer_plugins.algorithms.transfer.kernels import Kernel
from simulated_device import DEVICE, built_in, simulated

X = inputs(8)
TURNS = {"name": "transformations", "angles": [20]}
SMALL = {"eps": 0.02, "domain": [0, 1]}
THREATS = {
    "linf": SMALL | {"scale": [1.0] * 16},
    "l2": SMALL,
    "l1": SMALL,
    "sphere": SMALL,
    "patch": {"size": 1},
    "transformations": TURNS,
    "union": {"threats": [{"name": "l1", **SMALL}, {"name": "linf", **SMALL}]},
}


class Residual(nn.Module):
    """It has a forward of its own, so it is certified through its captured graph."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Tanh())
        self.last = nn.Linear(12, 3)

    def forward(self, x):
        x = (x - 0.5) / 0.25
        features = torch.cat([self.block(x) + 2 * x, x.relu()], dim=1)
        return self.last(nn.functional.max_pool2d(features, 2).flatten(1)).softmax(dim=1)


def residual():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Residual().eval()


def kernel_machine():
    layers, matrix, _ = Kernel("gaussian", 0.3).build(X.flatten(1).double(), 8, torch.Generator())
    return nn.Sequential(nn.Flatten(), *layers, linear_layer(matrix[:3], torch.zeros(3))).float()


CERTIFIERS = {  # those that need a certain kind of model or threat
    "exact_linear": (lambda: network(linear=True), LINF),
    "enumerate": (network, TURNS),
    "rkhs": (kernel_machine, LINF),
}


def compare(gpu, model, **settings):
    """The report on the device, after checking that the CPU proves and finds the same."""
    y = predictions(model, X)
    expected = evaluate(model, X, y, **settings)
    with gpu() as device:
        moved = copy.deepcopy(model).to(device)
        found = evaluate(moved, X.to(device), y.to(device), **settings)
        assert {weight.device for weight in moved.parameters()} == {device}
        assert found.adversarial.is_cpu and found.certified.is_cpu
    assert found.certifiers == expected.certifiers
    torch.testing.assert_close(
        found.certified_margins, expected.certified_margins, atol=1e-3, rtol=1e-3
    )
    if device == DEVICE:  # a real GPU draws other random numbers
        assert found.metrics() == pytest.approx(expected.metrics(), abs=1e-3)
    return found


@every_attack()
def test_every_attack(any_gpu, key):
    settings = {"threat": ATTACKS[key][1], "attacks": [spec(key)], "certifiers": []}
    report = compare(any_gpu, network_for(key), loss="cross_entropy", **settings)
    assert key in ("none", "unmask") or report.attacked_loss > report.clean_loss


@pytest.mark.parametrize("name", built_in("certifier"))
def test_every_certifier(any_gpu, name):
    build, threat = CERTIFIERS.get(name, (network, LINF))
    report = compare(any_gpu, build(), threat=threat, attacks=[], certifiers=[name])
    assert report.votes or report.certified_margins.isfinite().all()


@pytest.mark.parametrize("name", built_in("threat"))
def test_every_threat_on_a_captured_model(any_gpu, name):
    attack = spec("random" if name in ("patch", "transformations", "union") else "pgd")
    threat = {**THREATS[name], "name": name}
    report = compare(any_gpu, residual(), threat=threat, attacks=[attack], loss="cross_entropy")
    assert report.certifiers


def test_the_simulation_notices_tensors_on_two_devices():
    with pytest.raises(AssertionError, match="add of tensors on two devices"), simulated():
        torch.ones(2, device=DEVICE) + torch.ones(2)
    with simulated(float64=False), pytest.raises(TypeError, match="float64"):
        torch.ones(2).to(DEVICE).double()
