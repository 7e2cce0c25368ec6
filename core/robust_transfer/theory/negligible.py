"""When rows that are not independent are too few to move the bracket on the test error."""

import math


def could_shift_bracket(share: float, test_rows: int) -> bool:
    """Whether a share of rows that are copies, or that were left out, could matter.

    They move the error by at most their share. Up to 1 / (4 √n) is let pass, which is a quarter of
    the half-width of a 95% interval for an error of 50%.
    """
    return share > 0.25 / math.sqrt(max(test_rows, 1))


def could_widen_bracket(repeats: int, test_rows: int) -> bool:
    """Whether test rows that repeat another could matter. Pairs among 5% add 5% to the width."""
    return repeats > 0.05 * test_rows
