"""Tests on counts of votes that stay valid when sampling stops as soon as they are passed.

The counts are examined at a fixed series of sample sizes, and each look spends a share of alpha.
By the union bound all looks are right at once, so any rule for stopping is allowed.
"""

from typing import Any

import numpy as np
import scipy  # it loads `special`, which is slow to import, on first use
from numpy.typing import ArrayLike, NDArray

FIRST_LOOK, GROWTH = 24, 1.5


def looks(limit: int, alpha: float) -> list[tuple[int, float]]:
    """Each sample size up to `limit`, with its share of alpha.

    The last gets half, so that the test is nearly as powerful as one of that fixed size.

    >>> looks(50, 0.04)
    [(24, 0.01), (36, 0.01), (50, 0.02)]
    """
    sizes, size = [], FIRST_LOOK
    while size < limit:
        sizes.append(size)
        size = int(size * GROWTH)
    early = [(size, alpha / 2 / len(sizes)) for size in sizes]
    return [*early, (limit, alpha / 2 if early else alpha)]


def share_lower(hits: ArrayLike, draws: int, level: float) -> NDArray[Any]:
    """Clopper and Pearson's lower bound on a probability, for each count of hits."""
    hits = np.asarray(hits, dtype=float)
    bound = scipy.special.betaincinv(np.maximum(hits, 1), draws - hits + 1, level)
    return np.where(hits > 0, bound, 0.0)


def leads(first: ArrayLike, second: ArrayLike, level: float) -> NDArray[Any]:
    """Whether the largest count of a multinomial draw shows that its class is the likeliest.

    A two-sided binomial test against the second largest suffices (Hung and Fithian, 2019).
    """
    first, second = np.asarray(first, dtype=np.int64), np.asarray(second, dtype=np.int64)
    passed: NDArray[Any] = 2 * scipy.special.bdtr(second, first + second, 0.5) <= level
    return passed
