"""The sizes of MTRL's two classes of models: the sources' networks, and the target's heads.

Where the config sets no limit, a class holds whatever is no larger than the trained model. Such a
class depends on the data, so its constants are marked as estimates.
"""

import math
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import LipschitzBounded, Quantity, RunView, Unavailable
from robust_transfer.contracts.bound import Rows
from robust_transfer.nn import UnknownLayer, chain, is_affine, lipschitz_bound
from robust_transfer_plugins.bounds.theorem import FROZEN
from robust_transfer_plugins.quantities.anatomy import made_up_inputs, single_head, training_inputs
from robust_transfer_plugins.quantities.estimators.constants import input_lipschitz
from robust_transfer_plugins.quantities.estimators.geometry import over_domain, some_rows
from robust_transfer_plugins.quantities.estimators.networks import NetworkClass, network_class
from robust_transfer_plugins.quantities.loss_constants import Constant, loss_constant
from robust_transfer_plugins.quantities.provenance import (
    derived,
    estimated,
    product,
    sampled_maximum,
    upper,
)
from robust_transfer_plugins.quantities.table import Provider, Table

Side = Literal["source", "target"]
SIDES: tuple[Side, ...] = ("source", "target")
ROWS: dict[Side, Rows] = {"source": "source", "target": "train"}
_MOST_TASKS = 32


def source_model(run: RunView) -> tuple[nn.Module, Tensor]:
    """What was learnt from the sources: the body, and the heads (tasks, k + 1)."""
    parts, tasks = run.source_parts, run.sources
    if not tasks:
        raise Unavailable("the run has no source tasks")
    if parts.representation is None:
        raise Unavailable("the algorithm hands over no representation from the source tasks")
    if len(parts.heads) != len(tasks):
        raise Unavailable(
            "the algorithm hands over its representation, but not a head for each source task"
        )
    if any(task.outputs != 1 or task.kind != run.outline.kind for task in tasks):
        raise Unavailable("the source tasks must have one output, and the target's kind")
    return parts.representation, torch.cat(parts.heads)


def source_networks(run: RunView) -> NetworkClass:
    setup = run.outline.setup
    body, heads = run.shared(source_model)
    return network_class(
        body=body,
        heads=heads[:_MOST_TASKS],
        tasks=run.sources[:_MOST_TASKS],
        threat=setup.threat,
        loss=setup.loss,
        generator=run.generator("source rows"),
    )


def _body(side: Side, run: RunView) -> nn.Module:
    return run.shared(source_model)[0] if side == "source" else run.shared(single_head).body


def configured_part(run: RunView, body: nn.Module | None) -> nn.Module | None:
    """The configured representation, if the body is that behind fixed layers, as `fit.body` is."""
    if not isinstance(body, nn.Sequential) or not len(body) or list(body[:-1].parameters()):
        return None
    fresh = run.outline.setup.representation.build(run.outline.shape)
    ours, theirs = (
        ([type(layer) for layer in chain(module)], [p.shape for p in module.parameters()])
        for module in (body[-1], fresh)
    )
    return body[-1] if ours == theirs else None


def _class_lipschitz(run: RunView) -> tuple[nn.Module, nn.Module, float] | None:
    """The fixed first layers, the representation, and a constant that holds for its whole class."""
    representation, body = run.outline.setup.representation, run.source_parts.representation
    if not (run.source_parts.heads and isinstance(representation, LipschitzBounded)):
        return None
    own = configured_part(run, body)
    constant = None if own is None else representation.lipschitz(own)
    if own is None or constant is None:
        return None
    assert isinstance(body, nn.Sequential)
    return body[:-1], own, constant


def _limited(side: Side, run: RunView) -> tuple[nn.Module, nn.Module, float] | None:
    """The limit holds on the target only while the representation is the sources'."""
    frozen = side == "source" or run.outline.checks[FROZEN] == "met"
    return run.shared(_class_lipschitz) if frozen else None


def _representation_lipschitz(side: Side, run: RunView) -> Quantity:
    if limited := _limited(side, run):
        return upper(lipschitz_bound(limited[0]) * limited[2], "the representation's own limit")
    body = _body(side, run)
    try:
        note = "the product of the trained layers' norms, which no limit holds the class to"
        return Quantity(lipschitz_bound(body), "estimate", None, "source", True, "either", note)
    except UnknownLayer:
        generator = run.generator("lipschitz")
        rows = some_rows(run.train, 32, generator)
        found = input_lipschitz(model=body, task=rows, generator=generator)
        return estimated(found, "train", "the largest Jacobian seen")


