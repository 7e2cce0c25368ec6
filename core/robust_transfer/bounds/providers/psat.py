"""PSAT's constants, in the weights of a hypothesis that is linear in them."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.bounds.anatomy import anatomy
from robust_transfer.bounds.estimators.constants import (
    Gradients,
    gradient_statistics,
    smoothness_constants,
)
from robust_transfer.bounds.estimators.geometry import some_rows
from robust_transfer.bounds.loss_constants import Constant, loss_constant
from robust_transfer.bounds.provenance import derived, estimated, sampled_maximum
from robust_transfer.bounds.providers.classes import product
from robust_transfer.bounds.providers.hypothesis import fact, longest_on_rows
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity
from robust_transfer.nn import Sum, UnknownLayer, lipschitz_bound
from robust_transfer.nn.affine import linear_layer

_GRADIENT_ROWS = 64


def _feature_norm(known: Quantities) -> Quantity:
    """A step constant that was fitted to the rows' smoothness is judged by the same figure."""
    facts = known.evidence.outline.facts
    known.get("hypothesis/norm")
    if facts.get("step_constant_chosen_by") == "fixed" or "kernel_bound" in facts:
        return known.get("hypothesis/feature_norm")
    longest = math.hypot(longest_on_rows(known, known.shared(anatomy).body), 1)
    note = "the largest on the training rows; a fixed step_constant uses threat.domain instead"
    return sampled_maximum(longest, "train", note)


def _radius(known: Quantities) -> Quantity:
    """How far the weights can move: L / λ, or L times the sum of the steps, or the limit."""
    evidence, setup = known.evidence, known.evidence.outline.setup
    slope = setup.loss.constants(math.inf, evidence.train.kind).lipschitz
    if slope is None:
        note = "where training ended, as the loss has no Lipschitz constant to limit the way there"
        return sampled_maximum(known.get("hypothesis/norm").value, "train", note)
    features, steps = known.get("psat/feature_norm"), fact(known, "steps")
    falling = "schedule" not in evidence.outline.facts.get("departures", ())
    time = fact(known, "step_constant") * (1 + math.log(steps) if falling else steps)
    if pull := known.get("psat/lam").value:
        time = min(time, 1 / pull)
    radius = min(slope * features.value * time, setup.head.norm_limit or math.inf)
    return derived(radius, features, note="no iterate is further from the start")


def _of_loss(name: Constant, known: Quantities) -> Quantity:
    def outputs() -> Quantity:
        names = ("psat/radius", "psat/feature_norm", "auxiliary/reach")
        radius, features, auxiliary = map(known.get, names)
        return derived(radius.value * features.value + auxiliary.value, radius, features, auxiliary)

    return loss_constant(known, name, outputs)


def _in_weights(name: Constant, power: int, known: Quantities) -> Quantity:
    constant, features = _of_loss(name, known), known.get("psat/feature_norm")
    return derived(
        constant.value * features.value**power, constant, features, note="in the weights"
    )


def _input_smoothness(known: Quantities) -> Quantity:
    """The gradient is φ'(output) × features, and the input moves both factors."""
    parts = known.shared(anatomy)
    try:
        stretch = lipschitz_bound(parts.body)
        auxiliary = lipschitz_bound(parts.auxiliary) if parts.auxiliary is not None else 0.0
    except UnknownLayer:
        return known.get("psat/sampled_input_smoothness")
    slope, bend = _of_loss("lipschitz", known), _of_loss("smoothness", known)
    features, radius = known.get("psat/feature_norm"), known.get("psat/radius")
    value = slope.value * stretch + bend.value * features.value * (
        radius.value * stretch + auxiliary
    )
    return derived(value, slope, bend, features, radius, note="in the Euclidean norm of the input")


def _problem(known: Quantities, head: Tensor) -> dict[str, Any]:
    """The arguments of the estimators of constants, for the model with this head."""
    evidence, parts = known.evidence, known.shared(anatomy)
    layer = linear_layer(head[None, :-1], head[-1:]).to(head).requires_grad_()
    h = nn.Sequential(parts.body, layer)
    generator = evidence.generator("gradients")
    return {
        "model": h if parts.auxiliary is None else Sum(h, parts.auxiliary).to(head),
        "weights": list(layer.parameters()),
        "task": some_rows(evidence.train, _GRADIENT_ROWS, generator),
        "threat": evidence.outline.setup.threat,
        "loss": evidence.outline.setup.loss,
        "generator": generator,
    }


def _gradients(known: Quantities) -> list[Gradients]:
    head = known.shared(anatomy).head
    return [gradient_statistics(**_problem(known, w)) for w in (torch.zeros_like(head), head)]


def _gradient(name: str, known: Quantities) -> Quantity:
    larger = max((getattr(at, name) for at in known.shared(_gradients)), key=lambda e: e.value)
    return estimated(larger, "train", "the larger of its values at the first and last iterate")


def _curvatures(known: Quantities) -> list[Quantity]:
    pair = smoothness_constants(**_problem(known, known.shared(anatomy).head))
    return [estimated(found, "train", "the largest seen at the last iterate") for found in pair]


PROVIDERS: dict[str, Provider] = {
    "psat/lam": lambda known: Quantity(
        2 * known.get("hypothesis/lam").value, "exact", note="for a 1-strongly convex penalty"
    ),
    "psat/steps": lambda known: Quantity(fact(known, "steps"), "exact"),
    "psat/step_constant": lambda known: Quantity(fact(known, "step_constant"), "exact"),
    "psat/feature_norm": _feature_norm,
    "psat/radius": _radius,
    "psat/squared_radius": lambda known: product(known, "psat/radius", "psat/radius"),
    "psat/loss_bound": partial(_of_loss, "bound"),
    "psat/lipschitz": partial(_in_weights, "lipschitz", 1),
    "psat/smoothness": partial(_in_weights, "smoothness", 2),
    "psat/input_smoothness": _input_smoothness,
    "psat/gradient_norm": partial(_gradient, "mean_norm"),
    "psat/gradient_variance": partial(_gradient, "variance"),
    "psat/sampled_lipschitz": partial(_gradient, "largest_norm"),
    "psat/sampled_smoothness": lambda known: known.shared(_curvatures)[0],
    "psat/sampled_input_smoothness": lambda known: known.shared(_curvatures)[1],
}
