"""Bounds: theorems evaluated on named quantities of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from robust_transfer.contracts.algorithm import Setup
from robust_transfer.contracts.data import TaskKind

Condition = Literal["met", "assumed", "violated"]


class Unavailable(LookupError):
    """A quantity cannot be had in this run, or not yet. The message says why."""


@dataclass(frozen=True)
class Quantity:
    """One input of a bound, and where it came from."""

    value: float
    origin: Literal["exact", "upper_bound", "lower_bound", "estimate", "assumed"]
    interval: tuple[float, float] | None = None
    rows: Literal["none", "source", "train", "heldout"] = "none"
    optimistic: bool = False
    """Whether its error can make an upper bound look better than it is."""
    errs: Literal["up", "down", "either"] | None = None
    """Which way an estimate tends to miss."""
    note: str | None = None
    """How it was obtained."""


@dataclass(frozen=True, eq=False)
class RunOutline:
    """What a bound may know about a run besides its quantities."""

    algorithm: str
    setup: Setup
    kind: TaskKind
    sources: int
    delta: float
    tolerance: float | None = None
    sampling: Literal["independent", "shots"] = "independent"
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the algorithm recorded. Empty before training."""
    checks: Mapping[str, Condition] = field(default_factory=dict)
    """Conditions that the host checked on the model and its stages. Empty before training."""
    stability_refits: int = 0
    """How many neighbouring samples the run retrains on, to measure stability."""


@dataclass(frozen=True)
class BoundValue:
    """A theorem's verdict on one run. The host derives `guaranteed` and `vacuous` from it."""

    quantity: str
    """In words, what is bounded."""
    theoretical: float | None
    empirical: float | None
    """The measurement of that same quantity."""
    validity: Literal["proved", "unknown_constants", "as_published", "refuted"]
    mode: Literal["high_probability", "expectation"]
    trivial: float
    """The value that holds without any theorem: 1 for an error rate."""
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    """Only `independent rows` may be assumed in a guarantee."""
    terms: Mapping[str, float] = field(default_factory=dict)
    reason: str | None = None
    """Why a number is missing."""
    side: Literal["upper", "lower"] = "upper"
    settings: Mapping[str, float] = field(default_factory=dict)
    """Numbers taken on trust, such as unknown constants. They are logged as assumed inputs."""
    measurement: Quantity | None = None
    """`empirical` with its interval and origin."""
    arguments: Mapping[str, float] = field(default_factory=dict)
    """The keys with which `robust-transfer bound NAME` gives `theoretical` again."""


class Bound(Protocol):
    """A theorem. Optional: `applies(run)`, whether `bounds: [auto]` includes it, and `measures`,
    further quantities that it reads only for the measurement beside the bound.
    """

    @property
    def needs(self) -> tuple[str, ...]:
        """The names of the quantities that the bound is computed from."""

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        """Reading a quantity computes it, once for all bounds, or raises Unavailable."""
