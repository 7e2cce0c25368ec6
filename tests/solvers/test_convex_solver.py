"""The solver against CVXPY, which is given the worst case in its dual form."""

import math

import cvxpy as cp
import numpy as np
import pytest
import torch

from oracle import optimum, rows
from robust_transfer import solvers
from robust_transfer.errors import InputError
from robust_transfer_plugins.threats.balls import L1, L2, Linf

THREATS = {"linf": (Linf, 0.05), "l2": (L2, 0.2), "l1": (L1, 0.5)}


def problem_of(x, y, kind, loss, threat, ridge=0.01, **settings):
    region = solvers.Region.around(torch.tensor(x)[None], threat)
    return solvers.Problem(region, torch.tensor(y)[None], kind, loss, ridge, **settings)


def assert_optimal(problem, best):
    state = solvers.solve(problem)
    assert float(state.objective) == pytest.approx(best, abs=1e-6)
    assert float(state.gap) <= 1e-6
    assert float(state.objective - state.gap) <= best + 5e-8


@pytest.mark.parametrize("domain", [None, (0.0, 1.0)])
@pytest.mark.parametrize("norm", THREATS)
@pytest.mark.parametrize(
    ("kind", "loss"), [("binary", "logistic"), ("regression", "squared"), ("binary", "hinge")]
)
def test_every_norm_reaches_the_optimum(kind, loss, norm, domain):
    x, y = rows(kind)
    threat = THREATS[norm][0](THREATS[norm][1], domain)
    assert_optimal(problem_of(x, y, kind, loss, threat), optimum(x, y, kind, loss, threat))


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("binary", "squared"),
        ("binary", "squared_hinge"),
        ("regression", "absolute"),
        ("regression", "huber"),
        ("multiclass", "logistic"),
        ("multiclass", "hinge"),
    ],
)
def test_other_losses_reach_the_optimum(kind, loss):
    x, y = rows(kind)
    threat = Linf(0.05, (0.0, 1.0))
    problem = problem_of(x, y, kind, loss, threat, outputs=3 if kind == "multiclass" else 1)
    assert_optimal(problem, optimum(x, y, kind, loss, threat))


@pytest.mark.parametrize("domain", [None, (0.0, 1.0)])
def test_many_classes_in_a_euclidean_ball(domain):
    x, y = rows("multiclass", count=24)
    threat = L2(0.2, domain)
    problem = problem_of(x, y, "multiclass", "logistic", threat, outputs=3)
    assert_optimal(problem, optimum(x, y, "multiclass", "logistic", threat))


@pytest.mark.parametrize("ridge", [0.0, 0.01])
def test_lasso(ridge):
    x, y = rows("binary")
    lasso = torch.full((1, 6), 0.01, dtype=torch.float64)
    problem = problem_of(x, y, "binary", "logistic", L2(0.1), ridge, lasso=lasso)
    best = optimum(x, y, "binary", "logistic", L2(0.1), lam=ridge, lasso=0.01)
    assert_optimal(problem, best)


def test_norm_limit():
    x, y = rows("regression")
    limit = torch.full((1, 6), 1 / 0.5, dtype=torch.float64)
    problem = problem_of(x, y, "regression", "squared", Linf(0.05), limit=limit)
    assert_optimal(problem, optimum(x, y, "regression", "squared", Linf(0.05), limit=0.5))
    assert solvers.solve(problem).solution.norm() <= 0.5 + 1e-12


def test_features_of_very_different_scales():
    x, y = rows("regression")
    scale = np.array([1e-2, 1, 30, 1e3, 0.5])
    threat = L2(0.1, scale=tuple(scale * [1, 1, 0, 1, 1]))
    x, y = (x + 3) * scale, y + 5
    problem = problem_of(x, y, "regression", "squared", threat)
    assert_optimal(problem, optimum(x, y, "regression", "squared", threat))


def test_boxes_with_a_radius_for_each_row_and_feature():
    x, y = rows("binary")
    radius = np.random.default_rng(1).uniform(0, 0.1, x.shape) * [1, 0, 1, 1, 1]
    w, b = cp.Variable(5), cp.Variable()
    margins = cp.multiply(2 * y - 1, x @ w + b) - radius @ cp.abs(w)
    cost = cp.mean(cp.logistic(-margins)) + 0.01 * (cp.sum_squares(w) + b**2)
    region = solvers.Region.boxes(torch.tensor(x)[None], torch.tensor(radius)[None])
    problem = solvers.Problem(region, torch.tensor(y)[None], "binary", "logistic", 0.01)
    assert_optimal(problem, cp.Problem(cp.Minimize(cost)).solve(solver="CLARABEL"))


@pytest.mark.parametrize("kind", ["binary", "regression", "multiclass"])
def test_replicates_are_independent(kind):
    data = [rows(kind, seed=seed) for seed in range(6)]
    x, y = (torch.tensor(np.stack(part)) for part in zip(*data, strict=True))
    ridge = torch.logspace(-3, 0, 6, dtype=torch.float64)[:, None]
    loss, outputs = ("squared" if kind == "regression" else "logistic"), 1 + 2 * (kind[0] == "m")
    threat = L2(0.2, (0.0, 1.0))

    def solved(part):
        region = solvers.Region.around(x[part], threat)
        return solvers.solve(solvers.Problem(region, y[part], kind, loss, ridge[part], outputs))

    alone = torch.cat([solved(slice(index, index + 1)).objective for index in range(6)])
    torch.testing.assert_close(solved(slice(None)).objective, alone, rtol=0, atol=2e-7)


def test_the_gap_is_valid_at_every_step_and_a_step_is_pure():
    x, y = rows("regression")
    problem = problem_of(x, y, "regression", "squared", L1(0.5, (0.0, 1.0)))
    best = optimum(x, y, "regression", "squared", L1(0.5, (0.0, 1.0)))
    state = solvers.start(problem)
    for _ in range(15):
        again, state = solvers.step(problem, state), solvers.step(problem, state)
        assert torch.equal(again.solution, state.solution)
        assert state.objective - state.gap <= best + 1e-7 <= state.objective + 2e-7


def test_the_worst_squared_loss_follows_the_residual():
    """The paper's perturbation would give 0.64 here, which is less than the clean loss."""
    problem = problem_of(np.ones((1, 1)), np.ones(1), "regression", "squared", Linf(0.1))
    assert float(problem.robust_losses(torch.tensor([[2.0, 0.0]]).double())) == pytest.approx(1.44)


def test_a_ball_that_is_not_the_whole_story_is_declined():
    class Smaller(Linf):
        def support(self, x, directions):
            return super().support(x, directions) / 2

    assert solvers.Region.around(torch.rand(1, 4, 3).double(), Smaller(0.1)) is None
    with pytest.raises(InputError, match="no 'logistic' loss for regression"):
        problem_of(*rows("regression"), "regression", "logistic", Linf(math.ulp(0)))
