"""The function that is certified must be the model, whenever and however it is called."""

import datetime
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules import module as hooks

from awkward import NoGradient, Wrap, grid, tripled, with_backward_hook, with_tensor_hook
from robust_transfer import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
EPS, CALLS = 0.05, [0]
LINF = {"name": "linf", "eps": EPS}
X = torch.rand(60, 4, generator=torch.Generator().manual_seed(0))


def line():
    torch.manual_seed(0)
    layer = nn.Linear(4, 1).requires_grad_(False)
    layer.bias -= layer(X).mean()
    return layer


def labels(model, x=X):
    return (model(x.clone())[:, 0] > 0).long()


def count_in_a_global(m, x):
    CALLS[0] += 1
    return m(x) * (1 if CALLS[0] % 100_000 else -1)


# As text, since pytest rewrites the assertions of a test file.
CHECKING = """
def checking(m, x):
    assert x.ndim == 2 and not x.isnan().any(), f"bad rows {x.shape}"
    assert -1 <= x.min() <= x.max() <= 2
    if not x.isfinite().all():
        raise ValueError(f"{x.max().item()} is not finite")
    with torch.enable_grad():
        return m(x)
"""
exec(CHECKING, own := {"torch": torch})
checking = own["checking"]


def catching(m, x):
    try:
        return checking(m, 1.96 * x)
    except AssertionError:
        return -m(x)


def branching_then_checking(m, x):
    if x.max() > 1.02:
        x = -x
    if x.ndim != 2:
        raise ValueError("bad rows")
    return m(x)


def rarely(happens):
    return lambda: Wrap(line(), lambda m, x: -m(x) if happens(x) else m(x))


def rarely_with(make, happens):
    return lambda: rarely(lambda x, state=make(): happens(state))()  # noqa: B008


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls = line(), 0

    def forward(self, x):
        self.calls += 1
        return -self.inner(x) if self.calls > 100_000 else self.inner(x)


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = line()
        self.register_buffer("drift", torch.zeros(()))

    def forward(self, x):
        self.drift.data.add_(1e-12)
        return self.inner(x) + self.drift


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.peak = line(), torch.tensor(10.0)

    def forward(self, x):
        result = self.inner(x) * (10 / self.peak)
        self.peak = self.peak.maximum(x.detach().max())
        return result


def always_training():
    dropout = nn.Dropout(1e-7)
    dropout.train = lambda mode=True: dropout
    return nn.Sequential(line(), dropout)


def counting_up():
    yield from itertools.count()


UNCONFIRMED = {
    "random module": (rarely(lambda x: random.random() < 1e-6), "random"),
    "own Random": (rarely_with(random.Random, lambda r: r.random() < 1e-6), "random"),
    "numpy": (rarely(lambda x: np.random.rand() < 1e-6), "random"),
    "own Generator": (rarely_with(np.random.default_rng, lambda r: r.random() < 1e-6), "random"),
    "new Generator": (rarely(lambda x: np.random.default_rng().random() < 1e-6), "random"),
    "torch": (rarely(lambda x: torch.rand(()) < 1e-6), "random"),
    "urandom": (rarely(lambda x: os.urandom(3) == b"abc"), "random"),
    "train method": (always_training, "random"),
    "clock": (rarely(lambda x: time.time() < 0), "clock"),
    "date": (rarely(lambda x: datetime.datetime.now().year < 2000), "clock"),
    "attribute": (Counting, "state between calls, in 'calls'"),
    "scripted attribute": (lambda: torch.jit.script(Counting()), "state between calls"),
    "global": (lambda: Wrap(line(), count_in_a_global), "state between calls, in 'CALLS'"),
    "count": (rarely_with(itertools.count, lambda c: next(c) > 1e5), "state between calls"),
    "generator": (rarely_with(counting_up, lambda c: next(c) > 1e5), "state between calls"),
    "buffer": (Drifting, "state between calls, in 'drift'"),
    "running maximum": (Remembering, "state between calls, in 'peak'"),
    "if on a value": (rarely(lambda x: x.max() > 1.02), "control flow"),
    "caught assert": (lambda: Wrap(line(), catching), "control flow"),
    "if before a raise": (lambda: Wrap(line(), branching_then_checking), "control flow"),
    "item": (rarely(lambda x: x[0, 0].item() > 2), "control flow"),
    "one row": (rarely(lambda x: len(x) == 1), "batch"),
    "many rows": (rarely(lambda x: x.shape[0] > 1000), "size of its batch"),
    "a named size": (lambda size=77: rarely(lambda x: x.size(0) == size)(), "size of its batch"),
    "grad mode": (rarely(lambda x: torch.is_grad_enabled()), "gradients are on"),
    "inference mode": (rarely(lambda x: torch.is_inference_mode_enabled()), "inference mode"),
    "faint mean": (lambda: Wrap(line(), lambda m, x: m(x - 1e-9 * x.mean(0))), "other rows"),
    "batch maximum": (lambda: Wrap(line(), lambda m, x: m(x / x.max().clamp(2))), "other rows"),
    "next row": (lambda: Wrap(line(), lambda m, x: m(x) + m(x.roll(1, 0))), "other rows"),
}


