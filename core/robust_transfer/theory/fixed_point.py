"""Fixed points of sub-root functions, which set the rate in MTRL Theorem 4.

A function psi is sub-root if it is non-negative and non-decreasing while ``psi(r) / sqrt(r)`` does
not increase. Unless it is zero, it meets the diagonal at exactly one r* > 0, from above.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from robust_transfer.theory.arrays import finite_array
from robust_transfer.theory.conditions import require, require_non_negative

_SMALLEST_LEVEL = 1e-300
_LARGEST_LEVEL = 1e300


def sub_root_fixed_point(*, function: Callable[[float], float]) -> float:
    """Solve ``psi(r) = r`` for a sub-root psi = `function`, rounding up; 0 if r* is below 1e-300.

    >>> round(sub_root_fixed_point(function=lambda level: 3 * math.sqrt(level)), 9)
    9.0
    """

    def is_below_fixed_point(level: float) -> bool:
        value = function(level)
        require(value >= 0, "a non-negative function", level=level, value=value)
        return value > level

    low, high = _SMALLEST_LEVEL, _LARGEST_LEVEL
    if not is_below_fixed_point(low):
        return 0.0
    require(not is_below_fixed_point(high), "a sub-root function with a fixed point below 1e300")
    while low < (middle := math.sqrt(low) * math.sqrt(high)) < high:
        if is_below_fixed_point(middle):
            low = middle
        else:
            high = middle
    return high


def square_root_fixed_point(*, slope: float, offset: float = 0.0) -> float:
    """Solve ``slope sqrt(r) + offset = r``: ``((slope + sqrt(slope^2 + 4 offset)) / 2)^2``."""
    require_non_negative(slope=slope, offset=offset)
    root = (slope + math.hypot(slope, 2 * math.sqrt(offset))) / 2
    return root * root


def envelope_fixed_point(*, levels: ArrayLike, values: ArrayLike) -> float:
    """Return the fixed point of the least sub-root function above measured points ``(r_i, v_i)``.

    That function is ``max_i v_i min(1, sqrt(r / r_i))``, so ``r* = max_i min(v_i, v_i^2 / r_i)``.
    Levels that were not measured could only raise it. Negative values count as 0.
    """
    r, v = finite_array(levels, "levels"), np.maximum(finite_array(values, "values"), 0.0)
    require(r.size > 0 and r.shape == v.shape, "one value for each of at least one level")
    require(bool((r > 0).all()), "levels > 0")
    return float(np.max(v * (np.minimum(v, r) / r)))
