"""Threats. Two methods are required; each further ability unlocks attacks or certifiers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from robust_transfer.theory.norms import dual_order


class Threat(Protocol):
    """The set of allowed changes to an input, the input itself included.

    The protocols below describe its geometry, and `contracts.abilities` has what else it may offer.
    """

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Whether each row of `candidate` is allowed for that row of `x`: (rows,) booleans."""

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A random allowed point for each row."""


@runtime_checkable
class Projectable(Protocol):
    """A threat that gradient attacks can search."""

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """The allowed point nearest to each candidate."""

    def ascent(self, point: Tensor, gradient: Tensor) -> Tensor:
        """A steep step from `point`, as long as the set's radius."""


@runtime_checkable
class Supported(Protocol):
    """A threat over which linear functions are maximised exactly."""

    def extreme(self, x: Tensor, direction: Tensor) -> Tensor:
        """The allowed point that lies furthest along each row's direction (shaped like x)."""

    def support(self, x: Tensor, directions: Tensor) -> Tensor:
        """The largest direction · (x' − x), (rows, J), for directions (rows, J, features)."""


@dataclass(frozen=True)
class Ball:
    """Changes d with ‖d / radii‖ ≤ 1 in the given norm. `radii` broadcasts against one input."""

    norm: float
    radii: Tensor

    def reach(self, directions: Tensor) -> Tensor:
        """The largest direction · d over the ball, which is a dual norm. Directions are flat."""
        weighted = directions * self.radii.flatten().to(directions)
        reach: Tensor = torch.linalg.vector_norm(weighted, dual_order(order=self.norm), dim=-1)
        return reach


@runtime_checkable
class InBall(Protocol):
    """A threat within a norm ball. That tightens certificates, and some bounds need it."""

    def ball(self, x: Tensor) -> Ball | None:
        """A ball around each row that holds its set."""


@runtime_checkable
class Enclosed(Protocol):
    """A threat that interval bounds can certify."""

    def enclosure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Lower and upper corners of a box that holds the set."""


@runtime_checkable
class Scalable(Protocol):
    """A threat that training can grow gradually."""

    def scaled(self, factor: float) -> Threat:
        """The same threat with its budget multiplied."""


@runtime_checkable
class Covered(Protocol):
    """A threat whose size the first paper's bounds can use."""

    def log_covering_number(self, dimension: int, scale: float) -> float:
        """An upper bound on the log of how many Euclidean balls of radius `scale` cover the set."""


@runtime_checkable
class Enumerable(Protocol):
    """A finite threat, which is attacked and certified exactly by trying every point."""

    def variants(self, x: Tensor) -> Iterator[Tensor]:
        """Every allowed point, as batches shaped like x. The input itself is one of them."""


@runtime_checkable
class Piecewise(Protocol):
    """A threat that is certified one simpler piece at a time."""

    def pieces(self, x: Tensor) -> Sequence[Threat]:
        """Threats whose sets together hold this one's, for any inputs shaped like x."""
