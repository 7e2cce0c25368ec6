"""What a representation or a regularizer may offer besides its required methods."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import nn

from robust_transfer.contracts.algorithm import Auxiliary, Representation


@runtime_checkable
class Constrained(Protocol):
    """A representation whose class is smaller than all the weights that its module can hold."""

    def constrain(self, module: nn.Module) -> None:
        """Return the module to the class, in place. The host calls it after every training step."""


@runtime_checkable
class LipschitzBounded(Protocol):
    """A representation that the bounds on a class of networks can use."""

    def lipschitz(self, module: nn.Module) -> float | None:
        """A Euclidean Lipschitz constant that holds for every member of the class, if any does."""


@runtime_checkable
class FromAuxiliary(Protocol):
    """A representation that is made from the run's auxiliary models."""

    def for_auxiliary(self, models: Sequence[Auxiliary]) -> Representation:
        """The representation with those models bound in."""


@runtime_checkable
class Normalizing(Protocol):
    """A representation that can ask for standardised inputs."""

    @property
    def normalize(self) -> bool: ...


@runtime_checkable
class Freezable(Protocol):
    """A representation that may be trained already. It then takes the place of the source stage."""

    @property
    def frozen(self) -> bool: ...


@runtime_checkable
class ElasticNetPenalty(Protocol):
    """A regularizer that equals (1 − l1_ratio) ‖w‖² + l1_ratio ‖w‖₁, which solvers can use.

    The host compares that formula with `value`, and takes gradient steps if they differ.
    """

    @property
    def l1_ratio(self) -> float: ...


def is_frozen(representation: Representation) -> bool:
    return isinstance(representation, Freezable) and bool(representation.frozen)


def normalizes(representation: Representation) -> bool:
    return isinstance(representation, Normalizing) and bool(representation.normalize)
