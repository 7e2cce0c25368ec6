"""Bounds from held-out rows: on the robust error, and on a robust loss that is cut off.

Certificates give the upper ends and attacks the lower ones. Each end spends delta / 2.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

from robust_transfer.contracts import BoundValue, Quantity, RunOutline
from robust_transfer.contracts.row_mean import RowMean
from robust_transfer.errors import require
from robust_transfer.theory.formulas import FORMULAS


def _end(
    quantity: str,
    run: RunOutline,
    formula: str,
    arguments: Mapping[str, float],
    measured: float,
    trivial: float,
    side: Literal["upper", "lower"] = "upper",
) -> BoundValue:
    # Shots take a fixed count from each class, so the rows left are no sample of the whole.
    mix = ", at the held-out rows' mix of classes" if run.sampling == "shots" else ""
    arguments = {**arguments, "delta": run.delta}
    return BoundValue(
        quantity=quantity + mix,
        theoretical=float(FORMULAS[formula](**arguments)),
        empirical=measured,
        validity="proved",
        mode="high_probability",
        trivial=trivial,
        conditions={"independent rows": "assumed", "held-out rows unused in training": "met"},
        side=side,
        arguments=arguments,
    )


@dataclass(frozen=True)
class Holdout:
    """An upper bound on the robust error from the held-out rows, at confidence 1 − delta / 2."""

    needs = ("heldout/rows", "heldout/certified_error")

    def applies(self, run: RunOutline) -> bool:
        return run.kind != "regression" or run.tolerance is not None

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        rows, error = (quantities[name].value for name in self.needs)
        arguments = {"error": error, "samples": rows}
        return _end("certified error, and so robust error", run, "holdout", arguments, error, 1.0)


@dataclass(frozen=True)
class HoldoutLoss:
    """An upper bound on the robust loss cut off at `clip`, at confidence 1 − delta / 2."""

    clip: float
    """The value at which each row's loss is cut off. Choose it before seeing any held-out loss."""

    needs: ClassVar[tuple[str, str]] = ("heldout/rows", "heldout/certified_row_losses")
    side: ClassVar[Literal["upper", "lower"]] = "upper"
    example: ClassVar[dict[str, Any]] = {"clip": 1.0}

    def __post_init__(self) -> None:
        require(0 < self.clip < math.inf, f"clip must be positive and finite, not {self.clip}.")

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        rows, losses = (quantities[name] for name in self.needs)
        mean = cast(RowMean, losses).clipped(self.clip)
        formula, trivial = (
            ("holdout_loss", self.clip) if self.side == "upper" else ("holdout_loss_lower", 0.0)
        )
        arguments = {"mean": mean, "samples": rows.value, "clip": self.clip}
        quantity = f"robust loss clipped at {self.clip:g}"
        return _end(quantity, run, formula, arguments, mean, trivial, self.side)


@dataclass(frozen=True)
class HoldoutLossLower(HoldoutLoss):
    """A lower bound on the robust loss cut off at `clip`, at confidence 1 − delta / 2."""

    needs = ("heldout/rows", "heldout/attacked_row_losses")
    side = "lower"


OFFERS = {"holdout": Holdout, "holdout_loss": HoldoutLoss, "holdout_loss_lower": HoldoutLossLower}
