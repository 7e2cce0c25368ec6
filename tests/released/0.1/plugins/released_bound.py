"""A robust-transfer bound. Its fields are its config keys."""

import math
from dataclasses import dataclass

from robust_transfer import hookimpl
from robust_transfer.contracts import BoundValue


@dataclass(frozen=True)
class ReleasedBoundBound:
    """Hoeffding's inequality on the held-out rows that were not certified."""

    needs = ("heldout/rows", "heldout/certified_error")

    def evaluate(self, quantities, run):
        error = quantities["heldout/certified_error"].value
        slack = math.sqrt(math.log(1 / run.delta) / (2 * quantities["heldout/rows"].value))
        return BoundValue(
            quantity="certified error",
            theoretical=error + slack,
            empirical=error,
            validity="proved",
            mode="high_probability",
            trivial=1.0,
            conditions={"independent rows": "assumed"},
        )


@hookimpl
def register_bounds():
    return {"released_bound": ReleasedBoundBound}
