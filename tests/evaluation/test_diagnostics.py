import pytest
import torch
from torch import nn

from attacks.toys import L1, L2, LINF, Apply, inputs, network, predictions
from robust_transfer import evaluate

X, MODEL = inputs(60), network()
Y = predictions(MODEL, X)
SMALL = {**LINF, "eps": 0.04}


def run(model=MODEL, threat=SMALL, y=Y, **settings):
    return evaluate(model, X, y, threat=threat, **{"certifiers": [], **settings})


@pytest.mark.parametrize("loss", [None, "cross_entropy"])
@pytest.mark.parametrize("threat", [LINF, L2, L1])
def test_a_sound_evaluation_raises_nothing(threat, loss):
    report = run(threat={**threat, "eps": threat["eps"] / 3}, loss=loss)
    assert 0 < report.attacked_error < 1
    assert report.diagnostics == report.warnings == ()


def test_a_random_model_is_flagged_attacked_and_never_certified():
    noisy = nn.Sequential(Apply(lambda x: x + 0.02 * torch.randn_like(x)), MODEL)

    class Credulous:
        def lower_bounds(self, problem):
            return torch.full(problem.specification.shape[:2], 1e-3)

    report = run(noisy, certifiers=[Credulous(), "auto"])
    assert report.diagnostics == ("random_model",)
    assert any("random" in line for line in report.warnings)
    assert report.certified_error is None and not report.certified.any()
    # The points found fool the model without its noise too, so they are not lucky draws.
    assert (predictions(MODEL, report.adversarial) != Y).sum() >= 0.7 * run().broken.sum()


def test_a_flat_row_that_is_certified_raises_no_doubt():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1), nn.ReLU(), nn.Linear(1, 1))
    model[1].weight.data, model[1].bias.data = torch.eye(1, 16), torch.tensor([-0.5])
    model[3].weight.data, model[3].bias.data = torch.ones(1, 1), torch.tensor([-0.1])
    y = predictions(model, X)
    assert run(model, y=y, attacks=["apgd"]).diagnostics == ("zero_gradients",)
    assert run(model, y=y, attacks=["apgd"], certifiers=["auto"]).diagnostics == ()


def test_dropout_is_not_randomness():
    assert run(nn.Sequential(nn.Dropout(), MODEL).train()).diagnostics == ()


@pytest.mark.parametrize("order", [1, -1])
def test_square_beating_misleading_gradients_is_flagged(order):
    misleading = nn.Sequential(Apply(lambda x: 2 * x.detach() - x), MODEL)
    attacks = ["pgd", {"name": "square", "queries": 100}][::order]
    assert "gradient_free_wins" in run(misleading, attacks=attacks).diagnostics
    assert "gradient_free_wins" not in run(misleading, attacks=attacks[:1]).diagnostics


def test_auto_escalates_when_gradients_mislead():
    report = run(nn.Sequential(Apply(lambda x: 2 * x.detach() - x), MODEL))
    assert report.diagnostics == ("gradient_free_wins",)
    assert report.broken.sum() >= run().broken.sum() - 1


@pytest.mark.parametrize(("steps", "flagged"), [(2, True), (40, False)])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_an_attack_cut_short_is_flagged(steps, flagged, task):
    model, y = (MODEL, Y) if task == "classification" else (network(1), X.flatten(1).mean(1))
    report = run(model, y=y, attacks=[{"name": "pgd", "steps": steps, "step_size": 0.005}])
    assert ("still_improving" in report.diagnostics) == flagged
    assert any("still improving" in line for line in report.warnings) == flagged


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_constant_predictor_is_flagged(outputs):
    model = network(outputs)
    model[-1].bias.data[0] += 100
    report = run(model, y=Y.clamp(max=1))
    assert report.diagnostics == ("constant_predictor",)
    assert any("constant predictor" in line for line in report.warnings)


@pytest.mark.parametrize(("slope", "advice"), [(0.0, "collapsed"), (3.0, "decision.recall")])
def test_a_rare_class_is_not_taken_for_collapsed_training(slope, advice):
    model = Apply(lambda x: slope * x[:, 0, 0, :1] - 5)
    warnings = run(model, y=Y.clamp(max=1)).warnings
    (warning,) = (line for line in warnings if "same prediction" in line)
    assert [word for word in ("collapsed", "decision.recall") if word in warning] == [advice]


def test_flat_zones_raise_no_doubt_once_every_row_is_broken_or_certified():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1), nn.ReLU(), nn.Linear(1, 1))
    model[1].weight.data, model[1].bias.data = torch.eye(1, 16), torch.tensor([-0.5])
    model[3].weight.data, model[3].bias.data = torch.ones(1, 1), torch.tensor([-0.001])
    attacks = [{"name": "pgd", "random_start": False}, {"name": "square", "queries": 50}]
    settings = {"threat": {**LINF, "eps": 0.2}, "y": predictions(model, X), "attacks": attacks}
    assert "gradient_free_wins" in run(model, **settings).diagnostics
    report = run(model, certifiers=["auto"], **settings)
    assert report.attacked_error == report.certified_error and report.diagnostics == ()


def test_outputs_that_are_not_finite_count_as_errors():
    model = Apply(lambda x: MODEL(x) + 0 * (x[:, 0, 0, :1] - 0.2).log())
    report = run(model)
    assert report.diagnostics[0] == "non_finite_outputs"
    assert torch.equal(report.wrong, X[:, 0, 0, 0] < 0.2)


def test_a_model_that_cannot_take_gradients_can_be_attacked_without_them():
    model = Apply(lambda x: MODEL(torch.from_numpy(x.numpy())))
    report = run(model, attacks=[{"name": "square", "queries": 50}])
    assert report.attacked_error > 0 and report.diagnostics == ("zero_gradients",)
