"""Classification losses that fall as the margin m grows. Constants are taken in the outputs.

With many classes m is the smallest margin. A margin is then a difference of two logits, which
multiplies a Lipschitz constant by √2, and the minimum has corners, so smoothness is lost.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer.contracts import LossConstants, LossFormula, TaskKind
from robust_transfer.errors import require


class MarginLoss:
    kinds = ("binary", "multiclass")

    def of_margin(self, margin: Tensor) -> Tensor:
        raise NotImplementedError

    def scalar_constants(self, reach: float) -> LossConstants:
        raise NotImplementedError

    def value(self, scores: Tensor, kind: TaskKind) -> Tensor:
        return self.of_margin(scores.amin(dim=1))

    def guide(self, scores: Tensor, kind: TaskKind) -> Tensor:
        return -scores.amin(dim=1)

    def constants(self, reach: float, kind: TaskKind, outputs: int = 1) -> LossConstants:
        one = self.scalar_constants(reach)
        lipschitz, bound = (
            v if v is not None and v < math.inf else None for v in (one.lipschitz, one.bound)
        )
        if kind == "binary":
            return LossConstants(lipschitz, one.smoothness, bound, one.convex, decreasing=True)
        return LossConstants(lipschitz and math.sqrt(2) * lipschitz, None, bound, one.convex, True)


@dataclass(frozen=True)
class Ramp(MarginLoss):
    """clip(1 − m / gamma, 0, 1) of the margin m: bounded and Lipschitz, but flat on errors."""

    gamma: float = 1.0
    """The margin from which the loss is 0."""

    def __post_init__(self) -> None:
        require(0 < self.gamma < math.inf, "gamma must be positive.")

    def of_margin(self, margin: Tensor) -> Tensor:
        return (1 - margin / self.gamma).clamp(0, 1)

    def scalar_constants(self, reach: float) -> LossConstants:
        return LossConstants(lipschitz=1 / self.gamma, bound=1.0)


@dataclass(frozen=True)
class Hinge(MarginLoss):
    """max(0, 1 − m) of the margin m."""

    def of_margin(self, margin: Tensor) -> Tensor:
        return (1 - margin).clamp_min(0)

    def formula(self, kind: TaskKind) -> LossFormula:
        return LossFormula("hinge")

    def scalar_constants(self, reach: float) -> LossConstants:
        return LossConstants(lipschitz=1.0, bound=1 + reach, convex=True)


@dataclass(frozen=True)
class SquaredHinge(MarginLoss):
    """max(0, 1 − m)² of the margin m."""

    def of_margin(self, margin: Tensor) -> Tensor:
        return (1 - margin).clamp_min(0).square()

    def formula(self, kind: TaskKind) -> LossFormula:
        return LossFormula("squared_hinge")

    def scalar_constants(self, reach: float) -> LossConstants:
        return LossConstants(2 * (1 + reach), 2.0, (1 + reach) * (1 + reach), convex=True)


@dataclass(frozen=True)
class Sigmoid(MarginLoss):
    """1 / (1 + exp(m)) of the margin m. It is bounded, Lipschitz and smooth, but not convex."""

    def of_margin(self, margin: Tensor) -> Tensor:
        return torch.sigmoid(-margin)

    def scalar_constants(self, reach: float) -> LossConstants:
        return LossConstants(lipschitz=0.25, smoothness=1 / (6 * math.sqrt(3)), bound=1.0)


@dataclass(frozen=True)
class Logistic(MarginLoss):
    """log(1 + exp(−m)) of the margin m. With many classes it is softmax cross-entropy."""

    def value(self, scores: Tensor, kind: TaskKind) -> Tensor:
        guide = self.guide(scores, kind)
        return torch.logaddexp(guide, torch.zeros_like(guide))

    def formula(self, kind: TaskKind) -> LossFormula:
        return LossFormula("logistic")

    def guide(self, scores: Tensor, kind: TaskKind) -> Tensor:
        return -scores[:, 0] if scores.shape[1] == 1 else (-scores).logsumexp(dim=1)

    def constants(self, reach: float, kind: TaskKind, outputs: int = 1) -> LossConstants:
        top = reach + math.log(max(outputs - 1, 1))
        bound = top + math.log1p(math.exp(-top)) if reach < math.inf else None
        lipschitz, smoothness = (1.0, 0.25) if kind == "binary" else (math.sqrt(2), 0.5)
        return LossConstants(lipschitz, smoothness, bound, convex=True, decreasing=True)


@dataclass(frozen=True)
class CrossEntropy(Logistic):
    """Softmax cross-entropy. With two classes it is the logistic loss."""


OFFERS = {
    "ramp": Ramp,
    "hinge": Hinge,
    "squared_hinge": SquaredHinge,
    "sigmoid": Sigmoid,
    "logistic": Logistic,
    "cross_entropy": CrossEntropy,
}
