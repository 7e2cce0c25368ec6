"""Certificates as users get them: through `evaluate`, which trusts no certifier."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from awkward import grid
from robust_transfer import evaluate
from robust_transfer.errors import PluginError
from robust_transfer.evaluation import rivals
from robust_transfer.nn import Normalize

CERTIFIERS = ["auto", "interval", "crown", "lipschitz"]
LINF = {"name": "linf", "eps": 0.02, "domain": [0, 1]}
X = torch.rand(65, 4, generator=torch.Generator().manual_seed(0))


def network(outputs=3, middle=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 12), *middle, nn.ReLU(), nn.Linear(12, outputs)).eval()
    model[-1].bias.data -= model(X).mean(0).detach()
    return model


def labels(model, x=X):
    outputs = model(x).reshape(len(x), -1)
    return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()


def report(model, certifier="auto", x=X, y=None, **options):
    options = {"threat": LINF, "attacks": ["pgd"], **options}
    y = labels(model, x) if y is None else y
    return evaluate(model, x, y, certifiers=[certifier], **options)


class Custom(nn.Module):
    def __init__(self, inner, after):
        super().__init__()
        self.inner, self.after = inner, after

    def forward(self, x):
        hidden = F.relu(self.inner[0](x.float().view(x.size(0), -1)))
        return self.after(self.inner[-1](hidden))


@dataclass(frozen=True)
class Claims:
    """Says that nothing falls further than `fall` below the clean value."""

    fall: float

    def lower_bounds(self, problem):
        return (problem.specification @ problem.model(problem.x)[..., None])[..., 0] - self.fall


@pytest.mark.parametrize("attack", ["auto", "pgd"])
def test_a_lying_certifier_stops_the_evaluation(attack):
    with pytest.raises(RuntimeError, match=r"beat a certificate on row \d+.*Claims"):
        report(network(), Claims(0.0), attacks=[attack])


def test_a_bound_above_the_clean_value_is_refused_without_any_attack():
    with pytest.raises(PluginError, match="'Claims' is unsound"):
        report(network(), Claims(-1.0), attacks=[])


@pytest.mark.parametrize("fall", [math.nan, -math.inf])
def test_a_bound_that_is_no_number_certifies_nothing(fall):
    assert report(network(), Claims(fall)).certified_error == 1


@pytest.mark.parametrize("certifier", CERTIFIERS)
def test_nan_weights_certify_nothing(certifier):
    model = network()
    model[0].weight.data[0, 0] = math.nan
    assert not report(model, certifier, attacks=[], loss="logistic").certified.any()


@pytest.mark.parametrize("certifier", CERTIFIERS)
def test_an_unknown_layer_is_named_and_nothing_is_certified(certifier):
    class Doubled(nn.ReLU):
        def forward(self, x):
            return x * x

    hooked = network()
    hooked[1].register_forward_hook(lambda *call: call[2].exp())
    models = {
        "LayerNorm": network(middle=[nn.LayerNorm(12)]),
        "Doubled": network(middle=[Doubled()]),
        "BatchNorm": network(middle=[nn.BatchNorm1d(12, track_running_stats=False)]),
        "ReLU (with a hook)": hooked,
        "calls sin": Custom(network(), torch.sin),
    }
    for name, model in models.items():
        found = report(model, certifier, attacks=[])
        assert found.certified_error is None and not found.certified.any()
        assert any(name in warning for warning in found.warnings), found.warnings


@pytest.mark.parametrize("certifier", CERTIFIERS)
@pytest.mark.parametrize(
    "after", [lambda z: z * 1000, lambda z: z / 1e6, lambda z: F.log_softmax(z, dim=1)]
)
def test_a_custom_forward_is_certified_like_its_layers(certifier, after):
    model = network()
    plain = report(model, certifier)
    assert plain.certified.any()
    assert torch.equal(report(Custom(model, after), certifier).certified, plain.certified)


def test_every_certifier_in_a_list_gets_the_graph():
    model, options = network(), {"threat": LINF, "attacks": [], "certifiers": ["interval", "crown"]}
    plain, custom = (
        evaluate(m, X, labels(model), **options) for m in (model, Custom(model, nn.LogSoftmax(1)))
    )
    assert plain.certified.any() and torch.equal(custom.certified, plain.certified)


def test_a_graph_that_differs_from_the_model_under_attack_stops_the_evaluation():
    model = Custom(network(), nn.Identity())

    @dataclass(frozen=True)
    class Meanwhile:
        """Stands for anything that changes the model after it was captured."""

        def perturb(self, problem):
            model.after = torch.neg
            return problem.x

    del model.after
    model.after = torch.clone
    with pytest.raises(RuntimeError, match="differ on attacked inputs"):
        report(model, attacks=[Meanwhile()])


@pytest.mark.parametrize("certifier", CERTIFIERS)
def test_with_eps_zero_every_right_row_is_certified_and_no_wrong_one(certifier):
    model = network()
    y = labels(model).where(torch.arange(65) % 3 > 0, 0)
    found = report(model, certifier, y=y, threat={**LINF, "eps": 0}, loss="logistic")
    assert torch.equal(found.certified, y == labels(model))
    assert found.certified_loss == pytest.approx(found.clean_loss)


@pytest.mark.parametrize("certifier", CERTIFIERS)
@pytest.mark.parametrize("outputs", [1, 2, 4])
def test_batch_size_and_output_shape_change_no_certificate(certifier, outputs):
    model = network(outputs)
    first = report(model, certifier, batch_size=64)
    assert 0 <= first.attacked_error <= first.certified_error < 1
    shaped = nn.Sequential(model, nn.Flatten(0)) if outputs == 1 else model
    for size in (1, 7) if outputs == 1 else (7,):
        found = report(shaped, certifier, batch_size=size, attacks=[])
        assert torch.equal(found.certified, first.certified)


@pytest.mark.parametrize("survivors", [0, 1])
def test_all_rows_wrong_or_one_survivor(survivors):
    model = network()
    right = torch.zeros(65, dtype=torch.bool)
    right[report(model).certified.nonzero()[3 : 3 + survivors, 0]] = True
    y = labels(model).where(right, (labels(model) + 1) % 3)
    assert torch.equal(report(model, y=y).certified, right)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_certifying_works_in_any_grad_mode_and_leaves_the_model_alone(context):
    model = network(middle=[nn.BatchNorm1d(12), nn.Dropout()])
    y, threat = labels(model), {"name": "l2", "eps": 0.1}
    expected = report(model, threat=threat).certified
    model.train()[2].eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    state = torch.get_rng_state()
    with context():
        assert torch.equal(report(model, y=y, threat=threat).certified, expected)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", math.inf)])
def test_a_linear_model_is_certified_by_the_closed_form(norm, dual):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), 100 * (X - 0.5)
    margins = model(x).abs()[:, 0].detach() - 10 * model.weight.detach().norm(dual)
    found = report(model, x=x, threat={"name": norm, "eps": 10}, loss="logistic")
    assert found.certifiers == ("exact_linear",)
    assert torch.equal(found.certified, margins > 0)
    torch.testing.assert_close(found.losses["certified"].float(), F.softplus(-margins))


def test_regression_without_a_tolerance_gets_the_tightest_loss():
    model, threat = network(1), {"name": "linf", "eps": 0.1}
    y = model(X)[:, 0].detach() + 0.01
    loose, tight = (report(model, name, y=y, threat=threat) for name in ("interval", "auto"))
    assert tight.attacked_loss <= tight.certified_loss < 0.5 * loose.certified_loss


def test_a_margin_within_the_models_own_rounding_is_not_certified():
    """Adding and removing 1e4 leaves three decimals in single precision."""
    there, back = Normalize(()), Normalize(())
    there.mean.fill_(-1e4), back.mean.fill_(1e4)
    x = torch.linspace(0.0102, 0.03, 65)[:, None]
    model, threat = nn.Sequential(there, back), {"name": "linf", "eps": 0.01}
    found = report(model, x=x, threat=threat, attacks=[])
    fails = model(x - 0.01)[:, 0] <= 0
    assert fails.any() and not found.certified[fails].any() and found.certified[-1]


def many_classes(*middle):
    torch.manual_seed(0)
    x, last = torch.randn(40, 2), nn.Linear(6 if middle else 2, 150)
    last.weight.data = 5 * F.normalize(torch.randn_like(last.weight))
    model = nn.Sequential(*middle, last).requires_grad_(False)
    y = labels(model, x)
    outputs = torch.stack([model(point.float()) for point in grid(x, 0.1, 9)])
    return model, x, y, outputs


@pytest.mark.parametrize("linear", [True, False])
def test_many_classes_are_bounded_a_few_rivals_at_a_time(linear, monkeypatch):
    torch.manual_seed(1)
    model, x, y, outputs = many_classes(*(() if linear else (nn.Linear(2, 6), nn.ReLU())))
    robust = (outputs.argmax(2) == y).all(0)
    worst = F.cross_entropy(outputs.movedim(0, 2), y[:, None].expand(-1, 81), reduction="none")
    monkeypatch.setattr(rivals, "RIVALS", 2)
    found = report(model, x=x, threat={"name": "linf", "eps": 0.1}, loss="logistic", attacks=[])
    assert not robust.all() and not (found.certified & ~robust).any()
    assert (found.losses["certified"] >= worst.amax(1) - 1e-5).all()
    monkeypatch.setattr(rivals, "MANY_CLASSES", 1000)
    whole = report(model, x=x, threat={"name": "linf", "eps": 0.1}, attacks=[])
    assert found.certified.tolist() == whole.certified.tolist() and found.certified.any()


def test_the_exact_attack_breaks_every_row_that_a_corner_does_among_many_classes():
    model, x, y, outputs = many_classes()
    broken = (outputs.argmax(2) != y).any(0)
    found = report(model, x=x, threat={"name": "linf", "eps": 0.1}, attacks=["exact_linear"])
    assert broken.any() and found.broken.tolist() == broken.tolist()
