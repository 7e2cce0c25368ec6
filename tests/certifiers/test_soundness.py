"""Every certifier on random small networks, against brute force."""

import itertools
import math
import random

import pytest
import torch
from torch import nn

from robust_transfer.attacking import refusal
from robust_transfer.contracts import Ball, CertifyProblem
from robust_transfer.nn import Box, Normalize, Sum, enclose, is_affine, windows
from robust_transfer.nn.crown import Relaxation
from robust_transfer.nn.layers import Gather, Permute, Reshape, Slice
from robust_transfer.nn.lipschitz import lipschitz_lower_bounds
from robust_transfer_plugins.certifiers.auto import Auto, ByBranch
from robust_transfer_plugins.certifiers.branch_and_bound import BranchAndBound
from robust_transfer_plugins.certifiers.crown import Crown
from robust_transfer_plugins.certifiers.interval import Interval
from robust_transfer_plugins.certifiers.linear import ExactLinear
from robust_transfer_plugins.certifiers.lipschitz import Lipschitz
from robust_transfer_plugins.threats.balls import L1, L2, Linf

CERTIFIERS = (Interval(), ExactLinear(), Lipschitz(), Crown(steps=4), ByBranch(), Auto(budget=1e4))
SHAPE, ROWS = (2, 5, 6), 3


