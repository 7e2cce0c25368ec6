"""However a linear model is packaged, `evaluate` finds the closed-form robust error."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from robust_transfer import InputError, evaluate

EPS = 0.05
LINF = {"name": "linf", "eps": EPS}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Wrap(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def worst_margins(layer, x, y, eps):
    """In double precision, from the weights alone."""
    weight, bias = layer.weight.detach().double(), layer.bias.detach().double()
    if len(weight) == 1:
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    gaps, offsets = weight[y][:, None] - weight, bias[y][:, None] - bias
    margins = (gaps @ x.double()[..., None])[..., 0] + offsets - eps * gaps.abs().sum(dim=2)
    return margins.scatter(1, y[:, None], torch.inf).amin(dim=1)


def problem(outputs, rows=40):
    """A linear model, rows that are far from any tie, its labels, and which rows can be broken."""
    generator = torch.Generator().manual_seed(outputs)
    layer, x = nn.Linear(6, outputs), torch.rand(400, 6, generator=generator)
    layer.weight.data = torch.randn(outputs, 6, generator=generator)
    layer.bias.data = -layer.weight.data.sum(dim=1) / 2
    y = layer(x).argmax(dim=1) if outputs > 1 else (layer(x)[:, 0] > 0).long()
    worst = worst_margins(layer, x, y, EPS)
    clear = ((worst.abs() > 0.06) & (worst_margins(layer, x, y, 0) > 0.06)).nonzero()[:rows, 0]
    assert 2 < (worst[clear] < 0).sum() < rows - 2
    return layer, x[clear], y[clear], worst[clear] < 0


def assert_true_figures(report, broken, certifies=True):
    assert report.clean_error == 0
    assert report.broken.tolist() == broken.tolist()
    assert not (report.certified & broken).any()
    if certifies:
        assert report.certified.tolist() == (~broken).tolist(), report.warnings


def exported(model, x, **settings):
    return torch.export.export(nn.Sequential(model).eval(), (x,), **settings)


def pruned(layer):
    return prune.identity(layer, "weight")


Pair = namedtuple("Pair", "hidden logits")
PACKAGES = {
    "in place": lambda m, x: Wrap(m, lambda m, x: m(x.mul_(2).sub_(1).add_(1).div_(2))),
    "tuple": lambda m, x: Wrap(m, lambda m, x: (m(x), x)),
    "features first": lambda m, x: Wrap(m, lambda m, x: [x, None, m(x)]),
    "dict": lambda m, x: Wrap(m, lambda m, x: {"loss": x.sum(), "z": x, "out": m(x)}),
    "named tuple": lambda m, x: Wrap(m, lambda m, x: Pair(-m(x), m(x))),
    "attribute": lambda m, x: Wrap(m, lambda m, x: SimpleNamespace(logits=m(x))),
    "extra axes": lambda m, x: Wrap(m, lambda m, x: m(x)[:, :, None, None]),
    "squeezed": lambda m, x: Wrap(m, lambda m, x: m(x).squeeze()),
    "checkpoint": lambda m, x: Wrap(m, lambda m, x: checkpoint(m, x, use_reentrant=True)),
    "weight norm": lambda m, x: nn.utils.weight_norm(m),
    "parametrised": lambda m, x: parametrizations.weight_norm(m),
    "pruned": lambda m, x: pruned(m),
    "scripted": lambda m, x: torch.jit.script(nn.Sequential(m)),
    "frozen": lambda m, x: torch.jit.freeze(torch.jit.trace(nn.Sequential(m).eval(), x)),
    "data parallel": lambda m, x: nn.DataParallel(m),
}
UNCERTIFIED = {
    "float16": lambda m, x: m.half(),
    "bfloat16": lambda m, x: m.bfloat16(),
    "seven rows": lambda m, x: Wrap(m, lambda m, x: m(x.view(7, 6))),
    "one row": lambda m, x: Wrap(m, lambda m, x: m(x.view(1, 6))),
    "never one row": lambda m, x: Wrap(m, lambda m, x: m(x.squeeze().flatten(1))),
    "overwrites": lambda m, x: Wrap(m, lambda m, x: m(x.exp().log_())),
}


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("name", PACKAGES | UNCERTIFIED)
def test_a_packaged_model_gets_its_true_figures(name, outputs):
    layer, x, y, broken = problem(outputs)
    model, given = (PACKAGES | UNCERTIFIED)[name](layer, x), x.clone()
    state = copy.deepcopy(model.state_dict())
    report = evaluate(model, given, y, threat=LINF, attacks=["pgd"], batch_size=13)
    assert_true_figures(report, broken, certifies=name in PACKAGES)
    assert torch.equal(given, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("static", [False, True])
def test_an_exported_program_or_its_module(static):
    layer, x, y, broken = problem(3)
    dynamic = {} if static else {"dynamic_shapes": ({0: torch.export.Dim.AUTO},)}
    program = exported(layer, x[:9].clone(), **dynamic)
    for model in (program, nn.Sequential(nn.Dropout(), program.module())):
        report = evaluate(model, x, y, threat=LINF, attacks=["pgd"])
        assert_true_figures(report, broken, certifies=not static)


def test_a_doubtful_choice_among_tensors_is_named():
    layer, x, y, _ = problem(3)
    report = evaluate(Wrap(layer, lambda m, x: (m(x), -m(x))), x, y, threat=LINF, attacks=[])
    assert report.clean_error == 0
    assert "result[0] was taken, and not result[1]" in report.warnings[0]


SEEN = {
    "sigmoid layer": (1, lambda m: nn.Sequential(m, nn.Sigmoid())),
    "sigmoid call": (1, lambda m: Wrap(m, lambda m, x: m(x).sigmoid()[:, 0])),
    "scripted sigmoid": (1, lambda m: torch.jit.script(nn.Sequential(m, nn.Sigmoid()))),
    "log sigmoid": (1, lambda m: nn.Sequential(m, nn.LogSigmoid())),
    "softmax layer": (3, lambda m: nn.Sequential(m, nn.Softmax(dim=-1))),
    "softmax in a dict": (3, lambda m: Wrap(m, lambda m, x: {"p": m(x).softmax(1)})),
    "exp of log softmax": (3, lambda m: Wrap(m, lambda m, x: m(x).log_softmax(1).exp())),
    "log softmax": (3, lambda m: nn.Sequential(m, nn.LogSoftmax(dim=1))),
}
INFERRED = {
    "written out": (1, lambda m: Wrap(m, lambda m, x: 1 / (1 + (-m(x)).exp()))),
    "in place": (1, lambda m: Wrap(m, lambda m, x: m(x).sigmoid_())),
    "second of two": (
        1,
        lambda m: Wrap(m, lambda m, x: functional.pad(m(x), (1, 0)).softmax(1)[:, 1]),
    ),
    "averaged": (3, lambda m: Wrap(m, lambda m, x: (m(x).softmax(1) + m(x).softmax(1)) / 2)),
}


@pytest.mark.parametrize("name", SEEN | INFERRED)
def test_probabilities_get_the_figures_of_their_logits(name):
    outputs, package = (SEEN | INFERRED)[name]
    layer, x, y, broken = problem(outputs)
    model = package(layer)
    report = evaluate(model, x, y, threat=LINF, attacks=["pgd"], loss="cross_entropy")
    assert_true_figures(report, broken, certifies=name in SEEN)
    logits = layer(x) if outputs > 1 else functional.pad(layer(x), (1, 0))
    assert report.clean_loss == pytest.approx(functional.cross_entropy(logits, y).item(), rel=1e-4)
    assert ("probability_outputs" in report.diagnostics) == (name != "log softmax")
    own = model(x)["p"] if "dict" in name else model(x)
    torch.testing.assert_close(report.outputs, own.reshape(len(x), -1))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("outputs", [1, 3])
def test_saturation_hides_nothing(outputs, half):
    layer, x, y, broken = problem(outputs)
    model = Wrap(
        layer, lambda m, x: (1000 * m(x)).softmax(1) if outputs > 1 else (1000 * m(x)).sigmoid()
    )
    report = evaluate(model.half() if half else model, x, y, threat=LINF, attacks=["fgsm", "pgd"])
    assert_true_figures(report, broken, certifies=False)


def test_a_sigmoid_that_is_not_the_last_step_is_not_skipped():
    layer, x, y, _ = problem(1)
    x, y = x[y == 1], y[y == 1]
    edge = x[:, 0].max() + EPS / 2
    model = Wrap(layer, lambda m, x: m(x).sigmoid() * (x[:, :1] < edge))
    report = evaluate(model, x, y, threat=LINF, attacks=["random"])
    assert report.clean_error == 0 and report.broken[x[:, 0].argmax()]
    assert not report.certified.any()


def test_logits_between_0_and_1_stay_logits_and_the_user_has_the_last_word():
    layer, x, y, _ = problem(1)
    squeezed = Wrap(layer, lambda m, x: 0.5 + 0.01 * m(x))

    def error(model, **settings):
        return evaluate(model, x, y, threat=LINF, attacks=[], certifiers=[], **settings).clean_error

    always_one = pytest.approx(1 - y.double().mean())
    assert error(squeezed) == always_one
    assert error(squeezed, returns="probabilities") == 0
    assert error(nn.Sequential(layer, nn.Sigmoid()), returns="logits") == always_one
    with pytest.raises(InputError, match=r"outside \[0, 1\]"):
        error(layer, returns="probabilities")


def test_a_regression_keeps_its_sigmoid():
    layer, x, _, _ = problem(1)
    model = nn.Sequential(layer, nn.Sigmoid())
    report = evaluate(model, x, model(x).detach() + 0.1, threat=LINF, attacks=[], certifiers=[])
    assert report.clean_loss == pytest.approx(0.01, rel=1e-4) and not report.warnings


@pytest.mark.parametrize(
    ("top", "domain", "divided", "warned"),
    [(255, [0, 255], False, False), (16, [0, 16], False, False), (1, [0, 1], False, False),
     (255, [0, 1], True, False), (255, None, True, True)],
)  # fmt: skip
def test_bytes_are_read_in_the_units_of_the_domain(top, domain, divided, warned):
    layer, x, y, _ = problem(3)
    x = (x * top).round().to(torch.uint8)
    threat = {"name": "union", "threats": [{"name": "l2", "eps": 0.5, "domain": domain}]}
    report = evaluate(layer, x.numpy(), y, threat=threat, attacks=[], certifiers=[])
    torch.testing.assert_close(report.outputs, layer(x / 255 if divided else x.float()))
    assert any("uint8" in line for line in report.warnings) == warned


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("rounds", [False, True], ids=["takes float64", "takes float32"])
def test_the_threat_is_centred_on_the_true_timestamps(dtype, rounds):
    start = 1_700_000_000  # float32 has steps of 128 here
    seconds = np.arange(start - 301, start + 300, 4).astype(dtype)[:, None]
    layer = nn.Linear(1, 1)
    layer.weight.data.fill_(1), layer.bias.data.fill_(-20.5)
    model = Wrap(layer, lambda m, x: m(x - start if rounds else (x - start).float()))

    def predicted(x):
        x = torch.tensor(x).double()
        return model(x.float() if rounds else x)[:, 0] > 0

    y = predicted(seconds)
    broken = (predicted(seconds - 30) != y) | (predicted(seconds + 30) != y)
    report = evaluate(model, seconds, y, threat={"name": "linf", "eps": 30}, attacks=["pgd"])
    assert broken.sum() == 15
    assert_true_figures(report, broken, certifies=False)
    assert (report.adversarial - torch.tensor(seconds)).abs().max() <= 30


def test_ordinary_float64_rows_are_searched_in_the_models_own_type():
    layer, x, y, broken = problem(3)
    report = evaluate(layer, x.double().numpy() + 1e-10, y, threat=LINF)
    assert_true_figures(report, broken)
    assert report.adversarial.dtype == torch.float32


def test_autocast_and_tf32_are_off_inside_and_back_afterwards():
    layer, x, y, broken = problem(3)
    seen = set()

    def settings():
        matmul, cudnn = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        return torch.is_autocast_enabled("cpu"), matmul, cudnn

    model = Wrap(layer, lambda m, x: seen.add(settings()) or m(x))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            report = evaluate(model, x, y, threat=LINF, certifiers=[])
            assert settings() == (True, "medium", True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(False, "highest", False)}
    assert_true_figures(report, broken, certifies=False)
    torch.testing.assert_close(report.outputs, layer(x))
    assert "autocast turned off. Deploy" in report.warnings[0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(5, 3), r"fails on inputs of shape \(6,\).*cannot be multiplied"),
        (nn.Sequential(nn.Embedding(9, 2), nn.Flatten()), "integer tokens"),
        (Wrap(None, lambda _, x: "cat"), "must return a tensor.*not str"),
        (Wrap(None, lambda _, x: x.sum(0)), r"a row for each input, not \(6,\) for 2"),
        (Wrap(None, lambda _, x: x.view(-1, 2, 3)), r"not \(rows, 2, 3\)"),
    ],
)
def test_a_model_that_cannot_work_is_explained(model, message):
    _, x, y, _ = problem(3)
    with pytest.raises(InputError, match=message):
        evaluate(model, x, y, threat=LINF)
