"""How an algorithm offers itself as the default for some data, or as a baseline for others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from robust_transfer.contracts.algorithm import Auxiliary, Setup
from robust_transfer.contracts.data import Inputs, Task
from robust_transfer.contracts.threat import Threat


@dataclass(frozen=True, eq=False)
class Situation:
    """What a run has to learn from. It holds no validation or test rows."""

    sources: Sequence[Task]
    target_train: Task
    inputs: Inputs
    threat: Threat
    auxiliary: Sequence[Auxiliary] = ()
    given: frozenset[str] = frozenset()
    """The top-level keys that the config sets, such as `representation`."""
    unlabelled: Task | None = None
    """The target's unlabelled rows, if it has any."""

    @property
    def is_table(self) -> bool:
        """Whether each input is a row of named columns."""
        return self.inputs.names is not None and len(self.inputs.shape) == 1


@runtime_checkable
class DefaultCandidate(Protocol):
    """An algorithm that a config may get without naming it."""

    @classmethod
    def default_priority(cls, situation: Situation) -> float | None:
        """How well it suits the situation, or None if it should not be the default there.

        The host takes the candidate with the highest priority that accepts the whole config.
        The built-in priorities lie between 0 and 40.
        """


@runtime_checkable
class BaselineCandidate(Protocol):
    """An algorithm that runs as a baseline beside others. It gets no such baselines itself."""

    @classmethod
    def as_baselines(cls, situation: Situation, setup: Setup) -> Mapping[str, Mapping[str, Any]]:
        """Each baseline's label and config overrides. The host fills in `algorithm.name`.

        Return an empty mapping if it should not be a baseline in this situation.
        """


@runtime_checkable
class FromScratch(Protocol):
    """An algorithm that can learn from the target's rows alone."""

    @property
    def from_scratch(self) -> bool:
        """If true, then as a baseline it gets no auxiliary models and nothing built from them,
        and the gain from transfer is measured against it."""
