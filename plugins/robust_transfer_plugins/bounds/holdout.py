"""The held-out Clopper-Pearson bracket, as a bound beside the test figure."""

from collections.abc import Mapping
from dataclasses import dataclass

from robust_transfer.contracts import BoundValue, Quantity, RunOutline
from robust_transfer.theory.holdout import clopper_pearson_upper


@dataclass(frozen=True)
class Holdout:
    """The upper end of the bracket: uncertified held-out rows, at confidence 1 − delta / 2."""

    needs = ("heldout/rows", "heldout/certified_error")

    def applies(self, run: RunOutline) -> bool:
        return run.kind != "regression" or run.tolerance is not None

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        rows = int(quantities["heldout/rows"].value)
        error = quantities["heldout/certified_error"].value
        return BoundValue(
            quantity="certified error, and so robust error",
            theoretical=clopper_pearson_upper(
                errors=round(error * rows), rows=rows, delta=run.delta / 2
            ),
            empirical=error,
            validity="proved",
            mode="high_probability",
            trivial=1.0,
            conditions={"independent rows": "assumed", "held-out rows unused in training": "met"},
        )


OFFERS = {"holdout": Holdout}
