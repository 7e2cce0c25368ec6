"""What an estimator returns."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import scipy  # it loads `special`, which is slow to import, on first use
from numpy.typing import ArrayLike

Direction = Literal["up", "down", "either"]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]
    """95%, for sampling noise alone. It does not allow for the bias that `errs` names."""
    errs: Direction

    def scaled(self, factor: float) -> Self:
        low, high = self.interval
        return replace(self, value=self.value * factor, interval=(low * factor, high * factor))

    def at_least(self, floor: float) -> Self:
        """For a quantity that is known to be no smaller."""
        low, high = (max(end, floor) for end in self.interval)
        return replace(self, value=max(self.value, floor), interval=(low, high))


def mean_of(draws: ArrayLike, errs: Direction = "either") -> Estimate:
    """The mean of independent draws, with Student's interval."""
    values = np.asarray(draws, dtype=np.float64)
    mean, half = float(values.mean()), math.inf
    if len(values) > 1:
        quantile = float(scipy.special.stdtrit(len(values) - 1, 0.975))
        half = quantile * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, (mean - half, mean + half), errs)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """first − second, for estimates from independent rows."""
    value = first.value - second.value
    half = math.hypot(*((e.interval[1] - e.interval[0]) / 2 for e in (first, second)))
    return Estimate(value, (value - half, value + half), "either")


def largest_of(draws: ArrayLike) -> Estimate:
    """The largest value seen. The supremum may be anywhere above it."""
    value = float(np.max(draws))
    return Estimate(value, (value, math.inf), "down")


def resampled(value: float, replicates: ArrayLike, errs: Direction) -> Estimate:
    """A value with the percentile interval of its bootstrap replicates, widened to hold it."""
    low, high = np.quantile(np.asarray(replicates), [0.025, 0.975], method="nearest")
    return Estimate(value, (min(float(low), value), max(float(high), value)), errs)
