import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch import nn

from robust_transfer.contracts import Scoring, Task, Training
from robust_transfer.experiment.prepare import prepare
from robust_transfer.solvers import affine_losses, affine_range, deal_folds, search_penalty
from robust_transfer.solvers.heads import Penalty, Predictor, predictor_solver
from robust_transfer.training.fitter import Fitter
from robust_transfer_plugins.losses.margin import Hinge
from robust_transfer_plugins.losses.residual import Squared
from robust_transfer_plugins.threats.balls import L1, L2, Linf
from small import small

GRID = (1.0, 0.1, 0.01)


@pytest.mark.parametrize("ball", [Linf, L2, L1])
@pytest.mark.parametrize("domain", [None, (0.0, 1.0)])
@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_the_affine_worst_case_is_that_of_a_fine_grid(ball, domain, kind):
    torch.manual_seed(0)
    threat, outputs = ball(0.4, domain, (1.0, 0.5)), 3 if kind == "multiclass" else 1
    x, weights = torch.rand(5, 2).double(), torch.randn(2, outputs, 3).double()
    y = torch.rand(5).double() if kind == "regression" else torch.arange(5) % max(outputs, 2)
    scoring = Scoring(kind, Squared() if kind == "regression" else Hinge())
    low, high = affine_range(weights, x, threat)
    losses = affine_losses(weights, x, y, threat, scoring)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 161).double()] * 2)
    changes = grid[grid.norm(ball.norm, dim=1) <= 1] * torch.tensor([0.4, 0.2])
    for row in range(5):
        points = (x[row] + changes).clamp(*domain or (-9, 9))
        values = points @ weights[..., :-1].mT + weights[:, None, :, -1]
        worst = [scoring.losses(each, y[row].expand(len(each))).max() for each in values]
        expected = (values.amin(dim=1), values.amax(dim=1), torch.stack(worst))
        found = (low[:, row], high[:, row], losses[:, row])
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01)


def test_a_centred_head_and_its_folds_are_scikit_learns_ridge():
    torch.manual_seed(0)
    x, centre, lam = torch.randn(20, 6), torch.randn(1, 7), 0.3
    task = Task("t", x, torch.randn(20), None)
    job = prepare(small(loss="squared"))
    fit = Fitter(job.setup, job.registry, 0, "adapt")
    predictor, penalty = Predictor.centred(nn.Identity(), centre, (6,)), Penalty(lam, (1.0,))
    solver = predictor_solver(predictor, task, Training("standard"), job.setup)
    ones = np.c_[x.numpy(), np.ones(20)]
    rest = task.y.numpy() - ones @ centre[0].numpy()
    head = centre[0].numpy() + Ridge(20 * lam, fit_intercept=False).fit(ones, rest).coef_
    model = solver.fit("target", penalty, fit).model
    np.testing.assert_allclose(model(x).detach()[:, 0], ones @ head, atol=1e-3)
    folds = deal_folds(task, 4, torch.Generator().manual_seed(0))
    ridge, split = Ridge(15 * lam, fit_intercept=False), PredefinedSplit(folds.numpy())
    expected = np.mean((cross_val_predict(ridge, ones, rest, cv=split) - rest) ** 2)
    assert solver.held_out_losses([penalty], folds, fit) == pytest.approx([expected], rel=0.01)


def best_of(loss_of, **settings):
    losses = search_penalty(loss_of, GRID, **settings)
    return min(losses, key=losses.get), len(losses)


@pytest.mark.parametrize(("best", "tried"), [(1e3, 6), (1.0, 3), (0.1, 3), (0.01, 4), (1e-5, 7)])
def test_the_grid_extends_until_the_best_is_inside(best, tried):
    def valley(lam):
        return 1 + math.log10(lam / best) ** 2

    assert best_of(valley) == (best, tried)
    assert best_of(valley, extend=False)[0] == min(max(best, 0.01), 1.0)


def test_the_search_crosses_a_plateau_but_does_not_follow_one():
    assert best_of(lambda lam: 1 + (lam / 1e5 - 1) ** 2)[0] == 1e5
    assert best_of(lambda lam: 1 + lam)[1] <= 5
    assert best_of(lambda lam: 1.0)[1] == 4


def test_a_penalty_whose_loss_is_nan_is_never_chosen():
    assert best_of(lambda lam: math.nan if lam >= 1 else 1 + abs(lam - 0.1))[0] == 0.1
