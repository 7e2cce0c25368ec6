"""Bounds: theorems evaluated on named quantities of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from robust_transfer.contracts.algorithm import Setup
from robust_transfer.contracts.data import TaskKind

Condition = Literal["met", "assumed", "violated"]
Rows = Literal["none", "source", "train", "heldout"]


class Unavailable(LookupError):
    """A quantity cannot be had in this run, or not yet. The message says why."""


@dataclass(frozen=True)
class Quantity:
    """One input of a bound, and where it came from."""

    value: float
    origin: Literal["exact", "upper_bound", "lower_bound", "estimate", "assumed"]
    interval: tuple[float, float] | None = None
    rows: Rows = "none"
    """The last kind of rows, in this order, that it depends on. The host corrects it upwards."""
    optimistic: bool = False
    """Whether its error can make an upper bound look better than it is."""
    errs: Literal["up", "down", "either"] | None = None
    """Which way an estimate tends to miss."""
    note: str | None = None
    """How it was obtained."""
    rows_read: tuple[Rows, ...] = field(default=(), kw_only=True)
    """Every kind of rows that was read to compute it. The host fills this in."""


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
    shape: tuple[int, ...] = ()
    """Of one input."""
    claims: frozenset[str] = frozenset()
    """The names of the results that the algorithm claims."""
    held_out_tasks: int = field(default=0, kw_only=True)
    """How many source tasks were kept out of pretraining. `sources` does not count them."""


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
    """A guarantee may assume `independent rows`, and with held-out tasks `exchangeable tasks`."""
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
    """A theorem. It may also be `ForSomeRuns` and `Measuring`."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The names of the quantities that the bound is computed from."""

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        """Reading a quantity computes it, once for all bounds, or raises Unavailable."""


@runtime_checkable
class ForSomeRuns(Protocol):
    """A bound that `bounds: auto` adds only to the runs that it is about."""

    def applies(self, run: RunOutline) -> bool: ...


@runtime_checkable
class NeedsHeldOutTasks(Protocol):
    """A bound for which the host keeps source tasks out of pretraining, if a config names it."""

    def held_out_tasks(self, delta: float) -> int:
        """How many it needs."""


@runtime_checkable
class Measuring(Protocol):
    """A bound with a measurement beside it."""

    @property
    def measures(self) -> tuple[str, ...]:
        """Quantities that it reads for the measurement alone. They cannot void a guarantee."""
