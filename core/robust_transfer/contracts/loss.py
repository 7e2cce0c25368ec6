"""Losses, and the scores of a prediction that they act on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from robust_transfer.contracts.data import TaskKind


@dataclass(frozen=True)
class LossConstants:
    """Constants of a loss as a function of the model's outputs. None means that it has none."""

    lipschitz: float | None = None
    """Its Lipschitz constant."""
    smoothness: float | None = None
    """The Lipschitz constant of its gradient."""
    bound: float | None = None
    """Its largest value."""
    convex: bool = False
    decreasing: bool = False
    """Whether a larger margin never costs more."""


class Loss(Protocol):
    """A per-example loss of scores (rows, J): margins over each wrong class, or one residual."""

    def value(self, scores: Tensor, kind: TaskKind) -> Tensor:
        """The loss of each row, (rows,)."""

    def constants(self, reach: float, kind: TaskKind, outputs: int = 1) -> LossConstants:
        """The constants while no score exceeds `reach` in size, which may be infinite."""


@runtime_checkable
class ForKinds(Protocol):
    """A loss that serves only some kinds of task."""

    @property
    def kinds(self) -> Sequence[TaskKind]:
        """Those that it serves, out of `binary`, `multiclass` and `regression`."""


@runtime_checkable
class WithWorstCase(Protocol):
    """A loss that can be certified though it is not decreasing."""

    def worst(self, lower: Tensor, upper: Tensor, kind: TaskKind) -> Tensor:
        """The largest loss (rows,) over a box of scores."""


@runtime_checkable
class Guided(Protocol):
    """A loss that has flat parts, where attacks need another gradient to follow."""

    def guide(self, scores: Tensor, kind: TaskKind) -> Tensor:
        """A function (rows,) that ranks scores in the loss's order, but is never flat."""


@dataclass(frozen=True)
class LossFormula:
    """One of the losses that the convex solver knows. docs/plugins/losses.md has the formulas."""

    name: Literal["logistic", "hinge", "squared_hinge", "squared", "absolute", "huber"]
    threshold: float = 1.0
    """Where the Huber loss turns linear."""


@runtime_checkable
class HasFormula(Protocol):
    """A loss that the convex solver may minimise in place of gradient steps."""

    def formula(self, kind: TaskKind) -> LossFormula | None:
        """What `value` computes. The host compares the two, and ignores a formula that differs."""


def kinds_of(loss: Loss) -> Sequence[TaskKind]:
    """The kinds of task that a loss serves. Without `kinds`, it serves all three."""
    return loss.kinds if isinstance(loss, ForKinds) else ("binary", "multiclass", "regression")


@dataclass(frozen=True)
class Scoring:
    """How outputs (rows, K) are judged against labels (rows,)."""

    kind: TaskKind
    loss: Loss | None = None
    tolerance: float | None = None
    """In regression, a miss by more than this is an error."""

    @property
    def has_errors(self) -> bool:
        """Whether a prediction can count as wrong. In regression, that needs a tolerance."""
        return self.kind != "regression" or self.tolerance is not None

    def scores(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Margins over each wrong class (rows, J), or residuals (rows, 1)."""
        if self.kind == "regression":
            return outputs - y[:, None]
        if self.kind == "binary":
            return outputs * (2 * y[:, None] - 1)
        before = torch.arange(outputs.shape[1] - 1, device=y.device) < y[:, None]
        return outputs.gather(1, y[:, None]) - outputs[:, :-1].where(before, outputs[:, 1:])

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Affine functions of the outputs (rows, J) that are all positive when a row is right."""
        scores = self.scores(outputs, y)
        if self.kind == "regression":
            return (self.tolerance or 0.0) + torch.cat([scores, -scores], dim=1)
        return scores

    def wrong(self, margin: Tensor) -> Tensor:
        """Whether each row is wrong, given its smallest margin. NaN and class ties are wrong."""
        return ~(margin >= 0) if self.kind == "regression" else ~(margin > 0)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's loss, or minus its smallest margin when no loss is set."""
        if self.loss is None:
            return -self.margins(outputs, y).amin(dim=1)
        return self.loss.value(self.scores(outputs, y), self.kind)

    @cached_property
    def two_sided(self) -> bool:
        """Whether the worst loss needs upper bounds on the scores as well as lower ones."""
        if self.kind == "regression":
            return True
        return self.loss is not None and not _decreases(self.loss, self.kind)

    def specification(self, y: Tensor, outputs: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The scores as affine functions of the outputs: a matrix (rows, J, K) and an offset (rows,
        J).

        A certifier bounds these functions from below. If the loss needs upper bounds on the scores
        too, the negated scores follow the scores.
        """
        if self.kind == "multiclass":
            identity = torch.eye(outputs, dtype=dtype, device=y.device)
            matrix = identity[y][:, None] - identity[_rivals(y, outputs)]
        else:
            sign = 2 * y - 1 if self.kind == "binary" else torch.ones_like(y)
            matrix = sign.to(dtype)[:, None, None]
        offset = matrix.new_zeros(matrix.shape[:2])
        if self.kind == "regression":
            offset = -y.to(dtype)[:, None]
        if self.two_sided:
            return torch.cat([matrix, -matrix], dim=1), torch.cat([offset, -offset], dim=1)
        return matrix, offset

    def worst_margin(self, lower: Tensor) -> Tensor:
        """The smallest margin (rows,) that lower bounds on the specification allow."""
        if self.kind == "regression":
            return (self.tolerance or 0.0) + lower.amin(dim=1)
        return (lower.chunk(2, dim=1)[0] if self.two_sided else lower).amin(dim=1)

    def worst_losses(self, lower: Tensor) -> Tensor | None:
        """The largest loss (rows,) that lower bounds on the specification allow, if known."""
        if self.loss is None:
            return None
        if not self.two_sided:
            return self.loss.value(lower, self.kind)
        low, negated_high = lower.chunk(2, dim=1)
        if isinstance(self.loss, WithWorstCase):
            return self.loss.worst(low, -negated_high, self.kind)
        if low.shape[1] > 1 or not _is_convex(self.loss, self.kind):
            return None
        # A convex function of one score is largest at an end of the score's range.
        return self.loss.value(low, self.kind).maximum(self.loss.value(-negated_high, self.kind))


_RISING = (torch.arange(-60, 61) / 12).sinh()[:, None]


def _decreases(loss: Loss, kind: TaskKind) -> bool:
    """Whether it says so, and is seen to. A subclass with its own `value` inherits the claim."""
    if not loss.constants(torch.inf, kind).decreasing:
        return False
    values = loss.value(_RISING.expand(-1, 2 if kind == "multiclass" else 1), kind)
    return not (values.diff() > 1e-6 * (1 + values[1:].abs())).any()


def _is_convex(loss: Loss, kind: TaskKind) -> bool:
    """Whether it says so, and is seen to be."""
    ends, middles = loss.value(_RISING, kind), loss.value((_RISING[1:] + _RISING[:-1]) / 2, kind)
    below = middles <= (ends[1:] + ends[:-1]) / 2 + 1e-5 * (1 + middles.abs())
    return loss.constants(torch.inf, kind).convex and bool(below.all())


def _rivals(y: Tensor, classes: int) -> Tensor:
    """For each row, the indices of the wrong classes in order: (rows, classes - 1)."""
    slots = torch.arange(classes - 1, device=y.device)
    return slots + (slots >= y[:, None])
