"""Quantities made from estimates and from other quantities, with their origin carried along."""

from typing import Literal

from robust_transfer.bounds.estimators.estimate import Estimate
from robust_transfer.contracts import Quantity

Rows = Literal["none", "source", "train", "heldout"]
_BY_CONSEQUENCE: tuple[Rows, ...] = ("none", "source", "train", "heldout")


def estimated(estimate: Estimate, rows: Rows, note: str) -> Quantity:
    """Sampling noise alone can take an estimate to either side, so each one is optimistic."""
    return Quantity(estimate.value, "estimate", estimate.interval, rows, True, estimate.errs, note)


def sampled_maximum(value: float, rows: Rows, note: str) -> Quantity:
    """The largest value seen, standing in for the largest possible."""
    return Quantity(value, "estimate", (value, float("inf")), rows, True, "down", note)


def derived(value: float, *parents: Quantity, note: str | None = None) -> Quantity:
    """An increasing function of its parents, which is as uncertain as the worst of them."""
    rows = _BY_CONSEQUENCE[max(_BY_CONSEQUENCE.index(q.rows) for q in parents)]
    if doubtful := [q for q in parents if q.optimistic or q.origin == "assumed"]:
        down = all(q.errs == "down" for q in doubtful)
        return Quantity(value, "estimate", None, rows, True, "down" if down else "either", note)
    exact = all(q.origin == "exact" for q in parents)
    return Quantity(value, "exact" if exact else "upper_bound", rows=rows, note=note)


def upper(value: float, note: str) -> Quantity:
    """A bound that holds whatever rows are drawn."""
    return Quantity(value, "upper_bound", note=note)
