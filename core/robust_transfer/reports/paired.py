"""The difference between two methods that were tested on the same rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
import scipy  # it loads `special`, which is slow to import, on first use
from numpy.typing import NDArray

Rows = NDArray[np.float64]


@dataclass(frozen=True)
class Difference:
    mean: float
    lower: float
    upper: float
    pairs: int
    """With one pair of runs the interval is about those two models; with more, the two methods."""


def paired_difference(
    test_sets: Sequence[Sequence[Rows]], delta: float, *, binary: bool
) -> Difference | None:
    """For each test set, the row-by-row differences of each pair of runs that shared it.

    The draw of the rows and the draw of the seeds each give a half-width, and these add in
    squares. Test sets may be cut from one pool, so more of them do not shrink the first.
    None when the differences are too few or not finite.
    """
    pairs = [differences for test_set in test_sets for differences in test_set]
    if not pairs or any(len(rows) < 2 or not np.isfinite(rows).all() for rows in pairs):
        return None
    means, weights = [float(rows.mean()) for rows in pairs], list(map(len, test_sets))
    centres, widths = zip(
        *(_over_rows(np.mean(test_set, axis=0), delta, binary) for test_set in test_sets),
        strict=True,
    )
    over_seeds = _student(stdev(means), len(means), delta) if len(means) > 1 else 0.0
    centre, width = fmean(centres, weights), math.hypot(fmean(widths, weights), over_seeds)
    limit = 1.0 if binary else math.inf
    lower, upper = max(centre - width, -limit), min(centre + width, limit)
    return Difference(fmean(means), lower, upper, len(pairs))


def _over_rows(differences: Rows, delta: float, binary: bool) -> tuple[float, float]:
    """The centre and the half-width."""
    if not binary:
        deviation = float(differences.std(ddof=1))
        return float(differences.mean()), _student(deviation, len(differences), delta)
    # One more disagreement each way keeps the coverage when the real ones are few, or none.
    padded = np.append(differences, (-1.0, 1.0))
    width = scipy.special.ndtri(1 - delta / 2) * padded.std() / math.sqrt(len(padded))
    return float(padded.mean()), float(width)


def _student(deviation: float, count: int, delta: float) -> float:
    return float(scipy.special.stdtrit(count - 1, 1 - delta / 2)) * deviation / math.sqrt(count)
