"""Attacks against exact answers: linear models, brute force, and published figures."""

import numpy as np
import pytest
import torch
from torch import nn

from attacks.toys import L1, L2, LINF, Apply, build, hosted, inputs, network, predictions
from robust_transfer import evaluate
from robust_transfer.contracts import Scoring
from robust_transfer_plugins.attacks.apgd import checkpoints, logit_spread
from robust_transfer_plugins.attacks.region import region_of

SCALE = [0.0, 2.0, 0.5, 1.0] * 4


def disguised(model):
    """The same function, in a form that `auto` cannot tell is linear."""
    return nn.Sequential(model, Apply(lambda z: z.clamp(min=-1e6)))


def exact_errors(model, x, y, threat):
    """By the support function, which is tested against a convex solver."""
    weight = model[-1].weight @ model[1].weight
    outputs = model(x)
    falls = build("threat", threat).support(x, weight[None] - weight[y][:, None])
    margins = outputs.gather(1, y[:, None]) - outputs - falls
    return margins.scatter(1, y[:, None], 1.0).amin(dim=1) <= 0


@pytest.mark.parametrize("scale", [None, SCALE])
@pytest.mark.parametrize(
    ("attack", "threat", "share"),
    [
        ("auto", LINF, 1),
        ("auto", L2, 1),
        ("auto", L1, 1),
        ({"name": "apgd", "loss": "targeted", "steps": 30}, LINF, 1),
        ({"name": "apgd", "loss": "targeted", "steps": 30}, L2, 0.97),
        ({"name": "apgd", "loss": "ce", "steps": 30}, LINF, 0.7),
        ({"name": "apgd", "loss": "dlr", "steps": 30}, L2, 0.85),
        ({"name": "annealed", "steps": 25, "restarts": 24}, L1, 0.97),
        ({"name": "square", "queries": 300}, LINF, 0.85),
        ({"name": "square", "queries": 300, "together": 4}, L2, 0.6),
    ],
)
def test_the_share_of_a_linear_models_errors_that_is_found(attack, threat, share, scale):
    model, x = network(5, linear=True), inputs(150)
    y, threat = predictions(model, x), {**threat, "eps": threat["eps"] / 3, "scale": scale}
    exact = exact_errors(model, x, y, threat)
    found = evaluate(disguised(model), x, y, threat=threat, attacks=[attack], certifiers=[]).broken
    assert 0.2 < exact.float().mean() < 0.9
    assert not (found & ~exact).any()
    assert found.sum() >= share * exact.sum()


@pytest.mark.parametrize("threat", [LINF, L2, L1])
def test_auto_finds_a_linear_models_errors_without_its_gradients(threat):
    model, x = network(2, linear=True), inputs(60)
    y, threat = predictions(model, x), {**threat, "eps": threat["eps"] / 2}
    hidden = nn.Sequential(Apply(torch.Tensor.detach), disguised(model))
    report = evaluate(hidden, x, y, threat=threat, certifiers=[])
    assert torch.equal(report.broken, exact_errors(model, x, y, threat))
    assert {"zero_gradients", "gradient_free_wins"} <= set(report.diagnostics)


def test_auto_leaves_a_plateau_that_only_a_few_rows_lie_on():
    """Errors need most features at their top, and short of that there is no slope."""
    model = Apply(lambda x: 1 + x[:, 0] * x[:, 1] - 9 * (x[:, 2:].sum(1) - 12).relu())
    x = torch.zeros(60, 22)
    x[3:, 0], x[3:, 2:] = 0.1, -1
    threat = {"name": "linf", "eps": 1, "scale": [0] + [1] * 21}

    def broken(attack):
        settings = {"threat": threat, "attacks": [attack], "certifiers": []}
        return sum(evaluate(model, x, torch.ones(60), **settings, seed=s).broken for s in range(4))

    assert broken("auto")[:3].any() and not broken("halving").any()


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_auto_finds_every_error_that_a_fine_grid_does(norm, thorough):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(2, 40), Apply(lambda h: torch.sin(6 * h)), nn.Linear(40, 4))
    x, side = torch.rand(100, 2), torch.linspace(-0.08, 0.08, 41)
    y, grid = predictions(model, x), torch.cartesian_prod(side, side)
    grid = grid[grid.norm(p=float(norm[1:]), dim=1) <= 0.08]
    tried = predictions(model, (x[:, None] + grid).clamp(0, 1).flatten(0, 1)).view(100, -1)
    by_grid = (tried != y[:, None]).any(dim=1)
    threat, attack = {**LINF, "name": norm, "eps": 0.08}, {"name": "auto", "thorough": thorough}
    report = evaluate(model, x, y, threat=threat, attacks=[attack], certifiers=[])
    assert 10 < by_grid.sum() < 90
    assert report.broken[by_grid].all()


