"""Statistics that find a leaked label and clustered rows.

Each needs a pattern that is both strong and far beyond chance, so independent rows pass quietly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LEAK_CORRELATION = 0.94
LEAK_IMPURITY = 0.08
CLUSTER_GAP = 3
FEWEST_ROWS = 20


@dataclass(frozen=True, eq=False)
class Sample:
    x: Array
    """(rows, features)."""
    y: Array
    has_classes: bool
    neighbours: Array
    """Each i for which the rows i and i + 1 are next to each other in the data."""
    sorted_by_class: bool


def leaking_feature(sample: Sample, categories: Sequence[int]) -> tuple[int, str] | None:
    """A feature that gives the label away, and the evidence."""
    if len(sample.y) < FEWEST_ROWS:
        return None
    if not sample.has_classes:
        correlations = unit(sample.y[:, None])[:, 0] @ unit(sample.x)
        best = int(np.abs(correlations).argmax())
        strong = abs(correlations[best]) >= LEAK_CORRELATION
        return (best, f"correlation {correlations[best]:.3f}") if strong else None

    # Sorted by a leaking feature, the class hardly ever changes. Shuffling breaks ties fairly.
    order = np.random.default_rng(0).permutation(len(sample.y))
    x, y = sample.x[order], sample.y[order]
    classes, counts = np.unique(y, return_counts=True)
    unavoidable = len(classes) - 1
    by_chance = len(y) - (counts**2).sum() / len(y) - unavoidable
    if by_chance < 0.75 * FEWEST_ROWS:
        return None
    changes = np.count_nonzero(np.diff(y[x.argsort(axis=0, kind="stable")], axis=0), axis=0)
    if changes.min() - unavoidable <= LEAK_IMPURITY * by_chance:
        return int(changes.argmin()), "it alone separates the classes"

    # A one-hot copy of the label gives away one class in each of its columns.
    if categories and (counts >= 10).any():
        members = y[:, None] == classes[counts >= 10]
        agreement = (unit(members).T @ unit(x[:, list(categories)])).max(axis=0)
        if agreement.max() >= LEAK_CORRELATION:
            return categories[int(agreement.argmax())], "it marks one class"
    return None


def clustered_share(sample: Sample) -> float | None:
    """The share of rows whose few nearest rows are far nearer than the rest, if most are so.

    It finds repeated measurements in shuffled rows. Classes are not clusters in this sense.
    """
    step = -(-len(sample.y) // 1000)
    x, first = np.unique(sample.x[::step, :: -(-sample.x.shape[1] // 256)], True, axis=0)
    y = sample.y[::step][first]
    # Discrete features, and few features, leave gaps between independent rows too.
    x = x[:, np.count_nonzero(np.diff(np.sort(x, axis=0), axis=0), axis=0) >= 10]
    if (x % 1 == 0).all():  # on a grid of whole numbers, rows also meet by chance
        x, first = np.unique(x, True, axis=0)
        y = y[first]
    if len(x) < 2 * FEWEST_ROWS or x.shape[1] < 3:
        return None
    x = unit(x)
    lengths = (x**2).sum(axis=1)
    squares = np.maximum(lengths[:, None] + lengths - 2 * x @ x.T, 0)
    if sample.has_classes:
        squares[y[:, None] != y] = np.nan
    distances = np.sqrt(np.sort(squares, axis=1)[:, 1 : len(x) // 5])
    gaps = distances[:, 1:] > CLUSTER_GAP * distances[:, :-1]
    if x.shape[1] >= 8:  # then a smaller gap is as telling, if several rows lie before it
        nearer = np.arange(1, min(gaps.shape[1], len(x) // 20, 30) + 1)
        least = np.maximum(np.exp(2 / nearer), 1.3)
        gaps[:, nearer - 1] |= distances[:, nearer] > least * distances[:, nearer - 1]
    share = float(gaps.any(axis=1).mean())
    return share if share > 0.6 else None


def unit(values: Array) -> Array:
    """Columns with mean 0 and length 1, whose dot products are correlations."""
    centred = values - values.mean(axis=0, dtype=np.float64)
    lengths = np.linalg.norm(centred, axis=0)
    return np.asarray(centred / np.where(lengths > 0, lengths, 1))