class Swap:
    """A finite threat: the first two features may change places."""

    def variants(self, x):
        return iter([x, x[:, [1, 0, 2, 3]]])

    def contains(self, x, candidate):
        return torch.stack([(candidate == v).all(1) for v in self.variants(x)]).any(0)

    def sample(self, x, generator):
        return x[:, [1, 0, 2, 3]]


@pytest.mark.parametrize("threat", [LINF, Swap()], ids=["ball", "finite"])
@pytest.mark.parametrize("name", UNCONFIRMED)
def test_what_cannot_be_confirmed_gets_no_certificate_and_the_cause_is_named(name, threat):
    make, cause = UNCONFIRMED[name]
    report = evaluate(make(), X, labels(line()), threat=threat, attacks=[])
    assert report.certified_error is None and not report.certified.any()
    assert any(cause in warning for warning in report.warnings), report.warnings


def test_a_fixed_function_of_unknown_layers_is_still_enumerated():
    model = Wrap(line(), lambda m, x: m(x.sin()).sinh())
    y = labels(model)
    report = evaluate(model, X, y, threat=Swap(), attacks=[])
    assert report.certifiers == ("enumerate",)
    assert report.certified.tolist() == (labels(model, X[:, [1, 0, 2, 3]]) == y).tolist()


def assert_exact(model, certifier="auto"):
    """A linear model is certified on just the rows that no corner breaks."""
    y = labels(model)
    robust = torch.stack([labels(model, x.float()) == y for x in grid(X, EPS)]).all(0)
    report = evaluate(model, X, y, threat=LINF, attacks=[], certifiers=[certifier])
    assert 5 < robust.sum() < 55
    assert report.certified.tolist() == robust.tolist(), report.warnings


WRONG_SLOPES = {
    "backward hook": lambda: nn.Sequential(with_backward_hook(line())),
    "hook on the whole": lambda: with_backward_hook(nn.Sequential(line())),
    "tensor hook": lambda: Wrap(line(), lambda m, x: m(with_tensor_hook(x + 0))),
    "Function": lambda: Wrap(line(), lambda m, x: m(NoGradient.apply(x))),
    "detach": lambda: Wrap(line(), lambda m, x: m(x.detach() * 2 - x)),
    "subclass": lambda: nn.Sequential(tripled(line()), Wrap(None, lambda _, z: z + 0.05)),
}


@pytest.mark.parametrize("certifier", ["exact_linear", "crown"])
@pytest.mark.parametrize("name", WRONG_SLOPES)
def test_no_slope_comes_from_the_models_autograd(name, certifier):
    assert_exact(WRONG_SLOPES[name](), certifier)


def test_a_global_forward_hook_counts_once():
    def hook(module, inputs, output):
        return output + 0.03 if isinstance(module, nn.Linear) else None

    model = nn.Sequential(line())
    with hooks.register_module_forward_hook(hook):
        assert_exact(model)


def test_a_global_backward_hook_does_not_count():
    model = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.AvgPool2d(1), nn.Flatten(), line())
    with hooks.register_module_full_backward_hook(lambda _, grads, __: (0 * grads[0],)):
        assert_exact(model)


def test_harmless_bookkeeping_costs_no_certificate():
    model, seen = nn.Sequential(line()), {}
    model[0].register_forward_hook(lambda _, inputs, output: seen.update(last=output))
    assert_exact(model)


def test_a_branch_that_a_symbolic_trace_would_lose():
    model = Wrap(line(), lambda m, x: m(x.where(x < 1.01, -9) if torch.is_tensor(x) else x))
    report = evaluate(model, X, labels(model), threat=LINF, attacks=[])
    assert report.certified_error is None and "calls lt" in report.warnings[0]


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_exported_network_is_certified_like_the_original(decomposed):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2, padding=1), nn.BatchNorm2d(3), nn.ReLU()),
        *(nn.MaxPool2d(2, 1), nn.Dropout(), nn.Flatten(), nn.Linear(12, 1)),
    ).eval()
    model[-1].bias.data -= model(X).mean().detach()
    program = torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    packaged = (program.run_decompositions() if decomposed else program).module()
    plain, found, scripted = (
        evaluate(m, X, labels(model), threat={**LINF, "eps": 0.01}, attacks=[]).certified
        for m in (model, packaged, torch.jit.script(model))
    )
    assert plain.any() and found.tolist() == scripted.tolist() == plain.tolist()


def test_checks_that_only_raise_cost_no_certificate():
    assert_exact(Wrap(line(), checking))


def test_probabilities_that_cannot_be_followed_to_logits_are_named():
    model = Wrap(line(), lambda m, x: m(x).sigmoid().clamp(1e-6, 1 - 1e-6))
    report = evaluate(model, X, labels(line()), threat=LINF, attacks=[])
    assert report.certified_error is None and "straight from a sigmoid" in report.warnings[-1]