@pytest.mark.parametrize("attack", ["auto", {"name": "apgd", "loss": "targeted", "steps": 10}])
def test_regression_tries_both_sides(attack):
    """The prediction is a little high, but can be pushed much further down than up."""
    model, x = Apply(lambda x: x[:, 0] - 4 * (-x[:, 0]).relu()), torch.zeros(20, 1)
    threat, y = {"name": "linf", "eps": 1}, torch.full((20,), -0.5)
    report = evaluate(model, x, y, threat=threat, attacks=[attack], certifiers=[])
    assert report.attacked_loss == pytest.approx(4.5**2)


@pytest.mark.parametrize("shape", [(7,), (64,), (5, 6), (3, 6, 5), (6, 6, 3), (2, 2, 3, 5)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_square_takes_inputs_of_any_shape_and_layout(shape, norm):
    x = torch.rand(6, *reversed(shape)).permute(0, *range(len(shape), 0, -1))
    model, threat = (
        Apply(lambda x: x.flatten(1).sum(1, keepdim=True) + 99),
        {"name": norm, "eps": 0.1},
    )
    attack, y = {"name": "square", "queries": 150}, torch.ones(6).long()
    found = hosted(attack, model, x, y, threat, Scoring("binary"))
    features = x[0].numel()
    most = 0.1 * (features if norm == "linf" else features**0.5)
    assert (model(x) - model(found)).mean() > (0.6 if norm == "linf" else 0.3) * most


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("features", [20, 20_000])
def test_quick_projections_stay_inside_and_near_the_exact_one(norm, features):
    torch.manual_seed(0)
    threat, x = build("threat", {**LINF, "name": norm, "eps": 1}), torch.rand(30, features).round()
    x = x.lerp(torch.rand_like(x), (torch.rand_like(x) < 0.5).float())
    far = x + torch.randn_like(x) * torch.logspace(-2, 1, 30)[:, None] / features**0.5
    quick, exact = region_of(threat, x).project(far), threat.project(x, far)
    assert threat.contains(x, quick).all()
    # The l2 one may leave a part of the budget unused for points that are several radii away.
    allowed = torch.where((far - x).norm(dim=1) < 2, 0.02, 0.3) if norm == "l2" else 1e-3
    assert ((quick - exact).norm(dim=1) <= allowed).all()


def test_the_quick_l2_projection_stays_inside_where_the_box_does_most_of_the_work():
    torch.manual_seed(0)
    threat, x = build("threat", {**L2, "eps": 0.08}), torch.rand(200_000, 2)
    far = x + torch.randn_like(x) * 10 ** (-4 * torch.rand_like(x))
    assert threat.contains(x, region_of(threat, x).project(far)).all()


def test_apgd_keeps_the_papers_schedule_and_loss():
    assert checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]
    logits = torch.tensor([[1.0, 9, 4, 2, 7]])
    assert logit_spread(logits, targeted=False) == 9 - 4
    assert logit_spread(logits, targeted=True) == 9 - (4 + 2) / 2


@pytest.mark.slow
def test_auto_matches_the_best_published_attack_on_mnist_cnn_a(test_data):
    folder = test_data / "models" / "cnn_a"
    convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)
    model = nn.Sequential(*convolutions, *head)
    model.load_state_dict(torch.load(folder / "mnist_cnn_a_adv.model", "cpu", weights_only=True))
    x, y = (np.load(folder / "mnist" / f"{name}_sdp.npy") for name in "Xy")
    report = evaluate(model, x.transpose(0, 3, 1, 2), y, threat={**LINF, "eps": 0.3}, certifiers=[])
    # 76.0% is proved robust, and the best published attack leaves 76.5%.
    assert 152 <= (~report.broken).sum() <= 154
