"""Training objectives, and the batch that the host hands to one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from robust_transfer.contracts.data import TaskKind
from robust_transfer.contracts.loss import Scoring
from robust_transfer.contracts.threat import Threat
from robust_transfer.errors import InputError, choices
from robust_transfer.hooks import installed

if TYPE_CHECKING:
    from robust_transfer.contracts.algorithm import Training

AttackGoal = Callable[[Tensor, Tensor, Tensor, TaskKind], Tensor]
"""What an attack is to maximise, (rows,), from its outputs, the clean outputs, y and the kind."""


class Batch(Protocol):
    """The rows of one training step whose tasks have the same kind and number of outputs.

    If a step's tasks differ in those, the step has several batches. They share one pass through the
    network for `x`, and one for the result of `attacked()`. Each such pass runs once, however often
    it is asked for. A function that you give to these methods is applied to every batch of the
    step, so it should depend only on its arguments and the objective's settings.
    """

    @property
    def x(self) -> Tensor:
        """The inputs, (rows, ...), in raw units."""

    @property
    def y(self) -> Tensor:
        """The labels, (rows,): class indices, or floats in regression."""

    @property
    def kind(self) -> TaskKind:
        """`binary`, `multiclass` or `regression`."""

    @property
    def scoring(self) -> Scoring:
        """The configured loss, as a function of outputs and labels."""

    @property
    def threat(self) -> Threat:
        """The threat at this step's size, which grows during the stage's `ramp`."""

    @property
    def training(self) -> "Training":
        """The stage's settings, such as `clean_weight`."""

    @property
    def progress(self) -> float:
        """The share of the stage's steps that have been taken."""

    @property
    def generator(self) -> torch.Generator:
        """This step's random stream, on the device of `x`."""

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The parameters that the stage trains, by name. Do not change them."""

    def outputs(self, x: Tensor | None = None) -> Tensor:
        """The model's outputs, (rows, K), with one input for each row. None: the clean inputs.

        K is 1 in regression, and for two classes that share one logit.
        """

    def loss(self, x: Tensor | None = None) -> Tensor:
        """The configured loss of those outputs, (rows,)."""

    def attacked(self, goal: AttackGoal | None = None, *, threat: Threat | None = None) -> Tensor:
        """The inputs that the configured attack finds, checked and detached.

        By default the attack maximises the loss within this step's threat. `goal` replaces the
        loss, and `threat` replaces the threat.
        """

    def certified_scores(self, x: Tensor | None = None, *, threat: Threat | None = None) -> Tensor:
        """Differentiable interval lower bounds, (rows, J), on `scoring.specification` around x.

        With a decreasing loss, these bound the margins over the wrong classes.
        """

    def certified_loss(self, x: Tensor | None = None, *, threat: Threat | None = None) -> Tensor:
        """The largest loss, (rows,), that those bounds allow."""

    def initial_outputs(self, x: Tensor | None = None) -> Tensor:
        """The outputs of the model as it was when the stage began, in evaluation mode."""

    def auxiliary_outputs(self, x: Tensor | None = None, index: int = 0) -> Tensor:
        """The outputs of one of the run's auxiliary models, in evaluation mode."""

    def weight_gradients(self, value: Callable[["Batch"], Tensor]) -> dict[str, Tensor]:
        """The gradient of the whole step's mean `value` for each of `weights`. Nothing changes."""

    def shifted(self, shift: Callable[["Batch"], Mapping[str, Tensor]]) -> "Batch":
        """This batch for the model with `shift(batch)` added to the weights that it names.

        `shift` is called once a step. Attacks still aim at the model without the shift.
        """


class Objective(Protocol):
    """What a stage minimises. It may also be a `DeclaresTraits`."""

    def value(self, batch: Batch) -> Tensor:
        """One number for each row, (rows,). The host averages over rows and tasks."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveTraits:
    """What an objective does, so that the host can check a run early and choose its solvers."""

    attacks: bool = True
    """Whether it calls `batch.attacked`."""
    certifies: bool = False
    """Whether it calls `batch.certified_loss` or `batch.certified_scores`."""
    plain_loss: Literal["clean", "attacked", "certified"] | None = None
    """Set this only if the value is exactly that loss, with `training.clean_weight` as the share
    of the clean loss. Solvers may then replace the gradient steps, and theorems may apply."""
    kinds: tuple[TaskKind, ...] = ("binary", "multiclass", "regression")
    """The kinds of task that it serves."""

    @property
    def uses_threat(self) -> bool:
        """False only for an objective that is exactly the clean loss."""
        return self.plain_loss != "clean"


@runtime_checkable
class DeclaresTraits(Protocol):
    """An objective that says what it does. Others are taken to attack and need gradient steps."""

    @property
    def traits(self) -> ObjectiveTraits: ...


class ConfiguredObjective(str):
    """An objective's name, which also carries the objective with its settings.

    So `training.objective` is always text, which an algorithm can compare, record and pass on.
    """

    objective: Objective

    @classmethod
    def of(cls, objective: Objective, name: str | None = None) -> Self:
        """The objective as a string. The name defaults to that of its class."""
        configured = cls(name or type(objective).__name__)
        configured.objective = objective
        return configured


def objective_of(chosen: str | Objective, known: Mapping[str, type] | None = None) -> Objective:
    """The objective that a `Training.objective` stands for, among `known` or the installed ones."""
    if isinstance(chosen, ConfiguredObjective):
        return chosen.objective
    if not isinstance(chosen, str):
        return chosen
    known = known or installed("objective")
    if chosen not in known:
        raise InputError(f"There is no objective named {chosen!r}. {choices(chosen, known)}")
    objective: Objective = known[chosen]()
    return objective


def traits_of(chosen: str | Objective) -> ObjectiveTraits:
    """What an objective declares. A subclass with a `value` of its own inherits no `plain_loss`."""
    objective = objective_of(chosen)
    if not isinstance(objective, DeclaresTraits):
        return ObjectiveTraits()
    nearest = next(c for c in type(objective).__mro__ if vars(c).keys() & {"value", "traits"})
    inherited = "traits" not in vars(nearest) and "traits" not in getattr(objective, "__dict__", ())
    return replace(objective.traits, plain_loss=None) if inherited else objective.traits
