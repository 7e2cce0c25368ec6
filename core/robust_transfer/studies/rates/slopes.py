"""The slope of a log-log curve of means, its interval, and what it says of a predicted rate.

Replicates are the columns of a (points, replicates) array. A column shares one seed, so its entries
are correlated, and the bootstrap resamples whole columns.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from robust_transfer.theory.arrays import Floats
from robust_transfer.theory.estimate import mean_of

Verdict = Literal["matches", "faster than the bound", "contradicts", "inconclusive"]
Limit = Literal["large", "small"]
_DRAWS = 2000
_FEWEST_TO_BEND = 4


@dataclass(frozen=True)
class Slope:
    value: float
    interval: tuple[float, float]
    """95%."""

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.interval[0]:.2f} to {self.interval[1]:.2f})"


@dataclass(frozen=True)
class Judgement:
    slope: Slope | None
    verdict: Verdict
    reason: str


def log_slope(x: Floats, y: Floats) -> Floats:
    """By least squares along the first axis."""
    across = np.log(x) - np.log(x).mean(axis=0)
    return np.asarray((across * np.log(y)).sum(axis=0) / np.square(across).sum(axis=0))


def fit_slope(x: ArrayLike, y: ArrayLike) -> Slope | None:
    """`x` is (points, 1), or measured like `y`. None unless every mean is clearly positive.

    The interval is Student's, on the bootstrap's standard error: the percentile interval is too
    narrow for the handful of replicates that tracked runs allow.
    """
    xs, ys = np.broadcast_arrays(np.asarray(x, np.float64), np.asarray(y, np.float64))
    positive = all(mean_of(row).interval[0] > 0 for row in (*xs, *ys))
    if not positive or not np.ptp(np.log(xs.mean(axis=1))) > 1e-9:
        return None
    count = ys.shape[1]
    shares = np.random.default_rng(0).multinomial(count, [1 / count] * count, _DRAWS).T / count
    with np.errstate(invalid="ignore", divide="ignore"):
        draws = log_slope(xs @ shares, ys @ shares)
    error = float(draws[np.isfinite(draws)].std()) * math.sqrt(count / (count - 1))
    half = float(special.stdtrit(count - 1, 0.975)) * error
    value = float(log_slope(xs.mean(axis=1), ys.mean(axis=1)))
    return Slope(value, (value - half, value + half))


def judge(
    x: ArrayLike, y: ArrayLike, predicted: float | None, towards: Limit, tolerance: float
) -> Judgement:
    """A prediction is an upper bound's exponent, as x goes `towards` large or small values.

    A curve may bend, as when it falls onto a floor. So a verdict stands only if the half of the
    grid nearest to that limit does not clearly give another.
    """
    xs, ys = np.broadcast_arrays(np.asarray(x, np.float64), np.asarray(y, np.float64))
    slope = fit_slope(xs, ys)
    if slope is None:
        reason = (
            "there is no slope: the axis must vary, and each mean's interval must lie above zero, "
            "which often takes 10 replicates or more"
        )
        return Judgement(None, "inconclusive", reason)
    if predicted is None:
        reason = f"the slope is {slope}, and neither study.slope nor a bound predicts one"
        return Judgement(slope, "inconclusive", reason)
    verdict = _verdict(slope, predicted, towards, tolerance)
    band = f"the predicted {predicted:.2f} ± {tolerance:g}"
    if verdict != "inconclusive" and len(ys) >= _FEWEST_TO_BEND:
        order = xs.mean(axis=1).argsort()[:: 1 if towards == "large" else -1]
        half = order[len(order) // 2 :]
        end = fit_slope(xs[half], ys[half])
        if end and _verdict(end, predicted, towards, tolerance) not in (verdict, "inconclusive"):
            reason = f"the curve bends: its slope is {slope}, but {end} at the {towards} end"
            return Judgement(slope, "inconclusive", f"{reason}, against {band}")
    place = {
        "matches": f"lies within {band}",
        "faster than the bound": f"is better than {band}",
        "contradicts": f"is worse than {band}",
        "inconclusive": f"is neither inside nor outside {band}",
    }
    return Judgement(slope, verdict, f"the slope {slope} {place[verdict]}")


def _verdict(slope: Slope, predicted: float, towards: Limit, tolerance: float) -> Verdict:
    sign = 1 if towards == "large" else -1
    best, worst = sorted(sign * (end - predicted) for end in slope.interval)
    if best > tolerance:
        return "contradicts"
    if worst < -tolerance:
        return "faster than the bound"
    return "matches" if -tolerance <= best and worst <= tolerance else "inconclusive"


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """A study matches only if all of its series do."""
    found = set(verdicts)
    ranked: tuple[Verdict, ...] = ("contradicts", "inconclusive", "faster than the bound")
    return next((verdict for verdict in ranked if verdict in found), "matches")
