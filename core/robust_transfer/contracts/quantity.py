"""Quantity plugins: named numbers, computed from a run, for bounds to read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from robust_transfer.contracts.algorithm import Fitted
from robust_transfer.contracts.bound import Quantity, RunOutline
from robust_transfer.contracts.data import Task
from robust_transfer.contracts.parts import ModelParts, SourceParts

if TYPE_CHECKING:
    from robust_transfer.evaluation import Report

Split = Literal["train", "heldout"]
T = TypeVar("T")


@dataclass(frozen=True)
class Effort:
    """How much work estimates may take. The fields are the `evaluation` keys of those names."""

    sign_draws: int = 2
    """How many pairs of random sign vectors estimate a network's Rademacher complexity."""
    stability_refits: int = 0
    """How often to train again with one row replaced, to measure stability."""
    diversity_pool: int = 0
    """On how many damaged representations to measure task diversity."""
    best_in_class: bool = False
    """Whether to measure the excess risk by adapting again on more rows."""


class HeldOutTask(Protocol):
    """A source task that pretraining never saw, with as many training rows as the target."""

    shares_inputs: bool
    """Whether other held-out tasks are tested on the same inputs."""
    fresh: bool
    """False if the held-out tasks' rows are tied by group or time, or seem to be copies."""

    @property
    def name(self) -> str: ...

    def certify(self, *, tighten: bool = True) -> "Report | None":
        """Adapt to its training rows as to the target's, and certify its other rows.

        The result is None if the task could not be learnt. Without `tighten`, only the cheapest
        certifier runs.
        """


class RunView(Protocol):
    """What a quantity is computed from. The host notes which rows and quantities it reads.

    Modules are private copies on `device`. Reading something that the run lacks raises
    `Unavailable`.
    """

    outline: RunOutline
    """The run's settings, as bounds see them."""
    effort: Effort
    """How much work an estimate may take."""
    seed: int
    device: torch.device
    truth: Any
    """What generated the rows, if the data set knows it."""

    @property
    def model(self) -> nn.Module:
        """The target's trained model."""

    @property
    def source_parts(self) -> SourceParts:
        """What the algorithm learnt or loaded before it saw the target."""

    @property
    def model_parts(self) -> ModelParts:
        """The target's model, divided into features and weights."""

    @property
    def stages(self) -> Mapping[str, Fitted]:
        """The stages that `adapt` fitted, by name. They are not copies: do not change them."""

    @property
    def sources(self) -> tuple[Task, ...]:
        """The source tasks."""

    @property
    def held_out_tasks(self) -> Sequence[HeldOutTask]:
        """The source tasks that were kept out of pretraining."""

    @property
    def train(self) -> Task:
        """The target's training rows."""

    @property
    def heldout(self) -> Task:
        """The test rows at the end of a run, and the validation rows during training."""

    def tensors(self, task: Task) -> tuple[Tensor, Tensor]:
        """The task's inputs and labels, on the model's device and in its precision."""

    def generator(self, label: str) -> torch.Generator:
        """A random stream on `device` that depends on the seed and the label alone."""

    def get(self, name: str) -> Quantity:
        """Another quantity. If that one is `optimistic`, so is the quantity that reads it."""

    def shared(self, work: Callable[["RunView"], T]) -> T:
        """The result of `work`, which runs once however many quantities ask for it."""

    def report(self, split: Split) -> "Report":
        """The results of the run's own attacks and certifiers on the `train` or `heldout` rows."""

    def attacked_losses(self, model: nn.Module, task: Task) -> Tensor:
        """Each row's loss under the run's evaluation attacks, for any model: (rows,)."""

    def seen_before(self, *others: Task) -> Tensor:
        """Which training rows also occur in a source task, or in `others`: (rows,) booleans."""

    def refit(self, train: Task, label: str) -> nn.Module:
        """Run `adapt` again on other rows. The label `adapt` gives the run's own random stream."""

    def parts_of(self, model: nn.Module) -> ModelParts:
        """The parts of a model that `refit` returned."""


class QuantityProvider(Protocol):
    """Computes quantities. One class may be registered under several names. It has no settings."""

    def compute(self, name: str, run: RunView) -> Quantity:
        """The quantity of that name. It is computed once, when a bound first reads it."""


@runtime_checkable
class Requested(Protocol):
    """A provider whose quantities the user can ask for, even if no bound reads them."""

    @property
    def requested_by(self) -> Mapping[str, str]:
        """Maps the name of each such quantity to the field of `Effort` that turns it on."""
