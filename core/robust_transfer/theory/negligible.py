"""Whether rows that are not independent void a guarantee, or are few enough only to widen it."""

import math


def could_shift_bracket(share: float, test_rows: int) -> bool:
    """Whether a share of rows that are copies, or that were left out, calls for a caveat.

    They move the error by at most their share. Up to 1 / (4 √n) is let pass, which is a quarter of
    the half-width of a 95% interval for an error of 50%.
    """
    return share > 0.25 / math.sqrt(max(test_rows, 1))


def could_widen_bracket(repeats: int, test_rows: int) -> bool:
    """Whether test rows that repeat another call for a caveat."""
    return repeats > 0.05 * test_rows


def widened(end: float, change: float) -> float:
    """An end of a bracket on the error, moved by the share of such rows that was let pass."""
    return min(max(end + change, 0.0), 1.0)