def randomised(model):
    """Weights, statistics and the weights of sums, with both signs."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.3, 2)
        elif name.endswith("deviation"):
            tensor.uniform_(0.5, 2).mul_(torch.randn_like(tensor).sign())
        elif tensor.is_floating_point():
            tensor.normal_(std=0.7 if tensor.ndim < 2 else 1.5 * tensor[0].numel() ** -0.5)
    return model.double().eval().requires_grad_(False)


def gather(index):
    layer = Gather(index.shape)
    layer.index = index
    return layer


def random_network(seed, affine=False):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)

    def activation():
        options = [nn.ReLU(), nn.ReLU(), nn.ReLU(inplace=True), nn.Tanh(), nn.Sigmoid()]
        if seed % 2:
            options = [nn.LeakyReLU(-0.3), nn.ReLU6(), nn.Hardtanh(-0.2, 0.4), nn.ELU(1.5)]
            options += [nn.Softplus(3), nn.GELU(), nn.GELU("tanh"), nn.SiLU(inplace=True)]
        return nn.Identity() if affine else pick(options)

    def same():
        mode = pick(["zeros", "zeros", "zeros", "reflect", "circular"])
        return nn.Conv2d(
            2, 2, 3, padding=pick([1, 1, "same"]), padding_mode=mode, groups=pick([1, 2])
        )

    def keeping():
        return pick(
            [
                [same(), activation()],
                [same(), nn.BatchNorm2d(2), activation()],
                [Normalize(pick([(), (2, 1, 1), SHAPE]))],
                [nn.Dropout()],
                [Sum(nn.Sequential(activation(), same(), activation()), nn.Identity())],
                [Sum(same(), Sum(nn.Identity(), nn.Sequential(same(), activation())))],
            ]
        )

    shrinking = [
        nn.Conv2d(2, 3, (2, 3), 2, pick([0, 1])),
        nn.Conv2d(2, 2, 2, dilation=2, bias=False),
        nn.AvgPool2d(pick([2, 3]), 2, 1, pick([True, False]), pick([True, False])),
        nn.AdaptiveAvgPool2d(pick([1, (2, 4)])),
        nn.Sequential(Permute((0, 2, 3, 1)), nn.Linear(2, 2), Slice(1, 3)),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 3, 4, 3, 1)),
        nn.Sequential(nn.ConstantPad2d((1, -2, 0, 1), 0.4), nn.Conv2d(2, 2, 3, 2)),
        gather(pick([torch.randint(61, (12,)), torch.randperm(61)[:12]])),
    ]
    if not affine:
        shrinking += [
            nn.MaxPool2d(2, ceil_mode=True),
            nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d(2, 1, 0, 2),
        ]
    body = nn.Sequential(*keeping(), *keeping(), pick(shrinking), activation(), nn.Flatten())
    width = body.eval()(torch.zeros(1, *SHAPE)).shape[1]
    dense = nn.Sequential(nn.Linear(width, 6), nn.BatchNorm1d(6), activation(), nn.Linear(6, 3))
    head = pick([dense, Sum(dense, nn.Linear(width, 3)), nn.Linear(width, 3)])
    tail = pick([[], [], [Normalize(())], [activation()], [Slice(1, 2), Reshape(), Normalize(())]])
    return randomised(nn.Sequential(body, head, *tail))


def random_problem(model, threat, shape=SHAPE):
    x = torch.rand(ROWS, *shape, dtype=torch.float64)
    outputs = model(x.clone()).numel() // ROWS
    directions = torch.randn(ROWS, 2, outputs, dtype=torch.float64)
    return CertifyProblem(
        model, x, threat, directions, torch.full_like(directions[..., 0], math.inf)
    )


def values(problem, points):
    """The specification at points (count, rows, ...): (count, rows, J)."""
    outputs = problem.model(points.flatten(0, 1).clone()).reshape(*points.shape[:2], -1, 1)
    return (problem.specification @ outputs)[..., 0]


def searched(problem, starts=12, steps=12):
    """The least value that conditional gradient descent finds from several random points."""
    threat, x = problem.threat, problem.x.repeat(starts, *[1] * (problem.x.ndim - 1))
    point, least = threat.sample(x, torch.Generator().manual_seed(0)), []
    for step in range(steps):
        found = values(problem, point.requires_grad_().unflatten(0, (starts, -1)))
        least.append(found.detach().amin(0))
        (slope,) = torch.autograd.grad(found[::2, :, 0].sum() + found[1::2, :, 1].sum(), point)
        point = point.detach().lerp(threat.extreme(x, -slope), 2 / (step + 2))
    return torch.stack(least).amin(0)


@torch.no_grad()
def bounds(problem):
    usable = [c for c in CERTIFIERS if not refusal(c, problem.model, problem.threat)]
    return {type(c).__name__: c.lower_bounds(problem) for c in usable}


@pytest.mark.parametrize("ball", [Linf, L2, L1])
@pytest.mark.parametrize(
    "seed", [*range(14), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(14, 80))]
)
def test_no_bound_exceeds_what_a_search_finds(seed, ball):
    pick = random.Random(f"{seed}{ball.label}").choice
    scale = pick([None, (0.5, 2.0), tuple(pick([0.0, 1.0, 3.0]) for _ in range(60))])
    threat = ball(pick([1e-3, 0.03, 0.3]), pick([None, (0.0, 1.0)]), scale)
    problem = random_problem(random_network(seed, affine=seed % 7 == 0), threat)
    least, found = searched(problem), bounds(problem)
    for name, bound in found.items():
        assert (bound <= least + 1e-9).all(), name
    if is_affine(problem.model):
        for name in ("ExactLinear", "Crown"):
            torch.testing.assert_close(found[name], least)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 30))]
)
def test_branch_and_bound_holds_on_every_architecture(seed):
    threat = [Linf(0.1, (0.0, 1.0), (0.0, 1.0)), L2(0.5), Linf(0.1), L1(1.0, (0.0, 1.0))]
    problem = random_problem(random_network(seed), threat[seed // 2 % 4]).select(slice(1))
    bound, points = BranchAndBound(1e9).bounds_and_points(problem)
    least = searched(problem).minimum(values(problem, points[None])[0])
    assert problem.threat.contains(problem.x, points).all()
    assert bound.isfinite().all() and (bound <= least + 1e-9).all()


@pytest.mark.parametrize("ball", [Linf, L2, L1])
@pytest.mark.parametrize("seed", range(7))
def test_bounds_against_a_fine_grid_in_the_plane(seed, ball):
    torch.manual_seed(seed)
    activation = [nn.ReLU, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.ELU, nn.LeakyReLU][seed]
    layers = [m for n in (2, 8, 8) for m in (nn.Linear(n, 8), activation())]
    model = randomised(nn.Sequential(*layers, nn.Linear(8, 3)))
    problem = random_problem(model, ball(0.3), (2,))
    grid = torch.cartesian_prod(*[torch.linspace(-0.3, 0.3, 61, dtype=torch.float64)] * 2)
    grid = grid[torch.linalg.vector_norm(grid, problem.threat.norm, dim=1) <= 0.3]
    points = problem.x + grid[:, None]
    least, found = values(problem, points).amin(0), bounds(problem)
    gaps = {name: least - bound for name, bound in found.items()}
    assert min(gap.min() for gap in gaps.values()) >= -1e-9
    share = 0.5 if activation is nn.GELU else 0.3  # parallel lines fit its dip less well
    assert gaps["Crown"].mean() < share * gaps["Interval"].mean()
    box, outputs = enclose(model, Box.around(problem.x, problem.threat)), model(points)
    assert (box.lower <= outputs + 1e-9).all() and (outputs <= box.upper + 1e-9).all()


@pytest.mark.parametrize("seed", range(8))
def test_with_no_budget_for_the_attacker_every_bound_is_the_clean_value(seed):
    problem = random_problem(random_network(seed), L2(0.0))
    for bound in bounds(problem).values():
        torch.testing.assert_close(bound, values(problem, problem.x[None])[0])


def test_optimised_slopes_reach_the_best_pair_on_a_grid():
    """relu(x) + relu(x − 0.2) − 1.2 x on [−1, 1]: only the two lower slopes matter."""
    hidden, last, skip = nn.Linear(1, 2), nn.Linear(2, 1, bias=False), nn.Linear(1, 1, bias=False)
    model = Sum(nn.Sequential(hidden, nn.ReLU(), last), skip).double().requires_grad_(False)
    hidden.weight.fill_(1), last.weight.fill_(1), skip.weight.fill_(-1.2)
    hidden.bias.copy_(torch.tensor([0, -0.2]))
    one = torch.ones(1, 1, dtype=torch.float64)
    problem = CertifyProblem(model, 0 * one, Linf(1.0), one[None], math.inf * one)
    slopes = itertools.product([i / 50 for i in range(51)], repeat=2)
    best = max(-abs(a + b - 1.2) - 0.2 * b for a, b in slopes)
    assert Crown(steps=0).lower_bounds(problem) < best - 0.1
    assert best - 0.03 < Crown(steps=100).lower_bounds(problem) <= best + 1e-7


@pytest.mark.parametrize("threat", [Linf(0.05, (0.0, 1.0)), L2(0.3), L1(0.5)])
def test_receptive_fields_change_no_bound(threat, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(Normalize((2, 1, 1)), nn.Conv2d(2, 3, (3, 2), (2, 1), 1), nn.BatchNorm2d(3), nn.ReLU()),
        *(nn.Conv2d(3, 2, 2, 1, 1), nn.Conv2d(2, 4, 2, 2, 1, 2, groups=2), nn.ReLU()),
        *(nn.Conv2d(4, 2, 1), nn.Tanh(), nn.Flatten()),
    )
    randomised(model)[0].deviation.fill_(-0.7)
    x = torch.rand(2, 2, 19, 14, dtype=torch.float64)
    local = Relaxation.of(model, x, threat, math.inf).box.radius
    assert local.sum() < Relaxation.of(model, x, threat).box.radius.sum()
    monkeypatch.setattr(windows.Windows, "of", lambda *_: None)
    torch.testing.assert_close(local, Relaxation.of(model, x, threat, math.inf).box.radius)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(2, 3, 3, 1, 1),
        nn.Conv2d(2, 3, (4, 3), (2, 3), (1, 2)),
        nn.Conv2d(2, 3, (5, 6)),
        nn.Conv2d(2, 2, 2, dilation=2, groups=2),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((7, 4)),
    ],
)
def test_a_layers_constant_is_at_least_its_matrix_norm(layer):
    torch.manual_seed(0)
    x = torch.full((1, *SHAPE), 0.5, dtype=torch.float64)
    matrix = torch.autograd.functional.jacobian(randomised(layer), x).reshape(-1, x.numel())
    model, direction = nn.Sequential(layer, nn.ReLU()), torch.eye(len(matrix)).double()[None, :1]
    bound = lipschitz_lower_bounds(model, Box.around(x, L2(1.0)), direction)
    norm = torch.linalg.matrix_norm(matrix, 2)
    assert norm - 1e-9 <= model(x).flatten()[0] - bound < 6 * norm
    for weight in layer.parameters():  # a norm that was remembered must not outlive its weights
        weight.data *= 10
        again = lipschitz_lower_bounds(model, Box.around(x, L2(1.0)), direction)
        assert model(x).flatten()[0] - again >= 10 * norm - 1e-8


@pytest.mark.parametrize("norm", [0.5, 1.5, 3.0])
def test_a_plugins_ball_in_another_norm_is_not_taken_for_l1(norm):
    class Other:
        def enclosure(self, x):
            return x - 1, x + 1

        def ball(self, x):
            return Ball(norm, torch.ones(()))

    model = nn.Sequential(nn.Linear(4, 1, bias=False), nn.ReLU()).double().requires_grad_(False)
    model[0].weight.fill_(1)
    one = torch.ones(1, 1, dtype=torch.float64)
    problem = CertifyProblem(model, torch.zeros(1, 4).double(), Other(), -one[None], math.inf * one)
    for bound in bounds(problem).values():
        assert bound <= -max(1, 4 ** (1 - 1 / norm)) + 1e-9
