"""A run's bounds beside their measurements, each with a verdict on how far it can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robust_transfer.reports.wording import ABSENT
from robust_transfer.theory.rounding import outwards

Record = Mapping[str, Any]
_DOUBTS = {
    "unknown_constants": "its constants are unknown",
    "as_published": "its published proof is not confirmed",
    "refuted": "it has a counterexample",
}


@dataclass(frozen=True)
class BoundLine:
    name: str
    quantity: str
    bound: str
    measured: str
    standing: str
    """`guarantee`, `no guarantee`, `vacuous` or `no number`."""
    why: str


def bound_lines(records: Sequence[Record]) -> list[BoundLine]:
    """The most useful first."""
    order = ["guarantee", "no guarantee", "vacuous", "no number"]
    return sorted(map(_line, records), key=lambda line: order.index(line.standing))


def _sign(record: Record) -> str:
    return "≥" if record.get("side") == "lower" else "≤"


def _line(record: Record) -> BoundLine:
    name, quantity = record["name"], record["quantity"] or ABSENT
    measured = ABSENT if record["empirical"] is None else f"{record['empirical']:.3g}"
    if record["theoretical"] is None:
        return BoundLine(name, quantity, ABSENT, measured, "no number", record["reason"] or "")
    standing = "guarantee" if record["guaranteed"] else "no guarantee"
    tasks = " and the tasks are exchangeable" * ("exchangeable tasks" in record["conditions"])
    reasons = (
        [f"proved, if the rows are independent{tasks}"] if record["guaranteed"] else _doubts(record)
    )
    if record["vacuous"]:
        standing = "vacuous"
        if record.get("trivial") is not None:
            reasons.insert(0, f"{_sign(record)} {record['trivial']:.3g} holds anyway")
    claim = f"{_sign(record)} {outwards(record['theoretical'], record.get('side'))}"
    return BoundLine(name, quantity, claim, measured, standing, "; ".join(reasons))


def _doubts(record: Record) -> list[str]:
    doubts = [_DOUBTS.get(record["validity"], "proved")]
    if record["mode"] == "expectation":
        doubts.append("it holds only on average over samples")
    if any(quantity["optimistic"] for quantity in record["inputs"].values()):
        doubts.append("some inputs are estimates")
    if assumed := [name for name, state in record["conditions"].items() if state == "assumed"]:
        doubts.append(f"assumes: {', '.join(assumed)}")
    return [*doubts, *record.get("warnings", ())]
