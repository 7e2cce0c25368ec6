"""Bounds as text."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context


def outwards(bound: float, side: str | None = "upper", digits: int = 3) -> str:
    """Round a bound away from what it bounds, so that the printed figure still holds.

    >>> outwards(0.3001), outwards(0.3009, "lower")
    ('0.301', '0.3')
    """
    context = Context(prec=digits, rounding=ROUND_FLOOR if side == "lower" else ROUND_CEILING)
    return f"{float(context.create_decimal(repr(float(bound)))):.{digits}g}"
