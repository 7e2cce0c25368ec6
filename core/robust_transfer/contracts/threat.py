"""Threats. Two methods are required; each further ability unlocks attacks or certifiers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from robust_transfer.theory.norms import dual_order


class Threat(Protocol):
    """The set of allowed changes to an input, which includes making no change.

    docs/plugins/threats.md lists its optional abilities.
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
        """A step of steepest ascent from `point`, whose length is the threat's radius."""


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
    """The order of the norm, such as 1, 2 or infinity."""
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
        """A ball that holds every allowed change to each row, or None if there is none."""


@runtime_checkable
class HasNorm(Protocol):
    """A threat that knows the order of its norm."""

    @property
    def norm(self) -> float:
        """The order, such as 2 or infinity. It is for choices made before any input is seen."""


@runtime_checkable
class HasDomain(Protocol):
    """A threat that keeps inputs within a range, such as [0, 1] for pixels."""

    @property
    def domain(self) -> Any:
        """The range that inputs stay in, as (low, high) or one pair a feature; or None."""


@runtime_checkable
class WholeBall(HasNorm, HasDomain, Projectable, Protocol):
    """A threat that allows every point that lies in both its ball and its `enclosure`.

    Attacks then take quicker steps, and those that are made for one norm apply.
    """

    @property
    def whole_ball(self) -> bool:
        """True. A subclass that replaces any of the geometry must declare it again."""

    @property
    def eps(self) -> float:
        """The radius of the ball."""

    @property
    def scale(self) -> Any:
        """Each feature's multiple of `eps`, or None if the radius is `eps` in every feature."""

    def ball(self, x: Tensor) -> Ball:
        """As in `InBall`."""

    def enclosure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """As in `Enclosed`."""


@runtime_checkable
class HasMembers(Protocol):
    """A threat that is the union of several others."""

    @property
    def threats(self) -> Sequence[Threat]:
        """The threats whose union it is. The attack `union` searches each in turn."""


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
    """A threat with a known covering number, which the bounds for `mtrl` use."""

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


def has_domain(threat: object) -> bool:
    return isinstance(threat, HasDomain) and threat.domain is not None
