"""Losses that grow with the size of a residual r.

In classification r is a margin less 1, which for two classes is the miss from a label of ±1.
With many classes the loss is the mean over the rivals' margins.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from robust_transfer.contracts import LossConstants, LossFormula, TaskKind
from robust_transfer.errors import require


class ResidualLoss:
    kinds = ("binary", "multiclass", "regression")

    def of_size(self, size: Tensor) -> Tensor:
        raise NotImplementedError

    def scalar_constants(self, size: float) -> LossConstants:
        raise NotImplementedError

    def value(self, scores: Tensor, kind: TaskKind) -> Tensor:
        return self.of_size(_size(scores, kind)).mean(dim=1)

    def worst(self, lower: Tensor, upper: Tensor, kind: TaskKind) -> Tensor:
        """It goes through `value`, so it stays right for a subclass's convex loss of one score."""
        if lower.shape[1] == 1:
            return self.value(lower, kind).maximum(self.value(upper, kind))
        return self.value(lower.where(_size(lower, kind) > _size(upper, kind), upper), kind)

    def guide(self, scores: Tensor, kind: TaskKind) -> Tensor:
        """A perfect fit has no gradient, so there the guide picks a side."""
        if scores.shape[1] > 1:
            return self.value(scores, kind)
        residual = scores[:, 0] - float(kind != "regression")
        return residual.where(residual >= 0, -residual)

    def constants(self, reach: float, kind: TaskKind, outputs: int = 1) -> LossConstants:
        one = self.scalar_constants(reach + (kind != "regression"))
        stretch = 2.0 if kind == "multiclass" else 1.0  # the squared norm of a margin's gradient
        lipschitz, bound = (
            v if v is not None and v < math.inf else None for v in (one.lipschitz, one.bound)
        )
        return LossConstants(
            lipschitz and lipschitz * math.sqrt(stretch),
            one.smoothness and one.smoothness * stretch,
            bound,
            convex=True,
        )


def _size(scores: Tensor, kind: TaskKind) -> Tensor:
    return (scores if kind == "regression" else scores - 1).abs()


@dataclass(frozen=True)
class Absolute(ResidualLoss):
    """The absolute value |r| of the residual."""

    def of_size(self, size: Tensor) -> Tensor:
        return size

    def formula(self, kind: TaskKind) -> LossFormula:
        return LossFormula("absolute")

    def scalar_constants(self, size: float) -> LossConstants:
        return LossConstants(lipschitz=1.0, bound=size)


@dataclass(frozen=True)
class Squared(ResidualLoss):
    """The square r² of the residual."""

    def of_size(self, size: Tensor) -> Tensor:
        return size.square()

    def formula(self, kind: TaskKind) -> LossFormula:
        return LossFormula("squared")

    def scalar_constants(self, size: float) -> LossConstants:
        return LossConstants(lipschitz=2 * size, smoothness=2.0, bound=size * size)


@dataclass(frozen=True)
class Huber(ResidualLoss):
    """r² / 2 for a residual r up to the threshold, and linear beyond it."""

    threshold: float = 1.0
    """The size of residual at which the loss turns from quadratic to linear."""

    def __post_init__(self) -> None:
        require(0 < self.threshold < math.inf, "threshold must be positive.")

    def of_size(self, size: Tensor) -> Tensor:
        inner = size.clamp(max=self.threshold)
        return inner * (size - inner / 2)

    def formula(self, kind: TaskKind) -> LossFormula:
        return LossFormula("huber", self.threshold)

    def scalar_constants(self, size: float) -> LossConstants:
        inner = min(size, self.threshold)
        return LossConstants(lipschitz=inner, smoothness=1.0, bound=inner * (size - inner / 2))


OFFERS = {"absolute": Absolute, "squared": Squared, "huber": Huber}
