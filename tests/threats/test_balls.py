import math

import cvxpy as cp
import pytest
import torch
from scipy import stats
from torch import nn

from robust_transfer import InputError, evaluate
from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer_plugins.threats.balls import L1, L2, Linf

BALLS = {Linf: 0.3, L2: 0.6, L1: 0.9}
SCALE = (1.0, 0.0, 2.0, 0.5, 1.0)


def generator():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("scale", [None, SCALE])
@pytest.mark.parametrize("domain", [None, (0.0, 1.0)])
@pytest.mark.parametrize("ball", BALLS)
def test_projection_and_support_agree_with_a_convex_solver(ball, domain, scale):
    threat = ball(BALLS[ball], domain, scale)
    x, noise, slopes = torch.rand(3, 6, 5, generator=generator(), dtype=torch.float64)
    x[0], slopes[1, :3], noise[2] = x[0].round(), 0.5, 0.5 + noise[2] / 50
    candidates, slopes = x + 3 * (noise - 0.5), slopes - 0.5
    projected, extreme = threat.project(x, candidates), threat.extreme(x, slopes)
    support = threat.support(x, slopes[:, None])[:, 0]
    assert threat.contains(x, projected).all() and threat.contains(x, extreme).all()
    torch.testing.assert_close(((extreme - x) * slopes).sum(1), support)

    # The variable is the change in units of the scale, in which the projection is nearest.
    units = torch.tensor(scale or (1.0,) * 5).double().expand(6, 5)
    step = cp.Variable((6, 5))
    point = x.numpy() + cp.multiply(units.numpy(), step)
    allowed = [cp.norm(step[row], threat.norm) <= threat.eps for row in range(6)]
    allowed += [point >= 0, point <= 1] if domain else []
    wanted = ((candidates - x) / units).where(units > 0, 0.0)
    cp.Problem(cp.Minimize(cp.sum_squares(step - wanted.numpy())), allowed).solve(cp.CLARABEL)
    torch.testing.assert_close(projected, torch.tensor(point.value), atol=2e-4, rtol=0)
    gains = cp.sum(cp.multiply(point - x.numpy(), slopes.numpy()), axis=1)
    cp.Problem(cp.Maximize(cp.sum(gains)), allowed).solve(cp.CLARABEL)
    torch.testing.assert_close(support, torch.tensor(gains.value), atol=1e-6, rtol=0)


@pytest.mark.parametrize("ball", BALLS)
def test_membership_and_sampling_agree_with_rejection_from_a_cube(ball):
    threat, x = ball(1.0), torch.zeros(6000, 3)
    cube = 2.2 * torch.rand(6000, 3, generator=torch.Generator().manual_seed(1)) - 1.1
    inside = torch.linalg.vector_norm(cube, threat.norm, dim=1) <= 1
    assert torch.equal(threat.contains(x, cube), inside)
    drawn = threat.sample(x, generator())
    assert threat.contains(x, drawn).all()
    for statistic in (lambda v: v[:, 0], lambda v: v.norm(dim=1), lambda v: v[:, 1] * v[:, 2]):
        assert stats.ks_2samp(statistic(drawn), statistic(cube[inside])).pvalue > 0.001


@pytest.mark.parametrize("ball", BALLS)
def test_a_zero_direction_and_a_zero_budget_move_nothing(ball):
    x = torch.rand(3, 4, generator=generator())
    assert torch.equal(ball(0.5, (0, 1)).extreme(x, 0 * x), x)
    assert not ball(0.5, (0, 1)).support(x, 0 * x[:, None]).any()
    assert torch.equal(ball(0.0).project(x, x + 1), x)
    assert not ball(0.0).support(x, x[:, None]).any()


@pytest.mark.parametrize("ball", BALLS)
def test_no_packing_is_larger_than_the_covering_bound(ball):
    """Points more than twice the scale apart need a centre each."""
    threat, kept = ball(1.0, scale=(1.0, 2.0)), []
    for point in threat.sample(torch.zeros(400, 2), generator()).tolist():
        kept += [point] * all(math.dist(point, other) > 0.5 for other in kept)
    assert math.log(len(kept)) <= threat.log_covering_number(2, 0.25) < math.log(60 * len(kept))


def table():
    x = torch.randn(50, 3, generator=generator()) * torch.tensor([1.0, 10.0, 100.0])
    train, test = (Task("t", rows, torch.zeros(50), None) for rows in (x, 1000 * x))
    return Tasks((), train, test, inputs=Inputs((3,), ("age", "Weight", "sex"), fixed=(2,)))


def test_budgets_by_name_in_training_deviations_with_the_datasets_fixed_features():
    tasks = table()
    threat = Linf(0.5, scale={"weight": 2}, units="std").for_tasks(tasks)
    lower, upper = threat.enclosure(torch.zeros(1, 3))
    expected = 0.5 * tasks.train.x.std(0, correction=0) * torch.tensor([1, 2, 0])
    torch.testing.assert_close(upper[0], expected)
    torch.testing.assert_close(lower[0], -expected)
    assert threat.for_tasks(tasks) == threat
    assert Linf(0.5, fixed=("age",)).for_tasks(tasks).scale == (0, 1, 1)
    with pytest.raises(InputError, match="no feature 'wieght'"):
        Linf(0.5, fixed=("wieght",)).for_tasks(tasks)


@pytest.mark.parametrize("ball", BALLS)
def test_a_fixed_feature_is_never_attacked_and_costs_no_certificate(ball):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 2))
    model[0].weight.data[:, [0, 2, 3, 4]] *= 1e-4
    x = torch.randn(20, 5)
    threat = ball(5.0, scale=SCALE)
    report = evaluate(model, x, model(x).argmax(1), threat=threat, attacks=["pgd"])
    assert torch.equal(report.adversarial[:, 1], x[:, 1])
    assert not torch.equal(report.adversarial, x)
    assert report.certified_error == 0
    assert not threat.contains(x, x + 1e-3 * torch.eye(5)[1]).any()
