"""Rounded copies of a run's main metrics, under names that fit in the UI's narrow columns."""

from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal

ERRORS = {f"{s} error": f"target/test/{s}_error" for s in ("clean", "attacked", "certified")}
BRACKET = {end: f"guarantee/robust_error_{end}" for end in ("lower", "upper")}
RMSES = {f"{s} RMSE": f"target/test/{s}_rmse" for s in ("clean", "attacked")}
LOSSES = {f"{s} loss": f"target/test/{s}_loss" for s in ("clean", "attacked", "certified")}
_OF_ERRORS = {**ERRORS, **BRACKET, "gain": "transfer/error_gain"}
_OF_REGRESSION = {**RMSES, **LOSSES, "loss gain": "transfer/loss_gain"}
ORIGINALS = _OF_ERRORS | _OF_REGRESSION
"""The full metric behind each short name, in the order of the table."""


def headline(metrics: Mapping[str, float]) -> dict[str, float]:
    """Errors to three decimals and losses to four digits. The bracket is rounded outwards."""
    names = ORIGINALS if RMSES["clean RMSE"] in metrics else _OF_ERRORS
    return {name: _rounded(name, metrics[key]) for name, key in names.items() if key in metrics}


def _rounded(name: str, value: float) -> float:
    way = {"lower": ROUND_FLOOR, "upper": ROUND_CEILING}.get(name, ROUND_HALF_EVEN)
    exact = Decimal(repr(value))
    if name in _OF_ERRORS:
        return float(exact.quantize(Decimal("0.001"), way))
    return float(Context(4, way).plus(exact))
