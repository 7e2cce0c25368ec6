"""The bounds of a run, on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console


def print_bounds(console: Console, bounds: Sequence[Mapping[str, Any]]) -> None:
    """One line for each bound besides the bracket, guarantees first."""
    shown = [bound for bound in bounds if bound["name"] != "holdout"]
    for bound in sorted(shown, key=lambda bound: not bound["guaranteed"]):
        if bound["theoretical"] is None:
            console.print(f"{bound['name']}: no number ({bound['reason']})")
        else:
            worth = "guaranteed" if bound["guaranteed"] else "not a guarantee"
            console.print(
                f"{bound['name']}: {bound['quantity']} ≤ {bound['theoretical']:.3g} ({worth})"
            )
