"""The loss's constants over the outputs that a class of models can reach."""

import math
from collections.abc import Callable
from typing import Literal

from robust_transfer.contracts import Quantity, RunView
from robust_transfer.solvers.declarations import confirmed_constants
from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer_plugins.quantities.provenance import derived, sampled_maximum

Constant = Literal["bound", "lipschitz", "smoothness"]
_NEEDED = {
    "bound": "a bounded loss",
    "lipschitz": "a Lipschitz loss",
    "smoothness": "a smooth loss",
}


def loss_constant(
    run: RunView, name: Constant, output_bound: Callable[[], Quantity], source: bool = False
) -> Quantity:
    """`output_bound` is asked for only if the constant depends on it."""
    loss, kind = run.outline.setup.loss, run.outline.kind
    everywhere = getattr(confirmed_constants(loss, math.inf, kind), name)
    if everywhere is not None:
        return Quantity(everywhere, "upper_bound", note="the loss's own constant")
    parents = [output_bound()]
    if kind == "regression":  # the loss sees residuals, and nothing limits the labels in advance
        tasks = run.sources if source else [run.train]
        largest = max(float(task.y.abs().max()) for task in tasks)
        parents.append(sampled_maximum(largest, "source" if source else "train", "labels"))
    reach = sum(parent.value for parent in parents)
    value = getattr(confirmed_constants(loss, reach, kind), name)
    if value is None:
        raise ConditionViolated(_NEEDED[name])
    return derived(value, *parents, note=f"while no score exceeds {reach:.3g}")
