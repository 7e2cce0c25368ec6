"""The sizes of the first paper's two classes: the sources' networks, and the target's heads.

Where the config sets no limit, a class holds whatever is no larger than the trained model. Such a
class depends on the data, so its constants are marked as estimates.
"""

import copy
import math
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from robust_transfer.bounds.anatomy import anatomy, training_inputs
from robust_transfer.bounds.estimators.constants import input_lipschitz
from robust_transfer.bounds.estimators.geometry import over_domain, some_rows
from robust_transfer.bounds.estimators.networks import NetworkClass, network_class
from robust_transfer.bounds.loss_constants import Constant, loss_constant
from robust_transfer.bounds.provenance import Rows, derived, estimated, sampled_maximum, upper
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.nn import MultiTask, UnknownLayer, is_affine, lipschitz_bound

Side = Literal["source", "target"]
SIDES: tuple[Side, ...] = ("source", "target")
ROWS: dict[Side, Rows] = {"source": "source", "target": "train"}
_MOST_TASKS = 32


def source_model(known: Quantities) -> MultiTask:
    """A private copy of what the source stage learnt, where the target's model is."""
    evidence = known.evidence
    if not isinstance(evidence.transferred, MultiTask) or not evidence.sources:
        raise Unavailable("the run learns no representation from source tasks")
    if any(task.outputs != 1 or task.kind != evidence.train.kind for task in evidence.sources):
        raise Unavailable("the source tasks must have one output, and the target's kind")
    return copy.deepcopy(evidence.transferred).to(known.shared(anatomy).head.device).eval()


def source_heads(known: Quantities) -> Tensor:
    """(tasks, k + 1)."""
    return known.shared(source_model).all_heads()[0].matrix()[:, 0].detach()


def source_networks(known: Quantities) -> NetworkClass:
    evidence, setup = known.evidence, known.evidence.outline.setup
    return network_class(
        body=known.shared(source_model).body,
        heads=source_heads(known)[:_MOST_TASKS],
        tasks=evidence.sources[:_MOST_TASKS],
        threat=setup.threat,
        loss=setup.loss,
        generator=evidence.generator("source rows"),
    )


def _body(side: Side, known: Quantities) -> nn.Module:
    return known.shared(source_model).body if side == "source" else known.shared(anatomy).body


def _class_lipschitz(known: Quantities) -> tuple[nn.Module, nn.Module, float] | None:
    """The fixed first layers, the representation, and a constant that holds for its whole class."""
    representation = known.evidence.outline.setup.representation
    if not isinstance(known.evidence.transferred, MultiTask):
        return None
    body = known.shared(source_model).body
    if not (isinstance(body, nn.Sequential) and hasattr(representation, "lipschitz")):
        return None
    constant = representation.lipschitz(body[-1])
    return None if constant is None else (body[:-1], body[-1], constant)


def _representation_lipschitz(known: Quantities) -> Quantity:
    evidence, body = known.evidence, known.shared(anatomy).body
    if limited := known.shared(_class_lipschitz):
        return upper(lipschitz_bound(limited[0]) * limited[2], "the representation's own limit")
    try:
        note = "the product of the trained layers' norms, which no limit holds the class to"
        return Quantity(lipschitz_bound(body), "estimate", None, "source", True, "either", note)
    except UnknownLayer:
        generator = evidence.generator("lipschitz")
        rows = some_rows(evidence.train, 32, generator)
        found = input_lipschitz(model=body, task=rows, generator=generator)
        return estimated(found, "train", "the largest Jacobian seen")


def _head_norm(side: Side, known: Quantities) -> Quantity:
    head = known.evidence.outline.setup.head
    if head.norm_limit is not None and not head.free_bias:
        return upper(head.norm_limit, "head.norm_limit")
    heads = source_heads(known) if side == "source" else known.shared(anatomy).head[None]
    note = "the longest trained head; set head.norm_limit to fix it in advance"
    return sampled_maximum(float(heads.norm(dim=1).max()), ROWS[side], note)


