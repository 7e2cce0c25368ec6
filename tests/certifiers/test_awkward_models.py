"""Random small models made of awkward ingredients. Every certificate is checked by brute force."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from awkward import NoGradient, Wrap, grid, tripled, with_backward_hook, with_tensor_hook
from robust_transfer import evaluate

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)
ROWS, WIDTH, EPS = 40, 6, 0.1


def with_forward_hook(layer):
    layer.register_forward_hook(lambda _, __, output: 0.1 - 2 * output)
    return layer


def in_place(m, x):
    x[:, 0] *= -1
    return m(x.mul_(2).sub_(0.1))


LAYERS = [
    *(lambda m: m, with_forward_hook, tripled, torch.jit.script),
    *(nn.utils.weight_norm, parametrizations.weight_norm, parametrizations.spectral_norm),
    lambda m: Wrap(m, in_place),
    lambda m: Wrap(with_backward_hook(m), lambda m, x: m(x).clone()),
    lambda m: Wrap(m, lambda m, x: m(NoGradient.apply(x))),
    lambda m: Wrap(m, lambda m, x: with_tensor_hook(m(x))),
    lambda m: Wrap(m, lambda m, x: checkpoint(m, x, use_reentrant=True)),
    lambda m: Wrap(m, lambda m, x: -m(x) if torch.is_tensor(x) else m(x)),
    lambda m: Wrap(m, lambda m, x: torch.cat([m(x)[:, 1:], x[:, :1]], dim=1)),
    lambda m: Wrap(m, lambda m, x: m(x) + F.pad(x[:, :1], (0, m.out_features - 1))),
]
ACTIVATIONS = [nn.ReLU, lambda: nn.ReLU(True), nn.Tanh, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU]
# Each is how a model gives its logits, and how a user reads them.
ENDINGS = [
    *[(lambda z: z, lambda z: z)] * 2,
    (lambda z: (z, None), lambda result: result[0]),
    (lambda z: {"logits": z}, lambda result: result["logits"]),
    (
        lambda z: z.softmax(1) if z.shape[1] > 1 else z.sigmoid(),
        lambda p: p - 0.5 * (p.shape[1] == 1),
    ),
    (lambda z: z.log_softmax(1) if z.shape[1] > 1 else z, lambda z: z),
]
# Each makes a test for when the outputs change sign.
TRAPS = [
    lambda draw: lambda x: draw.random() < 1e-3,
    lambda draw: lambda x: len(x) == 1,
    lambda draw: lambda x: bool(x.isnan().any()) or len(x) > 500,
]


class Case:
    def __init__(self, seed):
        self.pick = pick = random.Random(seed).choice
        torch.manual_seed(seed)
        self.offset, outputs = pick([0, 0, 0, 1e5, 1e6]), pick([1, 3])
        self.dtype = pick([torch.float32] * 4 + [torch.float16] * (not self.offset))
        sizes = [(2, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)]
        first, second, last = (nn.Linear(*size).to(self.dtype) for size in sizes)
        first.weight.data *= 2
        hidden = [
            m for layer in (first, second) for m in (pick(LAYERS)(layer), pick(ACTIVATIONS)())
        ]
        self.network = nn.Sequential(*hidden, last).eval()
        self.x = 1.5 * torch.randn(ROWS, 2, dtype=torch.float64) + self.offset
        last.bias.data -= self.network((self.x - self.offset).to(self.dtype)).mean(0).detach()
        self.ending, self.read = pick(ENDINGS)
        self.trap = pick(TRAPS)(random.Random(seed)) if seed % 6 == 5 else None
        offset, ending, trap = self.offset, self.ending, self.trap

        def forward(network, x):
            z = network(x - offset if offset else x)
            return ending(-z if trap and trap(x) else z)

        self.model = Wrap(self.network, forward)
        self.norm = pick(["linf", "linf", "l2"])

    @torch.no_grad()
    def predict(self, x):
        """What the model says for exact rows, once they are rounded to its type."""
        z = self.read(self.ending(self.network((x.to(self.dtype) - self.offset).clone())))
        return z.argmax(1) if z.shape[1] > 1 else (z[:, 0] > 0).long()

    def robust(self, y):
        points = grid(self.x, EPS, 13)
        if self.norm == "l2":  # pull the points outside the ball onto its edge
            change = points - self.x
            points = self.x + change / (change.norm(dim=2, keepdim=True) / EPS).clamp_min(1)
        return (self.predict(points.flatten(0, 1)).view(-1, ROWS) == y).all(0)


@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 120), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_every_certificate_holds_and_most_robust_rows_get_one(seeds):
    certified = robust_rows = broken = 0
    for seed in seeds:
        case = Case(seed)
        y, x = case.predict(case.x), case.x.to(case.pick([torch.float32, torch.float64]))
        with torch.autocast("cpu", enabled=seed % 4 == 0):
            report = evaluate(case.model, x, y, threat={"name": case.norm, "eps": EPS}, attacks=[])
        if case.trap:  # on some call, every row is wrong
            assert report.certified_error is None, seed
            continue
        robust = case.robust(y)
        assert not (report.certified & ~robust).any(), seed
        if case.dtype == torch.float32:
            assert report.certified.any(), (seed, report.warnings)
        certified, robust_rows = certified + report.certified.sum(), robust_rows + robust.sum()
        broken += (~robust).sum()
    assert certified > 0.75 * robust_rows and broken > len(seeds)
