"""Branch and bound against an exact mixed-integer program, and what the host does with it."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

from robust_transfer import evaluate
from robust_transfer.contracts import CertifyProblem
from robust_transfer.errors import PluginError
from robust_transfer.nn import Sum
from robust_transfer_plugins.certifiers.branch_and_bound import BranchAndBound
from robust_transfer_plugins.certifiers.branching import attack
from robust_transfer_plugins.certifiers.crown import Crown
from robust_transfer_plugins.threats.balls import L2, Linf


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    for linear in layers[::2]:
        nn.init.kaiming_normal_(linear.weight)
    return nn.Sequential(*layers[:-1]).eval().requires_grad_(False)


def exact_minimum(model, x, eps):
    """The least first output on a box. Each ReLU has an output and a binary variable."""
    *hidden, (last, constant) = [(m.weight.numpy(), m.bias.numpy()) for m in model[::2]]
    count = len(x) + 2 * sum(len(bias) for _, bias in hidden)
    eye, binary = np.eye(count), np.zeros(count)
    low, high = x.numpy() - eps, x.numpy() + eps
    ends, rules, before, at = [(low, high)], [], eye[: len(x)], len(x)
    for weight, bias in hidden:
        centre, radius = weight @ (low + high) / 2 + bias, abs(weight) @ (high - low) / 2
        size, low, high = len(bias), centre - radius, centre + radius
        z, out, on = weight @ before, eye[at : at + size], eye[at + size : at + 2 * size]
        rules += [
            LinearConstraint(out - z, lb=bias),
            LinearConstraint(out - z - low[:, None] * on, ub=bias - low),
            LinearConstraint(out - high[:, None] * on, ub=0),
        ]
        binary[at + size : at + 2 * size] = 1
        low, high, before, at = low.clip(0), high.clip(0), out, at + 2 * size
        ends += [(low, high), (np.zeros(size), np.ones(size))]
    found = milp(
        last[0] @ before,
        constraints=rules,
        integrality=binary,
        bounds=Bounds(*map(np.concatenate, zip(*ends, strict=True))),
        options={"mip_rel_gap": 1e-7},
    )
    return found.fun + constant[0]


def question(model, x, threat, enough):
    one = torch.ones(1, 1, dtype=torch.float64)
    return CertifyProblem(model, x[None], threat, one[None], enough * one)


@pytest.mark.parametrize(
    ("widths", "eps", "seed"),
    [((14, 12, 12, 1), 0.4, 0), ((20, 8, 8, 8, 1), 0.4, 1), ((2, 10, 10, 10, 1), 1.5, 2)],
)
def test_it_decides_either_side_of_the_exact_minimum(widths, eps, seed, monkeypatch):
    model, x = mlp(*widths, seed=seed).double(), torch.rand(widths[0]).double()
    least = exact_minimum(model, x, eps)
    near = 0.01 * (model(x).item() - least)
    true, false = (question(model, x, Linf(eps), least + gap) for gap in (-near, near))
    assert Crown().lower_bounds(true) < least - near
    assert least - near < BranchAndBound().lower_bounds(true) <= least + 1e-6
    point = BranchAndBound().bounds_and_points(false)[1]
    assert model(point) <= least + near and (point - x).abs().max() <= eps + 1e-12
    # A counterexample ends the work early, which could hide a bound that would pass it.
    monkeypatch.setattr(attack, "_refutes", lambda values, _: (values != values).any(dim=-1))
    assert BranchAndBound(3e9).lower_bounds(false) <= least + 1e-6


def test_a_residual_network_in_a_disc_is_bounded_as_a_fine_grid_says():
    block = Sum(mlp(8, 8, 8, seed=1), nn.Identity())
    model = nn.Sequential(mlp(2, 8, 8), block, nn.ReLU(), mlp(8, 1, seed=2)).double().eval()
    x = torch.zeros(2).double()
    radii, angles = torch.linspace(0, 1, 100).double(), torch.linspace(0, 6.3, 600).double()
    least = model(torch.view_as_real(torch.polar(radii[:, None], angles)).view(-1, 2)).min()
    problem = question(model, x, L2(1.0), math.inf)
    near = 0.03 * (model(x) - least)
    assert Crown().lower_bounds(problem) < least - near
    assert least - near < BranchAndBound().lower_bounds(problem) <= least


def test_a_rows_result_depends_on_neither_the_run_nor_the_other_rows():
    model, x = mlp(14, 24, 24, 1).double(), torch.rand(2, 14).double()
    ones = torch.ones(2, 1, 1).double()
    both = CertifyProblem(model, x, Linf(0.5), ones, math.inf * ones[0].expand(2, 1))
    bounds = BranchAndBound(1e9).lower_bounds(both)
    torch.testing.assert_close(bounds[1:], BranchAndBound(1e9).lower_bounds(both.select([1])))
    assert (bounds < BranchAndBound(3e9).lower_bounds(both)).all()
    assert BranchAndBound(tightest=False).lower_bounds(both).isneginf().all()
    assert BranchAndBound(10).lower_bounds(both).isneginf().all()


def test_the_bracket_closes_for_classes_and_for_a_regression():
    model, x = mlp(6, 16, 16, 3), torch.rand(12, 6)
    options = {"threat": {"name": "linf", "eps": 0.2}, "attacks": []}
    y = model(x).argmax(dim=1)
    found = evaluate(model, x, y, certifiers=["branch_and_bound"], **options)
    assert torch.equal(found.certified, ~found.broken) and found.broken.any()
    assert (model(found.adversarial).argmax(dim=1) != y).equal(found.broken)
    assert found.certified.any()

    model, x = mlp(6, 16, 16, 1), x[:3]
    options = {"threat": {"name": "linf", "eps": 0.3}, "loss": "absolute"}
    rough, tight = (
        evaluate(model, x, model(x)[:, 0] + 0.01, certifiers=[name], **options)
        for name in ("auto", {"name": "branch_and_bound", "budget": 5e9})
    )
    assert tight.attacked_loss <= tight.certified_loss < 1.02 * tight.attacked_loss
    assert rough.certified_loss > 1.05 * tight.attacked_loss


def test_auto_proves_more_than_crown_and_says_what_is_left():
    model, x = mlp(14, 48, 48, 1), torch.rand(12, 14)
    model[-1].bias += 1.5 - model(x).mean()
    options = {"threat": {"name": "linf", "eps": 0.14}, "attacks": ["pgd"]}
    y = (model(x)[:, 0] > 0).long()
    crown, scant, auto = (
        evaluate(model, x, y, certifiers=[certifier], **options)
        for certifier in ("crown", {"name": "auto", "budget": 1e6}, "auto")
    )
    assert auto.certified_error == auto.attacked_error < crown.certified_error
    assert not auto.advice and not crown.advice
    assert f"decides {int((auto.certified & ~scant.certified).sum())} of the 12" in scant.advice
    assert "evaluation.certifiers=branch_and_bound" in scant.advice


def test_a_counterexample_behind_a_plateau_is_found_and_not_credited_to_a_named_attack():
    """The output is constant unless nearly all 40 inputs lean one way."""
    model, x = mlp(40, 1, 1), torch.zeros(1, 40)
    model[0].weight.sign_(), model[0].bias.fill_(-3.6)
    model[2].weight.fill_(-10), model[2].bias.fill_(1)
    options = {"y": torch.ones(1).long(), "threat": {"name": "linf", "eps": 0.1}}
    assert evaluate(model, x, attacks=["pgd"], **options).attacked_error == 0
    for chosen in ({}, {"attacks": ["pgd"], "certifiers": ["branch_and_bound"]}):
        found = evaluate(model, x, **chosen, **options)
        assert found.attacked_error == 1 and model(found.adversarial) < 0


@dataclass(frozen=True)
class Offering:
    """Proves nothing, and offers the rows moved by `shift`."""

    shift: float
    rows: int = 4

    def lower_bounds(self, problem):
        return torch.full_like(problem.enough, -math.inf)

    def bounds_and_points(self, problem):
        return self.lower_bounds(problem), problem.x[: self.rows] + self.shift


@pytest.mark.parametrize(("shift", "broken"), [(-0.1, 2), (0.1, 0), (-0.5, 0), (math.nan, 0)])
def test_the_host_counts_only_points_that_are_allowed_and_wrong(shift, broken):
    x = torch.tensor([[0.02], [0.07], [0.2], [0.3]])
    options = {"threat": {"name": "linf", "eps": 0.1}, "attacks": []}
    found = evaluate(
        nn.Identity(), x, torch.ones(4).long(), certifiers=[Offering(shift)], **options
    )
    assert found.broken.sum() == broken
    with pytest.raises(PluginError, match="points of shape"):
        wrong = replace(Offering(shift), rows=3)
        evaluate(nn.Identity(), x, torch.ones(4).long(), certifiers=[wrong], **options)
