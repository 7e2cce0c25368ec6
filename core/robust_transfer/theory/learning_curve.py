"""Extrapolating a learning curve with the papers' two rates. It is an estimate, not a bound.

Both papers give excess risks that fall as 1/sqrt(n) in general, and as 1/n when the loss is smooth
and the best risk is small. Those rates set in only once n is large beside the model's capacity, so
the curves here are ``floor + scale * (n + delay) ** -rate``, with no number negative.

A few noisy sizes cannot settle the rate or the delay. So each bootstrap sample of the measurements
gets the curve that fits it best, and the forecast is the mean of those curves.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy  # it loads `optimize`, which is slow to import, on first use
from numpy.typing import ArrayLike, NDArray

RATES = (0.5, 1.0)
Array = NDArray[np.float64]
_DELAYS = (0.0, 0.25, 0.5)
"""As shares of the largest size."""
_RESAMPLES = 300


@dataclass(frozen=True, eq=False)
class LearningCurve:
    """Each field has one entry for each bootstrap sample."""

    floors: Array
    scales: Array
    delays: Array
    rates: Array

    def at(self, sizes: ArrayLike) -> Array:
        return np.asarray(self._values(sizes).mean(axis=1))

    def interval(self, sizes: ArrayLike) -> Array:
        """(2, sizes): the middle 90% of the curves."""
        return np.asarray(np.quantile(self._values(sizes), (0.05, 0.95), axis=1))

    def _values(self, sizes: ArrayLike) -> Array:
        column = np.asarray(sizes, float).reshape(-1, 1)
        return np.asarray(self.floors + self.scales * (column + self.delays) ** -self.rates)


def fit_curve(sizes: ArrayLike, errors: Array) -> LearningCurve:
    """`errors` is (tasks, repeats, sizes). The bootstrap draws tasks, then repeats within them.

    >>> errors = np.array([[[0.1 + 2 / n for n in (10, 20, 40)]]])
    >>> fit_curve([10, 20, 40], errors).at(200).round(3).tolist()
    [0.11]
    """
    tasks, repeats, _ = errors.shape
    random = np.random.default_rng(0)
    chosen = random.integers(tasks, size=(_RESAMPLES, tasks, 1))
    within = random.integers(repeats, size=(_RESAMPLES, tasks, repeats))
    means = errors[chosen, within].mean(axis=(1, 2))
    return LearningCurve(*np.array([_best(np.asarray(sizes, float), each) for each in means]).T)


def _best(sizes: Array, means: Array) -> tuple[float, ...]:
    """Least squares, in which large sizes count most: the rates are asymptotic."""
    weights, fits = sizes / sizes.max(), []
    for rate, delay in product(RATES, sizes.max() * np.array(_DELAYS)):
        design = np.stack([weights, weights * (sizes + delay) ** -rate], axis=1)
        (floor, scale), residual = scipy.optimize.nnls(design, weights * means)
        fits.append((residual, floor, scale, delay, rate))
    return tuple(min(fits)[1:])
