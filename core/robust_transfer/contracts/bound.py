"""Bounds: theorems evaluated on named quantities of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from robust_transfer.contracts.algorithm import Setup
from robust_transfer.contracts.data import TaskKind

Condition = Literal["met", "assumed", "violated"]
Rows = Literal["none", "source", "train", "heldout"]


class Unavailable(LookupError):
    """Raised when a quantity cannot be computed in this run, or not yet. The message says why."""


@dataclass(frozen=True)
class Quantity:
    """A number that a bound reads, with a record of how it was obtained."""

    value: float
    origin: Literal["exact", "upper_bound", "lower_bound", "estimate", "assumed"]
    """`exact`, `upper_bound`, `lower_bound`, `estimate` or `assumed`."""
    interval: tuple[float, float] | None = None
    """A range that shows how uncertain the value is, if one is known."""
    rows: Rows = "none"
    """The rows that it depends on: `none`, `source`, `train` or `heldout`. If there are several,
    give the last in that list. The host corrects this if the quantity read later ones."""
    optimistic: bool = False
    """Whether its error can make an upper bound look better than it is."""
    errs: Literal["up", "down", "either"] | None = None
    """The direction in which an estimate tends to miss: `up`, `down` or `either`."""
    note: str | None = None
    """How it was obtained."""
    rows_read: tuple[Rows, ...] = field(default=(), kw_only=True)
    """Every kind of rows that was read to compute it. The host fills this in."""


@dataclass(frozen=True, eq=False)
class RunOutline:
    """What a bound may know about a run besides its quantities."""

    algorithm: str
    """The algorithm's name."""
    setup: Setup
    kind: TaskKind
    sources: int
    """The number of source tasks."""
    delta: float
    """The probability with which a guarantee may fail."""
    tolerance: float | None = None
    """In regression, a miss by more than this is an error."""
    sampling: Literal["independent", "shots"] = "independent"
    """`shots` if a fixed number of training rows was drawn from each class, and else
    `independent`."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the algorithm recorded. Empty before training."""
    checks: Mapping[str, Condition] = field(default_factory=dict)
    """Conditions that the host checked on the model and its stages. Empty before training."""
    stability_refits: int = 0
    """How often the run trains again with one row replaced, to measure stability."""
    shape: tuple[int, ...] = ()
    """The shape of one input."""
    claims: frozenset[str] = frozenset()
    """The names of the results that the algorithm claims."""
    held_out_tasks: int = field(default=0, kw_only=True)
    """How many source tasks were kept out of pretraining. `sources` does not count them."""


@dataclass(frozen=True)
class BoundValue:
    """What a theorem says about one run. The host derives `guaranteed` and `vacuous` from it."""

    quantity: str
    """In words, what is bounded."""
    theoretical: float | None
    """The value of the bound. It is None if there is none, and `reason` then says why."""
    empirical: float | None
    """The measurement of that same quantity."""
    validity: Literal["proved", "unknown_constants", "as_published", "refuted"]
    """The theorem's standing: `proved`, `unknown_constants`, `as_published` or `refuted`."""
    mode: Literal["high_probability", "expectation"]
    """Whether it holds with `high_probability`, or only in `expectation`."""
    trivial: float
    """The value that holds without any theorem: 1 for an error rate."""
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    """Each of the theorem's conditions, as `met`, `assumed` or `violated`. A guarantee may assume
    only `independent rows` and, with held-out tasks, `exchangeable tasks`."""
    terms: Mapping[str, float] = field(default_factory=dict)
    """The named parts that make up the bound, to be logged beside it."""
    reason: str | None = None
    """Why a number is missing."""
    side: Literal["upper", "lower"] = "upper"
    """Whether it is an `upper` or a `lower` bound."""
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
        """Evaluate the theorem on this run.

        Each quantity is computed when a bound first reads it. Reading one may raise `Unavailable`.
        """


@runtime_checkable
class ForSomeRuns(Protocol):
    """A bound that `bounds: auto` adds only to the runs that it is about."""

    def applies(self, run: RunOutline) -> bool:
        """Whether the bound is about this run."""


@runtime_checkable
class NeedsHeldOutTasks(Protocol):
    """A bound for which the host keeps source tasks out of pretraining, if a config names it."""

    def held_out_tasks(self, delta: float) -> int:
        """How many source tasks it needs for a guarantee that fails with probability `delta`."""


@runtime_checkable
class Measuring(Protocol):
    """A bound that also measures the quantity that it bounds."""

    @property
    def measures(self) -> tuple[str, ...]:
        """Quantities that it reads for the measurement alone. They cannot void a guarantee."""
