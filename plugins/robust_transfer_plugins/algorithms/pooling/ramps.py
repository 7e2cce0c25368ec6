"""Each column of a table as a few ramps, which rise from 0 to 1 between neighbouring knots.

Weights on the ramps give any piecewise linear function of the column (Gorishniy et al., 2022).
A value that many rows share, such as 0 or a step of a rating scale, gets a flat zone as wide as
the threat. No allowed change then moves the ramps of a row that holds this value.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robust_transfer.nn import Normalize
from robust_transfer.nn.affine import linear_layer

_ALL_RAMPS, _RAMPS_A_COLUMN, _ROWS_A_RAMP = 192, 16, 30
_HEAD_WEIGHTS = 20_000
"""Each class has a weight for each ramp, so a task with over a hundred classes gets fewer."""
_COMMON_SHARE = 0.02
_FLAT = 1.02
"""The half-width of a flat zone, in budgets. The excess leaves room for rounding."""
_BEYOND = 2.0
"""How many standard deviations the outermost ramps reach beyond the rows."""


@dataclass(frozen=True, eq=False)
class Ramps:
    """All tensors but the first two have one entry a ramp. Those that can be moved come first."""

    mean: Tensor
    deviation: Tensor
    column: Tensor
    start: Tensor
    """Where the ramp begins, in standard deviations from the column's mean."""
    width: Tensor
    rise: Tensor
    """Weights under which a column's ramps add up to the standardised column, at its knots."""
    gentle_rise: Tensor
    """The same for a column whose tails have been drawn in."""
    movable: int
    """How many ramps belong to columns that the threat can change."""

    @classmethod
    def fitted(cls, x: Tensor, budgets: Tensor, outputs: int = 1) -> Self:
        """Ramps for rows x (rows, columns), whose columns can each change by its budget."""
        values = x.double().numpy()
        mean, deviation = values.mean(axis=0), values.std(axis=0)
        deviation[deviation <= 1e-7 * np.abs(mean)] = 1.0
        columns = [np.unique(column, return_counts=True) for column in values.T]
        many_valued = sum(len(levels) > 2 for levels, _ in columns)
        total = min(_ALL_RAMPS, _HEAD_WEIGHTS // outputs)
        count = min(_RAMPS_A_COLUMN, total // max(many_valued, 1), len(x) // _ROWS_A_RAMP)
        parts = []
        for index in np.argsort((budgets == 0).numpy(), kind="stable"):
            levels, counts = columns[index]
            levels = (levels - mean[index]) / deviation[index]
            knots, flat = _knots(levels, counts, float(budgets[index]) / deviation[index], count)
            rise, gentle = np.diff(knots), np.diff(2 * np.arcsinh(knots / 2))
            if len(levels) <= 2:  # standardising would inflate a rare category
                rise = gentle = np.ones(1)
            start, end = (knots + flat)[:-1], (knots - flat)[1:]
            parts.append(np.stack([np.full(len(rise), index), start, end - start, rise, gentle]))
        column, *rest = torch.from_numpy(np.concatenate(parts, axis=1))
        start, width, rise, gentle = (part.to(x.dtype) for part in rest)
        centre, spread = (torch.from_numpy(part).to(x.dtype) for part in (mean, deviation))
        movable = int((budgets[column.long()] > 0).sum())
        return cls(centre, spread, column.long(), start, width, rise, gentle, movable)

    def __len__(self) -> int:
        return len(self.column)

    def values(self, x: Tensor) -> Tensor:
        """(rows, ramps)."""
        standard = (x - self.mean) / self.deviation
        return standard[:, self.column].sub_(self.start).div_(self.width).clamp_(0, 1)

    def by_column(self, values: Tensor) -> Tensor:
        """Values (..., ramps), added up within each column."""
        total = values.new_zeros(*values.shape[:-1], len(self.mean))
        return total.index_add(-1, self.column, values)

    def module(self, origin: Tensor) -> nn.Sequential:
        """Layers that compute values(x) − origin, and that every certifier knows."""
        select = nn.functional.one_hot(self.column, len(self.mean)) / self.width[:, None]
        one = torch.ones(1)
        return nn.Sequential(
            _normalize(self.mean, self.deviation),
            linear_layer(select, -self.start / self.width),
            nn.ReLU(),
            _normalize(one, -one),
            nn.ReLU(),
            _normalize(1 - origin, -torch.ones_like(origin)),
        )


def _normalize(mean: Tensor, deviation: Tensor) -> Normalize:
    layer = Normalize(mean.shape)
    layer.mean.copy_(mean)
    layer.deviation.copy_(deviation)
    return layer


Array = NDArray[np.float64]


def _knots(
    levels: Array, counts: NDArray[np.intp], budget: float, ramps: int
) -> tuple[Array, Array]:
    """The knots of one standardised column, and the half-width of the flat zone at each."""
    if len(levels) == 1:  # the target may still have other values, such as a new category
        return levels + np.array([0.0, 1.0]), np.zeros(2)
    flat, ramps = _FLAT * budget, max(ramps, 1)
    apart = max(2.1 * budget, 1e-3)
    below = np.concatenate([[0], counts.cumsum()])
    nearby = below[levels.searchsorted(levels + apart)] - below[levels.searchsorted(levels - apart)]
    common = (counts >= max(_COMMON_SHARE * below[-1], 2)) & (2 * counts > nearby)
    most_common_first = np.argsort(-counts * common, kind="stable")[: common.sum()]
    zones = dict.fromkeys(levels[most_common_first[: 2 * ramps]], flat)
    # Quantiles crowd towards the ends, where rows are sparse and heavy tails bend most.
    shares = (1 - np.cos(np.linspace(0, np.pi, ramps + 1)[1:-1])) / 2
    inner = levels[below[1:].searchsorted(shares * below[-1])]
    for level in (levels[0], levels[-1], *inner):
        if all(abs(level - knot) >= (apart if half else apart / 2) for knot, half in zones.items()):
            zones[level] = 0.0
    if len(zones) == 1:  # the threat spans the whole column
        zones = {levels[0]: 0.0, levels[-1]: 0.0}
    knots, halves = np.array(sorted(zones.items())).T
    if len(levels) > 2:
        knots[0] -= _BEYOND * (knots[0] not in levels[common])
        knots[-1] += _BEYOND * (knots[-1] not in levels[common])
    return knots, halves
