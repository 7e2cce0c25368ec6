"""The constants in PSAT's bounds, for a hypothesis that is linear in its weights."""

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Quantity, RunView
from robust_transfer.nn import Sum, UnknownLayer, lipschitz_bound
from robust_transfer.nn.affine import linear_layer
from robust_transfer.solvers.declarations import confirmed_constants
from robust_transfer_plugins.algorithms.arerm_theory.quantities import fact, longest_on_rows
from robust_transfer_plugins.quantities.anatomy import anatomy
from robust_transfer_plugins.quantities.estimators.constants import (
    Gradients,
    gradient_statistics,
    smoothness_constants,
)
from robust_transfer_plugins.quantities.estimators.geometry import some_rows
from robust_transfer_plugins.quantities.loss_constants import Constant, loss_constant
from robust_transfer_plugins.quantities.provenance import (
    beside,
    derived,
    estimated,
    product,
    sampled_maximum,
)
from robust_transfer_plugins.quantities.table import Provider, Table

_GRADIENT_ROWS = 64


def _feature_norm(run: RunView) -> Quantity:
    """A step constant that was fitted to the rows' smoothness is judged by the same figure."""
    facts = run.outline.facts
    run.get("hypothesis/norm")
    if facts.get("step_constant_chosen_by") == "fixed" or "kernel_bound" in facts:
        return run.get("hypothesis/feature_norm")
    longest = math.hypot(longest_on_rows(run, run.shared(anatomy).body), 1)
    note = "the largest on the training rows; a fixed step_constant uses threat.domain instead"
    return sampled_maximum(longest, "train", note)


def _radius(run: RunView) -> Quantity:
    """How far the weights can move: L / λ, or L times the sum of the steps, or the limit."""
    setup = run.outline.setup
    slope = confirmed_constants(setup.loss, math.inf, run.outline.kind).lipschitz
    if slope is None:
        note = "where training ended, as the loss has no Lipschitz constant to limit the way there"
        return sampled_maximum(run.get("hypothesis/norm").value, "train", note)
    features, steps = run.get("psat/feature_norm"), fact(run, "steps")
    falling = "schedule" not in run.outline.facts.get("departures", ())
    time = fact(run, "step_constant") * (1 + math.log(steps) if falling else steps)
    if pull := run.get("psat/lam").value:
        time = min(time, 1 / pull)
    radius = min(slope * features.value * time, setup.head.norm_limit or math.inf)
    return derived(radius, features, note="no iterate is further from the start")


def _of_loss(name: Constant, run: RunView) -> Quantity:
    def outputs() -> Quantity:
        names = ("psat/radius", "psat/feature_norm", "auxiliary/reach")
        radius, features, auxiliary = map(run.get, names)
        return derived(radius.value * features.value + auxiliary.value, radius, features, auxiliary)

    return loss_constant(run, name, outputs)


def _in_weights(name: Constant, power: int, run: RunView) -> Quantity:
    constant, features = _of_loss(name, run), run.get("psat/feature_norm")
    return derived(
        constant.value * features.value**power, constant, features, note="in the weights"
    )


def _input_smoothness(run: RunView) -> Quantity:
    """The gradient is φ'(output) × features, and the input moves both factors."""
    parts = run.shared(anatomy)
    try:
        stretch = lipschitz_bound(parts.body)
        auxiliary = lipschitz_bound(parts.auxiliary) if parts.auxiliary is not None else 0.0
    except UnknownLayer:
        return run.get("psat/sampled_input_smoothness")
    slope, bend = _of_loss("lipschitz", run), _of_loss("smoothness", run)
    features, radius = run.get("psat/feature_norm"), run.get("psat/radius")
    value = slope.value * stretch + bend.value * features.value * (
        radius.value * stretch + auxiliary
    )
    return derived(value, slope, bend, features, radius, note="in the Euclidean norm of the input")


def _problem(run: RunView, head: Tensor) -> dict[str, Any]:
    """The arguments of the estimators of constants, for the model with this head."""
    parts = run.shared(anatomy)
    layer = linear_layer(head[None, :-1], head[-1:]).to(head).requires_grad_()
    h = nn.Sequential(parts.body, layer)
    generator = run.generator("gradients")
    return {
        "model": h if parts.auxiliary is None else Sum(h, parts.auxiliary).to(head),
        "weights": list(layer.parameters()),
        "task": some_rows(run.train, _GRADIENT_ROWS, generator),
        "threat": run.outline.setup.threat,
        "loss": run.outline.setup.loss,
        "generator": generator,
    }


def _gradients(run: RunView) -> list[Gradients]:
    head = run.shared(anatomy).head
    return [gradient_statistics(**_problem(run, w)) for w in (torch.zeros_like(head), head)]


def _gradient(name: str, run: RunView) -> Quantity:
    larger = max((getattr(at, name) for at in run.shared(_gradients)), key=lambda e: e.value)
    return estimated(larger, "train", "the larger of its values at the first and last iterate")


def _gradient_norm(run: RunView) -> Quantity:
    beside(
        run, "psat/sampled_lipschitz", "psat/sampled_smoothness", "psat/sampled_input_smoothness"
    )
    return _gradient("mean_norm", run)


def _curvatures(run: RunView) -> list[Quantity]:
    pair = smoothness_constants(**_problem(run, run.shared(anatomy).head))
    return [estimated(found, "train", "the largest seen at the last iterate") for found in pair]


_PROVIDERS: dict[str, Provider] = {
    "psat/lam": lambda run: Quantity(
        2 * run.get("hypothesis/lam").value, "exact", note="for a 1-strongly convex penalty"
    ),
    "psat/steps": lambda run: Quantity(fact(run, "steps"), "exact"),
    "psat/step_constant": lambda run: Quantity(fact(run, "step_constant"), "exact"),
    "psat/feature_norm": _feature_norm,
    "psat/radius": _radius,
    "psat/squared_radius": lambda run: product(run, "psat/radius", "psat/radius"),
    "psat/loss_bound": partial(_of_loss, "bound"),
    "psat/lipschitz": partial(_in_weights, "lipschitz", 1),
    "psat/smoothness": partial(_in_weights, "smoothness", 2),
    "psat/input_smoothness": _input_smoothness,
    "psat/gradient_norm": _gradient_norm,
    "psat/gradient_variance": partial(_gradient, "variance"),
    "psat/sampled_lipschitz": partial(_gradient, "largest_norm"),
    "psat/sampled_smoothness": lambda run: run.shared(_curvatures)[0],
    "psat/sampled_input_smoothness": lambda run: run.shared(_curvatures)[1],
}


class PSATConstants(Table):
    """PSAT's constants, in the weights of a hypothesis that is linear in them."""

    providers = _PROVIDERS
    example_config: ClassVar = {"algorithm": "psat", "representation": "identity"}


QUANTITIES = dict.fromkeys(_PROVIDERS, PSATConstants)
