"""How far the weights move when one training row changes: measured, and bounded for A-RERM."""

import math

from torch import Tensor, nn

from robust_transfer.bounds.estimators.stability import Stability, all_weights, on_average_stability
from robust_transfer.bounds.hypothesis import hypothesis_of
from robust_transfer.bounds.provenance import derived, estimated
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Unavailable

_NOTE = "by adapting again with a held-out row in place of a training row"


def _measured(known: Quantities) -> Stability:
    evidence, facts = known.evidence, known.evidence.outline.facts
    if not evidence.effort.stability_refits:
        raise Unavailable("it takes evaluation.stability_refits")
    if facts.get("class_depends_on_rows"):
        raise Unavailable("the features change with the rows, so two fits' weights do not compare")

    def weights(model: nn.Module) -> Tensor:
        if "hypothesis" not in facts or evidence.train.outputs > 1:
            return all_weights(model)
        return hypothesis_of(model, evidence).weights.flatten().cpu()

    return on_average_stability(
        learn=lambda rows: evidence.refit(rows, "adapt"),
        train=evidence.train,
        spare=evidence.task("heldout"),
        refits=evidence.effort.stability_refits,
        generator=evidence.generator("neighbours"),
        weights=weights,
    )


def _convex_distance(power: int, known: Quantities) -> Quantity:
    lipschitz, lam = known.get("hypothesis/weight_lipschitz"), known.get("hypothesis/lam").value
    distance = lipschitz.value / (lam * len(known.evidence.train)) if lam else math.inf
    return derived(distance**power, lipschitz, note="from L / (lam n), between exact minimisers")


def _optimization(known: Quantities) -> Quantity:
    gap, lam = known.get("hypothesis/suboptimality"), known.get("hypothesis/lam").value
    distance = math.sqrt(gap.value / lam) if lam else math.inf
    return derived(distance, gap, note="how far the weights can be from the exact minimiser")


PROVIDERS: dict[str, Provider] = {
    "stability/distance": lambda known: estimated(
        known.shared(_measured).distance, "heldout", _NOTE
    ),
    "stability/squared_distance": lambda known: estimated(
        known.shared(_measured).squared_distance, "heldout", _NOTE
    ),
    "stability/convex_distance": lambda known: _convex_distance(1, known),
    "stability/convex_squared_distance": lambda known: _convex_distance(2, known),
    "stability/optimization": _optimization,
}