def _head_norm(side: Side, run: RunView) -> Quantity:
    head = run.outline.setup.head
    if head.norm_limit is not None and not head.free_bias:
        centre = run.model_parts.centre if side == "target" else None
        if centre is None:
            return upper(head.norm_limit, "head.norm_limit")
        return upper(head.norm_limit + float(centre.norm()), "head.norm_limit, about its centre")
    heads = run.shared(source_model)[1] if side == "source" else run.shared(single_head).head[None]
    note = "the longest trained head; set head.norm_limit to fix it in advance"
    return sampled_maximum(float(heads.norm(dim=1).max()), ROWS[side], note)


@torch.no_grad()
def _feature_norm(side: Side, run: RunView) -> Quantity:
    """Of (features, 1), at any allowed point."""
    threat, limited = run.outline.setup.threat, _limited(side, run)

    def inputs() -> Tensor:
        return run.shared(source_networks).x if side == "source" else run.shared(training_inputs)

    if limited and is_affine(limited[1]):
        (front, representation, constant), x = limited, made_up_inputs(run)
        offset = float(representation(torch.zeros_like(x[:1])).norm())
        if (sizes := over_domain(front, threat, x)) is not None:
            return upper(math.hypot(constant * float(sizes.norm()) + offset, 1), "over the domain")
        longest = float(front(inputs()).flatten(1).norm(dim=1).max())
        longest += lipschitz_bound(front) * run.get("threat/radius").value
        note = "the longest input seen, with the longest change; no threat.domain limits it"
        return sampled_maximum(math.hypot(constant * longest + offset, 1), ROWS[side], note)
    x = inputs()
    moved = threat.sample(x, run.generator(f"{side} features"))
    longest = max(float(_body(side, run)(p).flatten(1).norm(dim=1).max()) for p in (x, moved))
    return sampled_maximum(math.hypot(longest, 1), ROWS[side], "the longest features seen")


def _loss_constant(side: Side, name: Constant, run: RunView) -> Quantity:
    def outputs() -> Quantity:
        return product(run, f"{side}/head_norm", f"{side}/feature_norm")

    return loss_constant(run, name, outputs, source=side == "source")


def _larger(name: str, run: RunView) -> Quantity:
    both = [run.get(f"{side}/{name}") for side in SIDES]
    return derived(max(q.value for q in both), *both, note="the larger of the two stages'")


def _source_rows(run: RunView) -> Quantity:
    """The theorems give every task n rows, so tasks of unequal size count as the smallest."""
    run.shared(source_model)
    sizes = [len(task) for task in run.sources]
    return Quantity(min(sizes), "exact" if len(set(sizes)) == 1 else "lower_bound", rows="source")


def _all_source_rows(run: RunView) -> Quantity:
    rows = run.get("source/rows")
    return Quantity(rows.value * run.outline.sources, rows.origin, rows="source")


def _feature_radius(run: RunView) -> Quantity:
    return product(run, "representation/lipschitz", "threat/radius")


def _count(value: int) -> Quantity:
    return Quantity(value, "exact")


_CONSTANTS: dict[str, Constant] = {
    "loss_bound": "bound",
    "loss_lipschitz": "lipschitz",
    "loss_smoothness": "smoothness",
}
_PROVIDERS: dict[str, Provider] = {
    "source/rows": _source_rows,
    "source/all_rows": _all_source_rows,
    "representation/lipschitz": partial(_representation_lipschitz, "target"),
    "source/representation_lipschitz": partial(_representation_lipschitz, "source"),
    "representation/radius": _feature_radius,
    "representation/features": lambda run: _count(len(run.shared(single_head).head) - 1),
    "representation/parameters": lambda run: _count(
        sum(tensor.numel() for tensor in run.shared(single_head).body.parameters())
    ),
    "target/head_parameters": lambda run: _count(len(run.shared(single_head).head)),
    **{f"{side}/head_norm": partial(_head_norm, side) for side in SIDES},
    **{f"{side}/feature_norm": partial(_feature_norm, side) for side in SIDES},
    **{
        f"{side}/{name}": partial(_loss_constant, side, constant)
        for side in SIDES
        for name, constant in _CONSTANTS.items()
    },
    **{f"both/{name}": partial(_larger, name) for name in (*_CONSTANTS, "head_norm")},
    "source/output_lipschitz": lambda run: product(
        run, "source/head_norm", "source/representation_lipschitz"
    ),
    "source/input_lipschitz": lambda run: product(
        run, "source/loss_lipschitz", "source/output_lipschitz"
    ),
    "target/feature_lipschitz": lambda run: product(
        run, "target/loss_lipschitz", "target/head_norm"
    ),
}


class ClassSizes(Table):
    """The sizes of the first paper's classes: the sources' networks, and the target's heads."""

    providers = _PROVIDERS


QUANTITIES = dict.fromkeys(_PROVIDERS, ClassSizes)
