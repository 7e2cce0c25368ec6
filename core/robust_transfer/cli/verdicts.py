"""The bounds of a run, on the terminal: guarantees first, then the rest in a few lines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from robust_transfer.theory.rounding import outwards

Record = Mapping[str, Any]
_MAX_LINES, _MAX_NAMES = 3, 2
_DOUBTS = {
    "unknown_constants": "unknown constants",
    "as_published": "proof not confirmed",
    "refuted": "has a counterexample",
}
_ERRS = {"down": " (may be too low)", "up": " (may be too high)"}


def print_bounds(console: Console, bounds: Sequence[Record]) -> None:
    """The error bracket is left out, since the summary has just given it in a sentence."""
    shown = [bound for bound in bounds if bound["name"] != "holdout"]
    numbers = [bound for bound in shown if bound["theoretical"] is not None]
    withheld = [bound for bound in shown if bound["theoretical"] is None]
    useful = [bound for bound in numbers if not bound["vacuous"]]
    sections = {
        "Guaranteed, each on its own, if the rows are fresh, independent draws:": [
            f"{_claim(b)} ({b['name']}); {_measured(b)}" for b in useful if b["guaranteed"]
        ],
        "Theorems that give a number, but no guarantee:": _by_quantity(
            [bound for bound in useful if not bound["guaranteed"]]
        ),
        "No number:": _by_reason(withheld),
    }
    for heading, lines in sections.items():
        if lines:
            console.print("\n  ".join([heading, *lines]), soft_wrap=True)
    if vacuous := [bound["name"] for bound in numbers if bound["vacuous"]]:
        console.print(
            f"Vacuous here, so too loose to say anything: {_names(vacuous)}.", soft_wrap=True
        )
    if shown:
        figure = " and bounds.png" if numbers else ""
        console.print(f"Every bound is in the run's result.json{figure}.\n")


def _claim(bound: Record) -> str:
    sign = "≥" if bound["side"] == "lower" else "≤"
    return f"{bound['quantity']} {sign} {outwards(bound['theoretical'], bound['side'])}"


def _measured(bound: Record) -> str:
    if bound["empirical"] is not None:
        errs = (bound.get("measurement") or {}).get("errs", "")
        return f"measured {bound['empirical']:.3g}{_ERRS.get(errs, '')}"
    return f"not measured: {bound['reason']}" if bound["reason"] else "not measured"


def _names(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _doubt(bound: Record) -> str:
    if bound["validity"] in _DOUBTS:
        return _DOUBTS[bound["validity"]]
    if bound["mode"] == "expectation":
        return "in expectation"
    if any(quantity["optimistic"] for quantity in bound["inputs"].values()):
        return "estimated inputs"
    return "rows in doubt" if bound["warnings"] else "assumed conditions"


def _interest(group: Sequence[Record]) -> tuple[bool, int]:
    """A rate's value means nothing, so it comes last. Otherwise, the most bounds come first."""
    return group[0]["name"].endswith("_rate"), -len(group)


def _by_quantity(bounds: Sequence[Record]) -> list[str]:
    """For each quantity, its best-founded bound."""
    groups: dict[str, list[Record]] = defaultdict(list)
    for bound in bounds:
        groups[bound["quantity"]].append(bound)
    order, lines = ["proved", "as_published", "unknown_constants", "refuted"], []
    for group in sorted(groups.values(), key=_interest)[:_MAX_LINES]:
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
