"""What a representation or a regularizer may offer besides its required methods."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import nn

from robust_transfer.contracts.algorithm import Auxiliary, Representation


@runtime_checkable
class Constrained(Protocol):
    """A representation that restricts its weights, for example by a limit on their norm."""

    def constrain(self, module: nn.Module) -> None:
        """Put the weights back within their limits, in place. It is called after every step."""


@runtime_checkable
class LipschitzBounded(Protocol):
    """A representation with a known Lipschitz constant, which some bounds need."""

    def lipschitz(self, module: nn.Module) -> float | None:
        """A Euclidean Lipschitz constant that holds for all allowed weights, or None."""


@runtime_checkable
class FromAuxiliary(Protocol):
    """A representation that is made from the run's auxiliary models."""

    def for_auxiliary(self, models: Sequence[Auxiliary]) -> Representation:
        """The representation to use, given those models. It is called before `build`."""


@runtime_checkable
class Normalizing(Protocol):
    """A representation that can ask for standardised inputs."""

    @property
    def normalize(self) -> bool:
        """If true, the host puts a layer that standardises the inputs in front of it."""


@runtime_checkable
class Freezable(Protocol):
    """A representation that may be trained already. It then takes the place of the source stage."""

    @property
    def frozen(self) -> bool:
        """If true, `mtrl` skips the source stage and uses the module as it is built."""


@runtime_checkable
class ElasticNetPenalty(Protocol):
    """A regularizer that equals (1 − l1_ratio) ‖w‖² + l1_ratio ‖w‖₁, which solvers can use.

    The host compares that formula with `value`, and takes gradient steps if they differ.
    """

    @property
    def l1_ratio(self) -> float:
        """The share of the l1 norm, from 0 to 1."""


def is_frozen(representation: Representation) -> bool:
    """Whether the representation says that it is already trained."""
    return isinstance(representation, Freezable) and bool(representation.frozen)


def normalizes(representation: Representation) -> bool:
    """Whether the representation asks for standardised inputs."""
    return isinstance(representation, Normalizing) and bool(representation.normalize)
