"""What an algorithm may do besides `pretrain` and `adapt`. For bounds, see `parts.py`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from robust_transfer.contracts.algorithm import Auxiliary, Fit, Ranked, Setup
from robust_transfer.contracts.data import Task
from robust_transfer.contracts.threat import Threat


@runtime_checkable
class ChecksTasks(Protocol):
    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        """Raise InputError, before anything trains, for a run that cannot work."""


@runtime_checkable
class HasDefaults(Protocol):
    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        """The top-level settings, such as `representation`, that it prefers to the usual ones."""


@runtime_checkable
class HasBaselines(Protocol):
    def baselines(self, sources: Sequence[Task], setup: Setup) -> Mapping[str, Any]:
        """The rivals that run beside it by default, as labelled config overrides."""


@runtime_checkable
class RanksSources(Protocol):
    def rank(
        self, transferred: Any, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> Sequence[Ranked]:
        """Each source task, best first; or each auxiliary model, if the algorithm uses those."""


@runtime_checkable
class UsesAuxiliary(Protocol):
    @property
    def uses_auxiliary(self) -> bool:
        """Whether the algorithm reads `setup.auxiliary`."""


@runtime_checkable
class UsesTeachers(Protocol):
    @property
    def uses_teachers(self) -> bool:
        """Whether it only learns from the auxiliary models' answers, and leaves them out of its
        own model. They then need no gradient, and need not be robust."""


@runtime_checkable
class UsesUnlabelled(Protocol):
    @property
    def uses_unlabelled(self) -> bool:
        """Whether the algorithm reads `setup.unlabelled`."""


@runtime_checkable
class TrainsOnSources(Protocol):
    @property
    def source(self) -> object:
        """The settings of the source phase. A sweep expects runs with equal ones to share it."""


def uses_auxiliary(algorithm: object) -> bool:
    return isinstance(algorithm, UsesAuxiliary) and bool(algorithm.uses_auxiliary)


def uses_teachers(algorithm: object) -> bool:
    return isinstance(algorithm, UsesTeachers) and bool(algorithm.uses_teachers)


def uses_unlabelled(algorithm: object) -> bool:
    return isinstance(algorithm, UsesUnlabelled) and bool(algorithm.uses_unlabelled)
