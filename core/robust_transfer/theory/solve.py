"""How many samples a bound needs before it reaches a given value."""

from collections.abc import Callable
from typing import SupportsFloat

from robust_transfer.theory.conditions import (
    ConditionViolated,
    require,
    require_count,
    require_finite,
)

LARGEST_SAMPLE_SIZE = 10**30


def smallest_sample_size(
    *,
    bound: Callable[[int], SupportsFloat],
    target: float,
    minimum: int = 1,
    maximum: int = LARGEST_SAMPLE_SIZE,
) -> int | None:
    """Return the least n in [minimum, maximum] with ``bound(n) <= target``, or None.

    Once it has reached the target, the bound must stay there as n grows. A size at which it raises
    `ConditionViolated` has not reached it; if that happens at every size tried, the last error is
    raised, since more samples are then not what is lacking.

    >>> smallest_sample_size(bound=lambda samples: samples**-0.5, target=0.125)
    64
    """
    require_finite(target=target)
    require_count(minimum=minimum)
    require(minimum <= maximum, "minimum <= maximum", minimum=minimum, maximum=maximum)
    outcomes: list[ConditionViolated | None] = []

    def reaches(samples: int) -> bool:
        try:
            value = float(bound(samples))
        except ConditionViolated as violation:
            outcomes.append(violation)
            return False
        outcomes.append(None)
        return value <= target

    low, high = int(minimum) - 1, int(minimum)
    while not reaches(high):
        if high >= int(maximum):
            if outcomes[-1] is not None and None not in outcomes:
                raise outcomes[-1]
            return None
        low, high = high, min(2 * high, int(maximum))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return high
