"""Building a `Quantity` from estimates or other quantities, while recording how certain it is."""

import math
from contextlib import suppress
from typing import get_args

from robust_transfer.contracts import Quantity, RunView, Unavailable
from robust_transfer.contracts.bound import Rows
from robust_transfer.theory.conditions import ConditionViolated
from robust_transfer.theory.estimate import Estimate


def estimated(estimate: Estimate, rows: Rows, note: str) -> Quantity:
    """Sampling noise alone can take an estimate to either side, so each one is optimistic."""
    return Quantity(estimate.value, "estimate", estimate.interval, rows, True, estimate.errs, note)


def sampled_maximum(value: float, rows: Rows, note: str) -> Quantity:
    """The largest value seen, standing in for the largest possible."""
    return Quantity(value, "estimate", (value, float("inf")), rows, True, "down", note)


def derived(value: float, *parents: Quantity, note: str | None = None) -> Quantity:
    """An increasing function of its parents, which is as uncertain as the worst of them."""
    rows = max((q.rows for q in parents), key=get_args(Rows).index)
    if doubtful := [q for q in parents if q.optimistic or q.origin == "assumed"]:
        down = all(q.errs == "down" for q in doubtful)
        return Quantity(value, "estimate", None, rows, True, "down" if down else "either", note)
    exact = all(q.origin == "exact" for q in parents)
    return Quantity(value, "exact" if exact else "upper_bound", rows=rows, note=note)


def product(run: RunView, *names: str) -> Quantity:
    factors = [run.get(name) for name in names]
    return derived(math.prod(q.value for q in factors), *factors, note=" × ".join(names))


def carried_to_all_rows(estimate: Estimate, used: float, count: float, rows: Rows) -> Quantity:
    """A complexity that was fitted on `used` of a task's `count` rows."""
    note = "by fitting signs"
    if used < count:
        note += f" on {used:g} of a task's {count:g} rows, carried to all at the rate 1/√n"
    return estimated(estimate.scaled(math.sqrt(used / count)), rows, note)


def floor_on_all_rows(estimate: Estimate, used: int, count: int, rows: Rows) -> Quantity:
    """A measured complexity that assumes no rate. More rows never lower the best sum of signs."""
    note = f"by fitting signs on all {count:,} rows"
    if used < count:
        note = f"by fitting signs on {used:,} of {count:,} rows, and counting 0 for the others"
    return estimated(estimate.scaled(used / count), rows, note)


def beside(run: RunView, *names: str) -> None:
    """Also compute cheap estimates that no bound reads, but that show how tight another is."""
    for name in () if run.outline.facts.get("unfinished") else names:
        with suppress(Unavailable, ConditionViolated):
            run.get(name)


def upper(value: float, note: str) -> Quantity:
    """A bound that holds whatever rows are drawn."""
    return Quantity(value, "upper_bound", note=note)
