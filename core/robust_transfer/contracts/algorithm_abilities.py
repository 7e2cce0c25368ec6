"""What an algorithm may do besides `pretrain` and `adapt`. For bounds, see `parts.py`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from robust_transfer.contracts.algorithm import Auxiliary, Fit, Ranked, Setup
from robust_transfer.contracts.data import Task
from robust_transfer.contracts.threat import Threat


@runtime_checkable
class ChecksTasks(Protocol):
    """An algorithm that can tell in advance that a run will not work."""

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        """Raise InputError, before anything trains, for a run that cannot work."""


@runtime_checkable
class HasDefaults(Protocol):
    """An algorithm that chooses its own defaults for other parts of the config."""

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        """Top-level settings, such as `representation`, to use where the config gives none."""


@runtime_checkable
class HasBaselines(Protocol):
    """An algorithm that names the baselines to compare it with."""

    def baselines(self, sources: Sequence[Task], setup: Setup) -> Mapping[str, Any]:
        """Each default baseline's label, and the config overrides that define it."""


@runtime_checkable
class RanksSources(Protocol):
    """An algorithm that supports the `ranking` key."""

    def rank(
        self, transferred: Any, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> Sequence[Ranked]:
        """The source tasks, best first. An algorithm that uses auxiliary models ranks those."""


@runtime_checkable
class UsesAuxiliary(Protocol):
    """An algorithm that transfers from trained models."""

    @property
    def uses_auxiliary(self) -> bool:
        """Whether the algorithm reads `setup.auxiliary`."""


@runtime_checkable
class UsesTeachers(Protocol):
    """An algorithm that learns from the predictions of trained models."""

    @property
    def uses_teachers(self) -> bool:
        """Whether it only learns from the auxiliary models' answers, and leaves them out of its
        own model. They then need no gradient, and need not be robust."""


@runtime_checkable
class UsesUnlabelled(Protocol):
    """An algorithm that learns from the target's unlabelled rows too."""

    @property
    def uses_unlabelled(self) -> bool:
        """Whether the algorithm reads `setup.unlabelled`."""


@runtime_checkable
class TrainsOnSources(Protocol):
    """An algorithm with a source stage that the points of a sweep can share."""

    @property
    def source(self) -> object:
        """The settings of the source phase. A sweep expects runs with equal ones to share it."""


def uses_auxiliary(algorithm: object) -> bool:
    return isinstance(algorithm, UsesAuxiliary) and bool(algorithm.uses_auxiliary)


def uses_teachers(algorithm: object) -> bool:
    return isinstance(algorithm, UsesTeachers) and bool(algorithm.uses_teachers)


def uses_unlabelled(algorithm: object) -> bool:
    return isinstance(algorithm, UsesUnlabelled) and bool(algorithm.uses_unlabelled)
