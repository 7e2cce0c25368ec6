"""Extrapolating a learning curve with the papers' two rates. It is an estimate, not a bound.

Both papers give excess risks that fall as 1/sqrt(n) in general, and as 1/n when the loss is smooth
and the best risk is small. Each rate is fitted as ``floor + scale * n ** -rate``, with neither
number negative. A few sizes can seldom tell the two apart, so the forecast is their mean, and its
interval covers both.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # it loads `optimize`, which is slow to import, on first use
from numpy.typing import ArrayLike, NDArray

RATES = (0.5, 1.0)
Array = NDArray[np.float64]
_RESAMPLES = 500


@dataclass(frozen=True, eq=False)
class LearningCurve:
    fitted: Array
    """(rates, 2): each rate's floor and scale."""
    resampled: Array
    """(resamples, rates, 2): the same, for bootstrap samples of the measurements."""

    @property
    def floor(self) -> float:
        """The forecast's limit as the size grows."""
        return float(self.fitted[:, 0].mean())

    def at(self, sizes: ArrayLike) -> Array:
        return np.asarray(_values(self.fitted, sizes).mean(axis=0))

    def interval(self, sizes: ArrayLike) -> Array:
        """(2, sizes): the range that holds the middle 90% of each rate's resampled curves."""
        low, high = np.quantile(_values(self.resampled, sizes), (0.05, 0.95), axis=0)
        return np.stack([low.min(axis=0), high.max(axis=0)])


def _values(coefficients: Array, sizes: ArrayLike) -> Array:
    powers = np.atleast_1d(np.asarray(sizes, float)) ** -np.array(RATES)[:, None]
    return coefficients[..., :1] + coefficients[..., 1:] * powers


def fit_curve(sizes: ArrayLike, errors: Array) -> LearningCurve:
    """`errors` is (tasks, repeats, sizes). The bootstrap draws tasks, then repeats within them.

    >>> errors = np.array([[[0.1 + 2 / n for n in (10, 20, 40)]]])
    >>> fit_curve([10, 20, 40], errors).fitted[1].round(3).tolist()
    [0.1, 2.0]
    """
    tasks, repeats, _ = errors.shape
    random = np.random.default_rng(0)
    chosen = random.integers(tasks, size=(_RESAMPLES, tasks, 1))
    within = random.integers(repeats, size=(_RESAMPLES, tasks, repeats))
    means = errors[chosen, within].mean(axis=(1, 2))
    at = np.asarray(sizes, float)
    resampled = np.stack([_fit(at, each) for each in means])
    return LearningCurve(_fit(at, errors.mean(axis=(0, 1))), resampled)


def _fit(sizes: Array, means: Array) -> Array:
    """Large sizes count most: they are the least noisy, and the rates are asymptotic."""
    weights = np.sqrt(sizes / sizes.max())
    designs = (np.stack([weights, weights * sizes**-rate], axis=1) for rate in RATES)
    return np.stack([scipy.optimize.nnls(design, weights * means)[0] for design in designs])
