"""Certificates for the kernel models that `arerm` builds, against a grid over two features."""

import pytest
import torch
from torch import nn

from robust_transfer import evaluate
from robust_transfer.contracts import CertifyProblem
from robust_transfer.nn.affine import linear_layer
from robust_transfer_plugins.algorithms.transfer.kernels import Kernel
from robust_transfer_plugins.certifiers.auto import Auto
from robust_transfer_plugins.threats.balls import L1, L2, Linf
from small import learn
from transfer import GOOD, linear, on_rows

KERNELS = [
    Kernel("gaussian", 0.3),
    Kernel("gaussian", approximation="nystrom", features=10),
    Kernel("gaussian", 0.3, approximation="random", features=64),
    Kernel("polynomial", degree=3),
    Kernel("polynomial", offset=0),
    Kernel("polynomial", approximation="random", features=16),
]


def kernel_model(kernel):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(30, 2, generator=generator).double()
    layers, matrix, _ = kernel.build(x, len(x), generator)
    weights = torch.randn(2, len(matrix), generator=generator).double() @ matrix
    return nn.Sequential(*layers, linear_layer(weights, torch.ones(2))).double().eval()


@torch.no_grad()
def falls(model, threat):
    """How far each output falls or rises: at most, by `auto`, and at the points of a grid."""
    x = torch.rand(20, 2, generator=torch.Generator().manual_seed(1)).double()
    directions = torch.cat([torch.eye(2), -torch.eye(2)]).double()
    enough = torch.full((20, 4), torch.inf).double()
    bounds = Auto().lower_bounds(
        CertifyProblem(model, x, threat, directions.expand(20, 4, 2), enough)
    )
    side = torch.linspace(-threat.eps, threat.eps, 21).double()
    centres = x.repeat(21**2, 1)
    grid = threat.project(
        centres, centres + torch.cartesian_prod(side, side).repeat_interleave(20, 0)
    )
    clean = model(x) @ directions.T
    return clean - bounds, clean - (model(grid) @ directions.T).view(-1, 20, 4).amin(dim=0)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ball", [Linf, L2, L1])
@pytest.mark.parametrize("eps", [0.01, 0.1, 0.8])
def test_no_point_of_the_grid_beats_a_bound(kernel, ball, eps):
    proved, seen = falls(kernel_model(kernel), ball(eps, (0, 1)))
    assert proved.isfinite().all() and (proved >= seen - 1e-7).all()


@pytest.mark.parametrize("kernel", [k for k in KERNELS if k.approximation != "random"])
@pytest.mark.parametrize("ball", [Linf, L2])
def test_bounds_are_nearly_exact_for_a_small_threat(kernel, ball):
    proved, seen = falls(kernel_model(kernel), ball(0.002))
    assert proved.mean() < 1.1 * seen.mean()


@pytest.mark.parametrize("name", ["gaussian", "polynomial"])
@pytest.mark.parametrize("auxiliary", [None, [linear(GOOD).float()]])
def test_a_trained_model_is_certified_almost_wherever_it_is_not_broken(name, auxiliary):
    algorithm = {"name": "arerm", "hypothesis": "kernel", "kernel": name, "lam": 0.01}
    algorithm["target"] = {"objective": "standard"}
    learner, model = learn(on_rows("binary", algorithm=algorithm, auxiliary=auxiliary))
    test, threat = learner.job.tasks.test, {"name": "linf", "eps": 0.05}
    report = evaluate(model, test.x, test.y, threat=threat, attacks=["pgd"], loss="logistic")
    assert report.clean_error < report.attacked_error < 0.5
    assert report.certified_error <= report.attacked_error + 0.05
    assert report.certified_loss < 1.1 * report.attacked_loss
