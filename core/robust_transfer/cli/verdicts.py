"""The bounds of a run, on the terminal: guarantees first, then the rest in a few lines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

from rich.console import Console

Record = Mapping[str, Any]
_MAX_LINES = 3
_DOUBTS = {
    "unknown_constants": "unknown constants",
    "as_published": "incomplete proof",
    "refuted": "refuted",
}


def print_bounds(console: Console, bounds: Sequence[Record]) -> None:
    """The error bracket is left out, since the summary has just given it in a sentence."""
    shown = [bound for bound in bounds if bound["name"] != "holdout"]
    numbers = [bound for bound in shown if bound["theoretical"] is not None]
    withheld = [bound for bound in shown if bound["theoretical"] is None]
    others = [bound for bound in numbers if not bound["guaranteed"]]
    vacuous = sum(bool(bound["vacuous"]) for bound in others)
    sections = {
        "Guaranteed, each on its own, if the rows are independent draws:": [
            _guarantee(bound) for bound in numbers if bound["guaranteed"]
        ],
        f"Not guarantees ({len(others)} bounds, {vacuous} of them vacuous):": _by_quantity(others),
        "No number:": _by_reason(withheld),
    }
    for heading, lines in sections.items():
        if lines:
            console.print("\n  ".join([heading, *lines]), soft_wrap=True)
    if shown:
        figure = " and bounds.png" if numbers else ""
        console.print(f"Every bound is in the run's result.json{figure}.\n")


def _claim(bound: Record) -> str:
    """Rounded outwards, so that what is printed still holds."""
    lower = bound.get("side") == "lower"
    context = Context(prec=3, rounding=ROUND_FLOOR if lower else ROUND_CEILING)
    value = float(context.create_decimal(repr(bound["theoretical"])))
    return f"{bound['quantity']} {'≥' if lower else '≤'} {value:.3g}"


def _measured(bound: Record) -> str:
    return "not measured" if bound["empirical"] is None else f"measured {bound['empirical']:.3g}"


def _guarantee(bound: Record) -> str:
    vacuous = ", vacuous" if bound["vacuous"] else ""
    return f"{_claim(bound)} ({bound['name']}{vacuous}); {_measured(bound)}"


def _doubt(bound: Record) -> str:
    if bound["validity"] in _DOUBTS:
        return _DOUBTS[bound["validity"]]
    if bound["mode"] == "expectation":
        return "in expectation"
    if any(quantity["optimistic"] for quantity in bound["inputs"].values()):
        return "estimated inputs"
    return "rows in doubt" if bound["warnings"] else "assumed conditions"


def _by_quantity(bounds: Sequence[Record]) -> list[str]:
    """For each quantity, its best-founded bound. Quantities with the most bounds come first."""
    groups: dict[str, list[Record]] = defaultdict(list)
    for bound in bounds:
        groups[bound["quantity"]].append(bound)
    order, lines = ["proved", "as_published", "unknown_constants", "refuted"], []
    for group in sorted(groups.values(), key=len, reverse=True)[:_MAX_LINES]:
        best = min(group, key=lambda b: (order.index(b["validity"]), b["theoretical"]))
        lines.append(f"{_claim(best)} ({best['name']}, {_doubt(best)}); {_measured(best)}")
    return lines


def _by_reason(bounds: Sequence[Record]) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for bound in bounds:
        groups[bound["reason"]].append(bound["name"])
    lines = [f"{', '.join(names)}: {reason}" for reason, names in groups.items()]
    rest = sum(map(len, list(groups.values())[_MAX_LINES:]))
    return lines[:_MAX_LINES] + [f"and {rest} more"] * bool(rest)
