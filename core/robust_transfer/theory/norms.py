"""Conversions between l_p norms. An order is a float in [1, inf]; `math.inf` is the max norm."""

import math

from robust_transfer.theory.conditions import require, require_count


def dual_order(*, order: float) -> float:
    """Return the q with ``1/p + 1/q = 1``, for p = `order`."""
    require(order >= 1, "order >= 1", order=order)
    if order == 1:
        return math.inf
    return 1.0 if math.isinf(order) else order / (order - 1)


def norm_ratio(*, dimension: int, order: float, relative_to: float) -> float:
    """Return the largest ``||v||_a / ||v||_b``, for a = `order` and b = `relative_to`.

    That is ``d^max(0, 1/a - 1/b)``. It turns an l_b radius into the l_a radius that encloses it.

    >>> norm_ratio(dimension=784, order=2, relative_to=math.inf)
    28.0
    """
    require_count(dimension=dimension)
    require(order >= 1 and relative_to >= 1, "orders >= 1", order=order, relative_to=relative_to)
    return math.pow(dimension, max(0.0, 1 / order - 1 / relative_to))
