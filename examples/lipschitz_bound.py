"""A bound with a quantity of its own: a guarantee from the model's global Lipschitz constant.

    robust-transfer run quickstart --plugin examples/lipschitz_bound.py bounds=lipschitz_margin

No allowed change moves the outputs further than the Lipschitz constant times the threat's
Euclidean radius, so a row whose margin is larger than that is robust. Counting the other held-out
rows bounds the robust error.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from robust_transfer import hookimpl
from robust_transfer.contracts import (
    BoundValue,
    Quantity,
    RunOutline,
    RunView,
    Scoring,
    Unavailable,
)
from robust_transfer.nn import UnknownLayer, lipschitz_bound
from robust_transfer.theory.holdout import clopper_pearson_upper


@dataclass(frozen=True)
class NarrowMargins:
    """The share of held-out rows whose margin an allowed change might cross."""

    def compute(self, name: str, run: RunView) -> Quantity:
        try:
            reach = lipschitz_bound(run.model) * run.get("threat/radius").value
        except UnknownLayer as error:
            raise Unavailable("the model has a layer with no known Lipschitz constant") from error
        if run.outline.kind == "multiclass":  # a margin is the difference of two outputs
            reach *= math.sqrt(2)
        x, y = run.tensors(run.heldout)
        with torch.no_grad():
            margins = Scoring(run.outline.kind).margins(run.model(x), y).amin(dim=1)
        wide = margins > 1.001 * reach  # a little extra, for rounding
        return Quantity(1 - int(wide.sum()) / len(x), "upper_bound")


@dataclass(frozen=True)
class LipschitzMargin:
    """The robust error, from the held-out rows' clean margins."""

    needs = ("heldout/narrow_margins", "heldout/rows")
    measures = ("heldout/attacked_error",)

    def applies(self, run: RunOutline) -> bool:
        return run.kind != "regression"

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        rows = int(quantities["heldout/rows"].value)
        errors = round(rows * quantities["heldout/narrow_margins"].value)
        return BoundValue(
            quantity="robust error",
            theoretical=clopper_pearson_upper(errors=errors, rows=rows, delta=run.delta),
            empirical=quantities["heldout/attacked_error"].value,
            validity="proved",
            mode="high_probability",
            trivial=1.0,
            conditions={
                "independent rows": "assumed",
                "classification": "met" if self.applies(run) else "violated",
            },
        )


@hookimpl
def register_quantities() -> dict[str, type]:
    return {"heldout/narrow_margins": NarrowMargins}


@hookimpl
def register_bounds() -> dict[str, type]:
    return {"lipschitz_margin": LipschitzMargin}