@torch.no_grad()
def _feature_norm(side: Side, known: Quantities) -> Quantity:
    """Of (features, 1), at any allowed point."""
    threat, limited = known.evidence.outline.setup.threat, known.shared(_class_lipschitz)
    x = known.shared(source_networks).x if side == "source" else known.shared(training_inputs)
    if limited and is_affine(limited[1]):
        front, representation, constant = limited
        offset = float(representation(torch.zeros_like(x[:1])).norm())
        if (sizes := over_domain(front, threat, x)) is not None:
            return upper(math.hypot(constant * float(sizes.norm()) + offset, 1), "over the domain")
        longest = float(front(x).flatten(1).norm(dim=1).max())
        longest += lipschitz_bound(front) * known.get("threat/radius").value
        note = "the longest input seen, with the longest change; no threat.domain limits it"
        return sampled_maximum(math.hypot(constant * longest + offset, 1), ROWS[side], note)
    moved = threat.sample(x, known.evidence.generator(f"{side} features"))
    longest = max(float(_body(side, known)(p).flatten(1).norm(dim=1).max()) for p in (x, moved))
    return sampled_maximum(math.hypot(longest, 1), ROWS[side], "the longest features seen")


def product(known: Quantities, *names: str) -> Quantity:
    factors = [known.get(name) for name in names]
    return derived(math.prod(q.value for q in factors), *factors, note=" × ".join(names))


def _loss_constant(side: Side, name: Constant, known: Quantities) -> Quantity:
    def outputs() -> Quantity:
        return product(known, f"{side}/head_norm", f"{side}/feature_norm")

    return loss_constant(known, name, outputs, source=side == "source")


def _larger(name: str, known: Quantities) -> Quantity:
    both = [known.get(f"{side}/{name}") for side in SIDES]
    return derived(max(q.value for q in both), *both, note="the larger of the two stages'")


def _source_rows(known: Quantities) -> Quantity:
    """The theorems give every task n rows, so tasks of unequal size count as the smallest."""
    known.shared(source_model)
    sizes = [len(task) for task in known.evidence.sources]
    return Quantity(min(sizes), "exact" if len(set(sizes)) == 1 else "lower_bound", rows="source")


def _all_source_rows(known: Quantities) -> Quantity:
    rows = known.get("source/rows")
    return Quantity(rows.value * len(known.evidence.sources), rows.origin, rows="source")


def _feature_radius(known: Quantities) -> Quantity:
    return product(known, "representation/lipschitz", "threat/radius")


def _count(value: int) -> Quantity:
    return Quantity(value, "exact")


_CONSTANTS: dict[str, Constant] = {
    "loss_bound": "bound",
    "loss_lipschitz": "lipschitz",
    "loss_smoothness": "smoothness",
}
PROVIDERS: dict[str, Provider] = {
    "source/rows": _source_rows,
    "source/all_rows": _all_source_rows,
    "source/tasks": lambda known: _count(len(known.evidence.sources)),
    "representation/lipschitz": _representation_lipschitz,
    "representation/radius": _feature_radius,
    "representation/features": lambda known: _count(len(known.shared(anatomy).head) - 1),
    "representation/parameters": lambda known: _count(
        sum(tensor.numel() for tensor in known.shared(anatomy).body.parameters())
    ),
    "target/head_parameters": lambda known: _count(len(known.shared(anatomy).head)),
    **{f"{side}/head_norm": partial(_head_norm, side) for side in SIDES},
    **{f"{side}/feature_norm": partial(_feature_norm, side) for side in SIDES},
    **{
        f"{side}/{name}": partial(_loss_constant, side, constant)
        for side in SIDES
        for name, constant in _CONSTANTS.items()
    },
    **{f"both/{name}": partial(_larger, name) for name in (*_CONSTANTS, "head_norm")},
    "source/output_lipschitz": lambda known: product(
        known, "source/head_norm", "representation/lipschitz"
    ),
    "source/input_lipschitz": lambda known: product(
        known, "source/loss_lipschitz", "source/output_lipschitz"
    ),
    "target/feature_lipschitz": lambda known: product(
        known, "target/loss_lipschitz", "target/head_norm"
    ),
}
