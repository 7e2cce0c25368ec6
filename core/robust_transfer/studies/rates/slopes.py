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

Verdict = Literal[
    "matches",
    "faster than the bound",
    "within the bound",
    "contradicts",
    "inconclusive",
    "misses, as a control should",
]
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


def ratio_replicates(top: Floats, bottom: Floats) -> Floats:
    """Values whose mean is the ratio of the two means, with that ratio's standard error.

    This is the delta method. A mean of each replicate's own ratio would have heavy tails.
    """
    scale = bottom.mean(axis=1, keepdims=True)
    ratio = top.mean(axis=1, keepdims=True) / scale
    return np.asarray(ratio + (top - ratio * bottom) / scale)


def judge(
    x: ArrayLike, y: ArrayLike, predicted: float | None, towards: Limit, tolerance: float
) -> Judgement:
    """A prediction is an upper bound's exponent, as x goes `towards` large or small values.

    The test is one-sided: only a worse slope counts against the bound. A curve may bend, as when
    it falls onto a floor, so the half of the grid nearest to that limit must not clearly fall on
    the other side of the bound.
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
        at_end = _verdict(end, predicted, towards, tolerance) if end else "inconclusive"
        if at_end not in (verdict, "inconclusive", "within the bound"):
            bend = f"the curve bends: its slope is {slope}, but {end} at the {towards} end"
            if "contradicts" in (verdict, at_end):
                return Judgement(slope, "inconclusive", f"{bend}, against {band}")
            return Judgement(slope, "within the bound", f"{bend}, and neither is worse than {band}")
    place = {
        "matches": f"lies within {band}",
        "faster than the bound": f"is better than {band}",
        "within the bound": f"is no worse than {band}",
        "contradicts": f"is worse than {band}",
        "inconclusive": f"may or may not be worse than {band}",
    }
    return Judgement(slope, verdict, f"the slope {slope} {place[verdict]}")


def as_control(found: Judgement) -> Judgement:
    """A control breaks one of the claim's conditions, to show that the study can see a miss."""
    if found.verdict == "contradicts":
        return Judgement(found.slope, "misses, as a control should", found.reason)
    reason = f"a control has to miss the prediction clearly, but {found.reason}"
    return Judgement(found.slope, "inconclusive", reason)


def _verdict(slope: Slope, predicted: float, towards: Limit, tolerance: float) -> Verdict:
    sign = 1 if towards == "large" else -1
    best, worst = sorted(sign * (end - predicted) for end in slope.interval)
    if best > tolerance:
        return "contradicts"
    if worst < -tolerance:
        return "faster than the bound"
    if worst > tolerance:
        return "inconclusive"
    return "matches" if best >= -tolerance else "within the bound"


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """A study is as good as its worst series. Controls that miss do not count against it."""
    found = set(verdicts)
    claims = found - {"misses, as a control should"} or found
    if "contradicts" in claims:
        return "contradicts"
    if "inconclusive" in claims:
        return "inconclusive"
    return claims.pop() if len(claims) == 1 else "within the bound"
