"""Small models and short attacks, shared by the tests of attacks and of evaluation."""

import importlib.util

import pytest
import torch
from torch import nn

from robust_transfer import evaluate
from robust_transfer.attacking import perturb
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Scoring
from robust_transfer.registry import discover

SHAPE = (1, 4, 4)
LINF = {"name": "linf", "eps": 0.1, "domain": [0, 1]}
L2 = {"name": "l2", "eps": 0.3, "domain": [0, 1]}
L1 = {"name": "l1", "eps": 0.8, "domain": [0, 1]}

# Each built-in attack, cut short, with a threat that it can search.
ATTACKS = {
    "none": ({}, LINF),
    "fgsm": ({}, LINF),
    "pgd": ({"steps": 5}, LINF),
    "exact_linear": ({}, LINF),
    "random": ({"draws": 5}, LINF),
    "apgd": ({"steps": 5}, LINF),
    "apgd/dlr": ({"steps": 5, "loss": "dlr"}, L2),
    "apgd/targeted": ({"steps": 5, "loss": "targeted", "targets": 2}, LINF),
    "square": ({"queries": 20}, LINF),
    "square/l2": ({"queries": 20}, L2),
    "annealed": ({"steps": 5, "restarts": 2}, L1),
    "halving": ({"steps": 3}, LINF),
    "unmask": ({}, LINF),
    "auto": ({}, LINF),
    "foolbox": ({"settings": {"steps": 5, "rel_stepsize": 0.5}}, LINF),
    "enumerate": ({}, {"name": "transformations", "angles": [20]}),
    "patch": ({}, {"name": "patch", "size": 2}),
    "union": ({}, {"name": "union", "threats": [LINF, L2]}),
}
REGISTRY = discover()
needs_foolbox = pytest.mark.skipif(
    importlib.util.find_spec("foolbox") is None, reason="Foolbox is not installed"
)


def every_attack(but=()):
    def marks(key):
        """Variants, and the stages that `auto` runs anyway, wait for the slow tests."""
        repeats = "/" in key or key in ("halving", "unmask", "foolbox")
        return [needs_foolbox] * (key == "foolbox") + [pytest.mark.slow] * repeats

    cases = [pytest.param(key, marks=marks(key)) for key in ATTACKS if key not in but]
    return pytest.mark.parametrize("key", cases)


def spec(key):
    return {"name": key.partition("/")[0], **ATTACKS[key][0]}


def build(kind, settings):
    return Converter(REGISTRY).component(settings, kind, kind)


def network(outputs=3, linear=False, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        middle = nn.Identity() if linear else nn.ReLU()
        model = nn.Sequential(nn.Flatten(), nn.Linear(16, 12), middle, nn.Linear(12, outputs))
    with torch.no_grad():
        # Every class occurs. The centre lies between two rows, so that no row is a tie.
        model[-1].bias -= model(inputs(200)).quantile(0.5, dim=0)
    return model


def network_for(key, outputs=3):
    return network(outputs, linear=key == "exact_linear")


def inputs(rows, seed=0):
    return torch.rand(rows, *SHAPE, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def predictions(model, x):
    outputs = model(x).reshape(len(x), -1)
    return outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()


def attacked(key, model, x, y, **settings):
    settings = {"threat": ATTACKS[key][1], "attacks": [spec(key)], "certifiers": [], **settings}
    return evaluate(model, x, y, **settings)


def hosted(attack, model, x, y, threat=LINF, scoring=None, **extra):
    """One call of the host, as training makes it."""
    return perturb(
        build("attack", attack),
        "suspect",
        model=model,
        forward=lambda candidates, _: model(candidates).float(),
        x=x,
        y=y,
        threat=build("threat", threat),
        scoring=scoring or Scoring("multiclass", build("loss", "cross_entropy")),
        generator=torch.Generator().manual_seed(0),
        **extra,
    )


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
