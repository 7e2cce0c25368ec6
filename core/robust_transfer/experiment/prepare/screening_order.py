"""Finding rows that resemble their neighbours in the data, beyond what sorting explains.

Independent rows stay independent when a file is sorted by some of its columns. So the columns that
the file is sorted by are found first, and their effect on the others is taken out.
"""

from collections.abc import Collection

import numpy as np

from robust_transfer.experiment.prepare.screening_patterns import FEWEST_ROWS, Array, Sample, unit

SERIAL_CORRELATION = 0.3
_MOST_KEYS = 30
_MOST_CLASSES = 10
_MOST_BREAKS = 4
_KNOTS = 8


def serial_correlation(
    sample: Sample, *, pooled: bool, times: Collection[int] = ()
) -> tuple[str | int, float] | None:
    """The label or feature in which neighbouring rows agree most, if they agree suspiciously.

    Features are compared within their class. With `pooled`, for images, they are judged together.
    Sorting by one of the features in `times` does not excuse a correlation.
    """
    pairs, y = sample.neighbours, sample.y
    if len(pairs) < FEWEST_ROWS:
        return None

    def lagged(values: Array) -> Array:
        return np.asarray((unit(values[pairs]) * unit(values[pairs + 1])).sum(axis=0))

    x, label = sample.x.astype(np.float64) if pooled else _ranks(sample.x), _ranks(y[:, None])
    # Rows are also sorted by whether the label has its usual value, such as a count of zero.
    values, counts = np.unique(y, return_counts=True)
    labels = np.hstack([y[:, None] == values[counts.argmax()], label])
    columns = labels if pooled else np.hstack([x, labels])
    keys = _sort_keys(columns, times)
    trends = np.hstack([np.ones((len(y), 1)), *(_bumps(columns[:, key]) for key in keys)])
    found: dict[str | int, float] = {}
    if sample.has_classes:
        classes = np.argsort(-np.bincount(y), kind="stable")[:_MOST_CLASSES]
        label = (y[:, None] == classes).astype(np.float64)
    # A few rare values side by side would look like a strong correlation.
    common_labels = _unusual(label) >= FEWEST_ROWS / (1 if sample.has_classes else 2)
    if columns.shape[1] - 1 not in keys and not sample.sorted_by_class and common_labels.any():
        found["the label"] = lagged(_residuals(label[:, common_labels], trends)).mean()
    common = _unusual(sample.x) >= FEWEST_ROWS
    if not pooled:
        common[[key for key in keys if key < len(common)]] = False
    if sample.has_classes:
        for name in np.unique(y):
            x[y == name] -= x[y == name].mean(axis=0)
            trends[y == name] -= trends[y == name].mean(axis=0)
    if common.any():
        correlations = np.where(common, lagged(_residuals(x, trends)), 0)
        if pooled:
            found["their inputs"] = correlations[common].mean()
        else:
            found[int(correlations.argmax())] = correlations.max()
    threshold = max(SERIAL_CORRELATION, 5 / np.sqrt(len(pairs)))
    return next(((what, float(r)) for what, r in found.items() if r > threshold), None)


def _sort_keys(columns: Array, times: Collection[int]) -> list[int]:
    """The columns that the rows are sorted by: the first, then those that break its ties."""
    steps = np.diff(columns, axis=0)
    # How often two rows differ in each column, were they in no order.
    differing = (columns != np.random.default_rng(0).permutation(columns)).mean(axis=0)
    keys: list[int] = []
    while len(keys) < _MOST_KEYS:
        rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
        # A few steps may go the wrong way, as where sorted parts were joined or gaps filled in.
        ordered = np.minimum(rises, falls) <= np.minimum(1 + (rises + falls) // 20, _MOST_BREAKS)
        ordered &= rises + falls > 0
        ordered &= len(steps) * differing >= FEWEST_ROWS / 2
        if not keys and ordered[list(times)].any():
            break
        ordered[list(times)] = False
        if not ordered.any():
            break
        keys.append(int(np.where(ordered, rises + falls, np.inf).argmin()))
        steps = steps[steps[:, keys[-1]] == 0]
    return keys


def _bumps(key: Array) -> Array:
    """A basis of the piecewise linear functions of a column: (rows, knots)."""
    knots = np.unique(np.quantile(key, np.linspace(0, 1, _KNOTS)))
    return np.stack([np.interp(key, knots, height) for height in np.eye(len(knots))], axis=1)


def _residuals(values: Array, trends: Array) -> Array:
    """What the trends leave unexplained. Rounding alone counts as nothing left."""
    left = values - trends @ (np.linalg.pinv(trends, 1e-9) @ values)
    return np.asarray(left * (left.std(axis=0) > 1e-6 * values.std(axis=0) + 1e-9))


def _unusual(values: Array) -> Array:
    return np.asarray((values != np.median(values, axis=0)).sum(axis=0))


def _ranks(values: Array) -> Array:
    import pandas as pd  # slow to import

    return np.array(pd.DataFrame(values).rank(), dtype=np.float64)
