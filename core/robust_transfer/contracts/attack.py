"""Attacks, and the problem that the host hands to one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from robust_transfer.contracts.data import TaskKind
from robust_transfer.contracts.loss import Guided, Scoring
from robust_transfer.contracts.threat import Threat


@dataclass(frozen=True)
class AttackSetting:
    """What an attack is told about a run before it sees any input."""

    threat: Threat
    kind: TaskKind
    """`binary`, `multiclass` or `regression`."""
    linear: bool
    """Whether the model is an affine function of its input."""
    seeks_errors: bool = False
    """True if any wrong prediction is enough. False if the highest loss is wanted."""
    random: bool = False
    """Whether the model gives different outputs for the same input."""


@dataclass(frozen=True, eq=False)
class AttackProblem:
    """The rows that an attack has to perturb, with the model and the threat.

    An attack's `perturb` method is given one. The methods that take `x` expect one candidate input
    for each row, in the order of `problem.x`, and gradients flow through them.
    """

    x: Tensor
    """The clean inputs, (rows, ...), in raw units. They are the attack's own copy."""
    y: Tensor
    """The labels, (rows,): class indices, or floats in regression."""
    threat: Threat
    """The changes that are allowed."""
    generator: torch.Generator
    """The random stream from which the attack should take all its randomness."""
    scoring: Scoring
    """How outputs become margins and losses."""
    _forward: Callable[[Tensor, Tensor], Tensor] = field(repr=False)
    _rows: Tensor = field(repr=False)
    incumbent: Tensor | None = field(default=None, repr=False)
    """When attacks run in turn, the worst input that the earlier ones found for each row."""
    batch_size: int | None = None
    """How many candidates fit in memory at once. If None, as many as `x` has rows."""

    @property
    def seeks_errors(self) -> bool:
        """True when any wrong prediction is enough. `loss` is then minus the margin."""
        return self.scoring.loss is None

    def outputs(self, x: Tensor) -> Tensor:
        """The model's outputs, (rows, K). K is 1 for regression and for a single logit."""
        return self._forward(x, self._rows)

    def loss(self, x: Tensor) -> Tensor:
        """What to maximise, (rows,). Its gradient points uphill even where the loss is flat."""
        outputs, loss = self.outputs(x), self.scoring.loss
        if not (outputs.requires_grad and isinstance(loss, Guided)):
            return self.scoring.losses(outputs, self.y)
        uphill = loss.guide(self.scoring.scores(outputs, self.y), self.scoring.kind)
        return self.scoring.losses(outputs.detach(), self.y) + (uphill - uphill.detach())

    def margins(self, x: Tensor) -> Tensor:
        """One margin for each way to be wrong, (rows, J).

        The ways are the wrong classes. In regression, they are a prediction that is too low and one
        that is too high.
        """
        return self.scoring.margins(self.outputs(x), self.y)

    def margin(self, x: Tensor) -> Tensor:
        """The smallest margin, (rows,). A row is wrong when it is negative."""
        return self.margins(x).amin(dim=1)

    def select(self, rows: Tensor | slice) -> Self:
        """The problem for some rows, given as a mask or as indices, which may repeat."""
        incumbent = None if self.incumbent is None else self.incumbent[rows]
        return replace(
            self, x=self.x[rows], y=self.y[rows], _rows=self._rows[rows], incumbent=incumbent
        )


class Attack(Protocol):
    """A search for the allowed change to each input that gives the highest loss.

    It may also be a `SelectiveAttack`, an `AdvisingAttack`, a `StagedAttack` or a `FittableAttack`.
    """

    def perturb(self, problem: AttackProblem) -> Tensor:
        """The worst allowed point found for each row, shaped like `problem.x`."""


@runtime_checkable
class Continuable(Protocol):
    """An attack that can carry on from an earlier point, which makes fitting a head quicker.

    A subclass that replaces `perturb` loses this ability, unless it defines it again.
    """

    def continuation(self) -> Attack:
        """An attack of a step or two that starts from `problem.incumbent`."""


@runtime_checkable
class ExactOnLinear(Protocol):
    """An attack that finds a linear model's true worst case, so a solver may use a formula instead.

    A subclass that replaces `perturb` loses this ability, unless it declares it again.
    """

    @property
    def exact_on_linear(self) -> bool: ...
