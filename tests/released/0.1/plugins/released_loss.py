"""A robust-transfer loss. Its fields are its config keys."""

import math
from dataclasses import dataclass

from robust_transfer import hookimpl
from robust_transfer.contracts import LossConstants


@dataclass(frozen=True)
class ReleasedLossLoss:
    """max(0, gap - margin), for the smallest margin."""

    gap: float = 2.0
    kinds = ("binary", "multiclass")

    def value(self, scores, kind):
        return (self.gap - scores.amin(dim=1)).clamp_min(0)

    def constants(self, reach, kind, outputs=1):
        return LossConstants(
            lipschitz=1.0 if kind == "binary" else math.sqrt(2),
            bound=self.gap + reach if math.isfinite(reach) else None,
            convex=True,
            decreasing=True,
        )


@hookimpl
def register_losses():
    return {"released_loss": ReleasedLossLoss}
