"""Covering numbers of threats, and the size of the sample that MTRL inflates with them.

Everything is a logarithm: on images the counts have hundreds of thousands of digits.
"""

import math
from collections.abc import Callable

from robust_transfer.theory.conditions import (
    require,
    require_count,
    require_non_negative,
    require_positive,
)

LogCovering = Callable[[float], float]
"""Maps a scale to the log of how many perturbations come that close to every allowed one.

Distance is taken in the norm in which the model's Lipschitz constant is stated.
"""


def log_covering_ball(*, dimension: int, radius: float, scale: float) -> float:
    """Bound the log covering number of a ball, or any part of one, in the ball's own norm.

    ``d log(1 + 2 radius / scale)``, by comparing volumes. It holds for every norm and scale, with
    centres inside the set. To cover in another norm, multiply the radius by `norms.norm_ratio`.
    """
    require_count(dimension=dimension)
    require_non_negative(radius=radius)
    require_positive(scale=scale)
    if radius <= scale:
        return dimension * math.log1p(2 * radius / scale)
    return dimension * (math.log(radius) - math.log(scale) + math.log(2 + scale / radius))


def log_covering_cube(*, dimension: int, radius: float, scale: float) -> float:
    """Return the log size of the even grid that covers an l-infinity ball in that norm.

    ``d log(max(1, ceil(radius / scale)))``, which is below `log_covering_ball`.
    """
    require_count(dimension=dimension)
    require_non_negative(radius=radius)
    require_positive(scale=scale)
    cells = radius / scale
    if math.isinf(cells):
        return dimension * (math.log(radius) - math.log(scale))
    return dimension * math.log(max(1, math.ceil(cells)))


def ball_covering(*, dimension: int, radius: float) -> LogCovering:
    """Return `log_covering_ball` as a function of the scale alone."""
    return lambda scale: log_covering_ball(dimension=dimension, radius=radius, scale=scale)


def inflation_scale(
    *, samples: float, lipschitz: float, loss_bound: float, scale_constant: float = 1.0
) -> float:
    """Return the scale at which MTRL Theorems 7 and 8 cover the threat.

    ``s = e b / (4 c sqrt(N) L)``, for N = `samples`, L = `lipschitz`, b = `loss_bound` and
    c = `scale_constant`.
    """
    require_count(samples=samples)
    require_positive(lipschitz=lipschitz, loss_bound=loss_bound, scale_constant=scale_constant)
    return math.e * loss_bound / (4 * scale_constant * math.sqrt(samples) * lipschitz)


def log_inflated_size(
    *,
    samples: float,
    lipschitz: float,
    loss_bound: float,
    log_covering: LogCovering,
    scale_constant: float = 1.0,
) -> float:
    """Return the log size of a sample once each point is replaced by a cover of its threat.

    ``log N + log_covering(s)``, with s the `inflation_scale`. For a ball of radius Delta that is
    ``log N + d log(1 + 8 c sqrt(N) L Delta / (e b))``. N counts the points of all tasks together.

    >>> ball = ball_covering(dimension=20, radius=0.001)
    >>> round(log_inflated_size(samples=100, lipschitz=1, loss_bound=1, log_covering=ball), 2)
    5.19
    """
    scale = inflation_scale(
        samples=samples, lipschitz=lipschitz, loss_bound=loss_bound, scale_constant=scale_constant
    )
    log_covering_number = log_covering(scale)
    require_non_negative(log_covering_number=log_covering_number)
    return math.log(samples) + log_covering_number


def log_inflated_size_printed(
    *,
    samples: float,
    dimension: int,
    radius: float,
    lipschitz: float,
    loss_bound: float,
    scale_constant: float = 1.0,
    checked: bool = True,
) -> float:
    """Return the log inflated size for a ball by the informal remark in MTRL's section 3.

    ``log N + d log(3 Delta / s) = log N + d log(12 c sqrt(N) L Delta / (e b))``.

    It counts a cover only while ``s <= Delta``. For a weaker attack it can give fewer points than
    the sample began with; ``checked=False`` shows that value. `log_inflated_size` always holds.
    """
    require_count(dimension=dimension)
    require_positive(radius=radius)
    scale = inflation_scale(
        samples=samples, lipschitz=lipschitz, loss_bound=loss_bound, scale_constant=scale_constant
    )
    require(not checked or scale <= radius, "cover scale <= radius", scale=scale, radius=radius)
    return math.log(samples) + dimension * (math.log(3 * radius) - math.log(scale))
