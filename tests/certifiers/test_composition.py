import math

import torch
from torch import nn

from robust_transfer import evaluate
from robust_transfer.contracts import CertifyProblem
from robust_transfer.nn import CustomLeaf, Sum, crown, limit_layer_norms
from robust_transfer_plugins.certifiers.auto import Auto
from robust_transfer_plugins.certifiers.crown import Crown
from robust_transfer_plugins.certifiers.interval import Interval
from robust_transfer_plugins.certifiers.lipschitz import Lipschitz
from robust_transfer_plugins.threats.balls import L2, Linf


class Sine(CustomLeaf):
    """Stands in for a kernel: poor intervals, no linear bounds and a good constant."""

    __module__ = "robust_transfer.tests"

    def forward(self, x):
        return x.sin()

    def interval(self, lower, upper):
        return torch.full_like(lower, -1), torch.full_like(upper, 1)

    def lipschitz(self):
        return 1.0


def mlp(*sizes):
    layers = [m for i, size in enumerate(sizes[1:]) for m in (nn.Linear(sizes[i], size), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@torch.no_grad()
def bound(certifier, model, x, threat, sign=1.0):
    direction = torch.full((len(x), 1, 1), sign, dtype=torch.float64)
    enough = math.inf * direction[..., 0].abs()
    problem = CertifyProblem(model.double().eval(), x.double(), threat, direction, enough)
    return certifier.lower_bounds(problem)[:, 0]


def test_each_model_of_a_sum_gets_its_own_best_method():
    torch.manual_seed(0)
    network, kernel, x = mlp(4, 16, 16, 1), nn.Sequential(Sine(), nn.Linear(4, 1)), torch.rand(5, 4)
    model, threat = Sum(network, kernel), L2(0.1)
    model.weights.data = torch.tensor([2.0, -0.5])
    found = bound(Auto(), model, x, threat)
    by_formula = -0.5 * (kernel(x.double())[:, 0] + 0.1 * kernel[1].weight.norm())
    torch.testing.assert_close(found, by_formula + bound(Crown(), network, x, threat, 2.0))
    assert (found > bound(Lipschitz(), model, x, threat)).all()
    assert (found > bound(Interval(), model, x, threat)).all()
    points = threat.sample(x.double().repeat(200, 1), torch.Generator().manual_seed(0))
    assert (found <= model(points).view(200, 5).amin(0)).all()


def test_a_deep_network_with_limited_norms_is_certified_by_its_constant():
    torch.manual_seed(0)
    model, x = mlp(30, 30, 30, 30, 2), torch.randn(40, 30)
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 3.0)
    limit_layer_norms(model, 1.0)
    margins = model(x).diff().abs()[:, 0]
    options = {"y": model(x).argmax(1), "threat": L2(0.1), "attacks": ["pgd"]}
    found = evaluate(model, x, certifiers=["lipschitz"], **options)
    assert torch.equal(found.certified, margins > 0.1 * math.sqrt(2))
    assert evaluate(model, x, certifiers=["interval"], **options).certified_error == 1
    assert evaluate(model, x, **options).certified_error <= found.certified_error < 0.9


def test_no_effort_goes_to_rows_that_are_settled_or_hopeless_or_beyond_the_budget(monkeypatch):
    torch.manual_seed(0)
    model, x = mlp(4, 16, 16, 1).double().eval(), torch.rand(5, 4).double()
    tightened, changes = [], crown.Relaxation._changes
    monkeypatch.setattr(
        crown.Relaxation, "_changes", lambda s, c: tightened.append(int(c.sum())) or changes(s, c)
    )

    def units(enough, budget=1e9):
        tightened.clear()
        problem = CertifyProblem(model, x, Linf(0.5), torch.ones(5, 1, 1).double(), enough)
        with torch.no_grad():
            Crown(budget=budget).lower_bounds(problem)
        return sum(tightened)

    clean = model(x).detach()
    assert units(clean - 100) == units(clean - 1e-3) == 0
    assert units(clean + math.inf) > units(clean + math.inf, 1e4) > units(clean + math.inf, 10) == 0
