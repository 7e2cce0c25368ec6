"""Each estimator against brute force, a closed form or CVXPY."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from robust_transfer.contracts import Task
from robust_transfer.nn.affine import linear_layer
from robust_transfer.solvers.rademacher import margin_complexity
from robust_transfer.theory.estimate import mean_of
from robust_transfer_plugins.losses.margin import Logistic
from robust_transfer_plugins.losses.residual import Squared
from robust_transfer_plugins.quantities.estimators import constants, diversity, networks, rademacher
from robust_transfer_plugins.quantities.estimators.best import best_head_losses, cross_fitted_losses
from robust_transfer_plugins.quantities.estimators.geometry import euclidean_radius, over_domain
from robust_transfer_plugins.quantities.estimators.heads import best_head, head_class
from robust_transfer_plugins.quantities.estimators.stability import on_average_stability
from robust_transfer_plugins.threats.balls import L1, L2, Linf

softplus = nn.functional.softplus


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def binary(rows, features, seed=0):
    generator = seeded(seed)
    x = torch.rand(rows, features, generator=generator)
    y = (x[:, 0] + 0.2 * torch.randn(rows, generator=generator) > 0.5).long()
    return Task("task", x, y, ("no", "yes"))


def heads_of(task, threat, body=None, loss=None, **more):
    body, loss = body or nn.Flatten(), loss or Logistic()
    return head_class(body=body, task=task, threat=threat, loss=loss, generator=seeded(), **more)


def disc(radius):
    """A fine grid on the heads of at most this norm, for one feature and a bias."""
    axis = torch.linspace(-radius, radius, 301)
    grid = torch.cartesian_prod(axis, axis)
    return grid[grid.norm(dim=1) <= radius]


def test_intervals_of_means_cover_95_percent_even_from_three_draws():
    draws = np.random.default_rng(0).normal(size=(2000, 3))
    covered = [low <= 0 <= high for low, high in (mean_of(row).interval for row in draws)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("threat", [Linf(0.2, (0.0, 1.0)), Linf(0.2), L2(0.2), L1(0.2)], ids=str)
@pytest.mark.parametrize("loss", [Logistic(), Squared()], ids=str)
def test_robust_losses_of_affine_models_are_those_of_a_search_of_the_set(threat, loss):
    task, generator = binary(5, 2), seeded()
    body = linear_layer(torch.randn(3, 2, generator=generator), torch.ones(3))
    auxiliary = linear_layer(torch.tensor([[1.0, -2.0]]), torch.tensor([0.5]))
    heads = heads_of(task, threat, body, loss, auxiliary=auxiliary)
    weights = torch.randn(2, 4, generator=generator)
    moves = torch.cartesian_prod(*[torch.linspace(-0.3, 0.3, 121)] * 2)
    for row in range(len(task)):
        x = task.x[row].expand_as(moves)
        points = threat.project(x, x + moves)
        outputs = body(points) @ weights[:, :3].T + weights[:, 3] + auxiliary(points)
        margins = (2 * task.y[row] - 1) * outputs
        worst = loss.value(margins.reshape(-1, 1), "binary").view_as(margins).amax(dim=0)
        assert torch.allclose(heads.losses(weights)[:, row], worst, rtol=1e-3)
    assert heads.exact


def test_robust_losses_on_a_network_err_down_but_not_by_much():
    torch.manual_seed(0)
    body, task = nn.Sequential(nn.Linear(2, 6), nn.Tanh()), binary(20, 2)
    head = torch.randn(7)
    heads = heads_of(task, Linf(0.2), body, aim=head)
    moves = torch.cartesian_prod(*[torch.linspace(-0.2, 0.2, 41)] * 2)
    outputs = body(task.x[:, None] + moves) @ head[:6] + head[6]
    true = softplus(-(2 * task.y[:, None] - 1) * outputs).amax(dim=1)
    found = heads.losses(head[None])[0]
    assert not heads.exact
    assert (found <= true + 1e-4).all() and found.mean() >= 0.99 * true.mean()


@pytest.mark.parametrize("radius", [0.0, 0.3])
@pytest.mark.parametrize("order", [2, math.inf])
def test_margin_complexity_is_the_mean_over_every_sign_vector(order, radius):
    task, weights = binary(6, 2), disc(2.0)
    reach = radius * weights.norm(2 if order == 2 else 1, dim=1, keepdim=True)
    margins = (2 * task.y - 1) * (weights @ task.x.T) - reach
    signs = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=6)))
    true = float((signs @ margins.T).amax(dim=1).mean() / 6)
    found = margin_complexity(
        x=task.x,
        y=task.y,
        weight_radius=2,
        radius=radius,
        order=order,
        generator=seeded(),
        draws=4000,
    )
    assert found.value == pytest.approx(true, rel=0.02)
    assert found.interval[0] < found.value < found.interval[1]


@pytest.mark.parametrize(("robust", "level"), [(True, math.inf), (False, math.inf), (True, 0.8)])
def test_sign_fitting_comes_close_to_a_grid_search_from_below(robust, level):
    task, weights = binary(30, 1), disc(3.0)
    margins = (2 * task.y - 1) * (weights[:, :1] * task.x.T + weights[:, 1:])
    losses = softplus(0.1 * robust * weights[:, :1].abs() - margins)
    signs = rademacher.paired_signs(16, 30, seeded()).float()
    true = float((signs @ losses[losses.mean(dim=1) <= level].T).amax(dim=1).mean() / 30)
    found = rademacher.head_complexity(
        heads_of(task, Linf(0.1)), norm_limit=3, generator=seeded(), robust=robust, risk_level=level
    )
    assert 0.9 * true <= found.value <= 1.01 * true
    assert found.errs == "down"


def two_task_class(body, features):
    tasks, heads = [binary(12, 3, seed) for seed in (1, 2)], torch.eye(2, features + 1)
    return networks.network_class(
        body=body, heads=heads, tasks=tasks, threat=Linf(0.1), loss=Logistic(), generator=seeded()
    )


def test_separate_heads_have_the_complexity_of_their_own_rows():
    found = two_task_class(nn.Flatten(), 3)
    signs = rademacher.paired_signs(5, 24, seeded())[:5].float()
    sums = (signs[..., None] * nn.functional.pad(found.x, (0, 1), value=1.0)).view(5, 2, 12, 4)
    true = float(sums.sum(dim=2).norm(dim=2).sum(dim=1).mean() / 24)
    fitted = networks.network_complexity(found, of="outputs", generator=seeded(), draws=5, steps=30)
    assert 0.97 * true <= fitted.value <= true + 1e-6


def test_a_risk_level_lowers_a_networks_complexity_and_leaves_it_untouched():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(3, 8), nn.ReLU())
    before, found = body[0].weight.clone(), two_task_class(body, 8)
    level = 1.02 * float(found.attacked(seeded())[1].mean())
    local, whole = (
        networks.network_complexity(found, of="robust_losses", generator=seeded(), risk_level=r)
        for r in (level, math.inf)
    )
    assert 0 < local.value < whole.value
    assert torch.equal(body[0].weight, before) and body[0].weight.grad is None


@pytest.mark.parametrize(("limit", "lam"), [(None, 0.0), (1.5, 0.0), (None, 0.05)])
def test_best_head_matches_cvxpy(limit, lam):
    cvxpy = pytest.importorskip("cvxpy")
    task = binary(80, 3)
    x, y, w = task.x.double().numpy(), 2.0 * task.y.numpy() - 1, cvxpy.Variable(4)
    margins = cvxpy.multiply(y, x @ w[:3] + w[3]) - 0.05 * cvxpy.norm(w[:3], 2)
    objective = cvxpy.sum(cvxpy.logistic(-margins)) / 80 + lam * cvxpy.sum_squares(w)
    limits = [cvxpy.norm(w) <= limit] if limit else []
    best = cvxpy.Problem(cvxpy.Minimize(objective), limits).solve()
    heads = heads_of(task, L2(0.05))
    head = best_head(heads, norm_limit=limit, lam=lam)
    reached = float(heads.losses(head[None]).mean() + lam * head.square().sum())
    assert reached == pytest.approx(best, abs=1e-4)


def test_best_in_class_risk_of_a_noisy_line_is_its_noise():
    def rows(seed):
        x = torch.randn(4000, 2, generator=seeded(seed))
        return Task("line", x, x[:, 0] + 0.5 * torch.randn(4000, generator=seeded(seed + 9)), None)

    losses = best_head_losses(
        body=nn.Flatten(),
        plenty=rows(0),
        test=rows(1),
        threat=L2(0.0),
        loss=Squared(),
        generator=seeded(),
    )
    assert float(losses.mean()) == pytest.approx(0.25, abs=0.02)


def test_no_row_is_scored_by_a_rival_that_learnt_from_it():
    train, heldout = (
        Task("t", torch.arange(a, b)[:, None], torch.zeros(b - a), None)
        for a, b in ((0, 4), (4, 11))
    )

    def losses(seen, rows):
        assert len(seen) > len(train) and not torch.isin(rows.x, seen.x).any()
        return rows.x[:, 0]

    found = cross_fitted_losses(
        learn=lambda rows: rows, losses=losses, train=train, heldout=heldout
    )
    assert found.tolist() == list(range(4, 11))


def test_stability_of_the_sample_mean_is_its_closed_form():
    def rows(seed):
        return Task("t", torch.randn(400, 1, generator=seeded(seed)), torch.zeros(400), None)

    train = rows(0)
    before = train.x.clone()
    found = on_average_stability(
        learn=lambda task: linear_layer(task.x.mean(dim=0, keepdim=True)),
        train=train,
        spare=rows(1),
        refits=400,
        generator=seeded(),
    )
    assert found.distance.value == pytest.approx(2 / math.sqrt(math.pi) / 400, rel=0.1)
    assert found.squared_distance.value == pytest.approx(2 / 400**2, rel=0.15)
    assert torch.equal(train.x, before)


def test_gradient_and_smoothness_constants_of_least_squares_are_their_closed_forms():
    x = torch.randn(4, 3, generator=seeded())
    task, model = Task("t", x, torch.ones(4), None), linear_layer(torch.tensor([[1.0, 0.0, 2.0]]))
    w = model.weight.requires_grad_()
    setting = {"model": model, "weights": [w], "task": task, "threat": L2(0.0), "loss": Squared()}
    residuals = (x @ w[0] - 1).detach()
    gradients = 2 * residuals[:, None] * x
    found = constants.gradient_statistics(**setting, generator=seeded())
    assert found.largest_norm.value == pytest.approx(float(gradients.norm(dim=1).max()))
    assert found.variance.value == pytest.approx(float(gradients.var(dim=0, correction=0).sum()))
    in_weights, in_input = constants.smoothness_constants(**setting, generator=seeded())
    mixed = 2 * (x[:, :, None] * w.detach() + residuals[:, None, None] * torch.eye(3))
    assert in_weights.value == pytest.approx(2 * float(x.square().sum(dim=1).max()), rel=1e-4)
    assert in_input.value == pytest.approx(
        float(torch.linalg.matrix_norm(mixed, 2).max()), rel=0.01
    )


def test_input_lipschitz_of_a_matrix_is_its_spectral_norm():
    layer = linear_layer(torch.tensor([[3.0, 0.0], [0.0, 1.0], [4.0, 0.0]]))
    found = constants.input_lipschitz(model=layer, task=binary(3, 2), generator=seeded())
    assert found.value == pytest.approx(5, rel=1e-3)


def test_sizes_over_a_threat_and_its_domain():
    x = torch.zeros(2, 4)
    assert euclidean_radius(Linf(0.5), x) == pytest.approx(1.0)
    assert euclidean_radius(L1(0.5, scale=(1.0, 3.0, 0.0, 1.0)), x) == pytest.approx(1.5)
    layer = linear_layer(torch.tensor([[1.0, -1.0, 0.0, 2.0]]))
    assert over_domain(layer, Linf(0.1, (-1.0, 2.0)), x).tolist() == [7.0]
    assert over_domain(layer, Linf(0.1), x) is None


def test_closed_form_diversity_of_orthogonal_heads_is_one_over_their_number():
    nu, eps = diversity.closed_form_diversity(
        source_heads=torch.eye(4),
        target_head=torch.eye(4)[0],
        feature_energy=4,
        generator=seeded(),
        ridge=0,
    )
    assert (nu.value, eps.value) == pytest.approx((0.25, 0.0))
    assert nu.interval[0] == 0  # a resample can lack the one task that matters


@pytest.mark.parametrize(("source_head", "expected"), [((1.0, 0.0), 1.0), ((0.3, 1.0), 0.09)])
def test_a_pool_finds_how_little_the_sources_miss_a_lost_feature(source_head, expected):
    def task(head, seed):
        x = torch.randn(4000, 2, generator=seeded(seed))
        return Task("t", x, x @ torch.tensor(head), None)

    nu, _ = diversity.pooled_diversity(
        reference=linear_layer(torch.eye(2)),
        pool=[linear_layer(torch.eye(2)[1:])],
        sources=[task(source_head, 0)],
        target=task((1.0, 0.0), 1),
        threat=L2(0.0),
        loss=Squared(),
        generator=seeded(),
    )
    assert nu.value == pytest.approx(expected, rel=0.15)
    assert nu.interval[0] < nu.value < nu.interval[1] and nu.errs == "up"
