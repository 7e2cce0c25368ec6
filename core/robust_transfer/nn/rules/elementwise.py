"""Every bound on an activation function, derived from three facts about its curve."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from robust_transfer.nn.box import Box
from robust_transfer.nn.relaxations import Lines, Step
from robust_transfer.nn.rules.base import LayerRule

GRID = 24  # equal parts of an input's range, at whose ends the curve is measured


@dataclass(frozen=True)
class Curve:
    """Three facts about a continuous activation function f, from which all its bounds follow."""

    slope: float
    """An upper bound on |f′|."""
    curvature: float = math.inf
    """An upper bound on |f″| away from the breaks. It makes the linear bounds much tighter."""
    breaks: tuple[float, ...] | None = None
    """Every kink, and every point where f turns from falling to rising or back.

    None says that they are not known, or too many. Then `curvature` must hold everywhere.
    """


class ElementwiseRule(LayerRule):
    """The rule for a layer that applies one function to each entry. A subclass defines `curve`."""

    def curve(self, layer: Any) -> Curve:
        """The facts about this layer's function."""
        raise NotImplementedError

    def interval(self, layer: Any, box: Box) -> Box:
        """The function's range over the box."""
        # The copy protects the clean values of other branches from a layer that works in place.
        clean = layer(box.clean.clone() if getattr(layer, "inplace", False) else box.clean)
        breaks = self.curve(layer).breaks
        if breaks is None:
            return Box.between(clean, *self._extremes(layer, box, torch.zeros_like(clean)))
        points = [box.lower, box.upper, *_inside(breaks, box)]
        values = layer(torch.stack(points).flatten(0, 1)).unflatten(0, (len(points), -1))
        return Box.between(clean, values.amin(dim=0), values.amax(dim=0))

    def relax(self, layer: Any, box: Box) -> list[Step]:
        """Two parallel lines with the chord's slope."""
        lower, upper, steepest = box.lower, box.upper, self.curve(layer).slope
        chord = (layer(box.upper) - layer(box.lower)) / (upper - lower)
        slope = chord.where(upper > lower, 0.0).clamp(-steepest, steepest)
        least, most = self._extremes(layer, box, slope)
        at_clean = layer(box.clean.clone()) - slope * box.clean
        return [Lines(slope, least - at_clean, slope, most - at_clean, box.clean)]

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float:
        """The curve's `slope`."""
        return self.curve(layer).slope

    def _extremes(self, layer: Any, box: Box, slope: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on f(z) − slope · z over the box: its extremes on a grid, and what lies between.

        Between neighbours at a distance h, a function leaves their range by at most h / 2 times
        its slope, and by at most h² / 8 times its curvature.
        """
        curve, lower, upper = self.curve(layer), box.lower, box.upper
        step = (upper - lower) / GRID
        least = most = layer(box.lower) - slope * lower
        grid = (lower + index * step for index in range(1, GRID) if curve.curvature)
        for point in chain(grid, [upper], _inside(curve.breaks or (), box)):
            value = layer(point.clone()) - slope * point
            least, most = least.minimum(value), most.maximum(value)
        between = (curve.slope + slope.abs()) * step / 2
        if curve.curvature < math.inf:
            between = between.minimum(curve.curvature * step.square() / 8)
        return least - between, most + between


def _inside(points: tuple[float, ...], box: Box) -> list[Tensor]:
    """For each point, the nearest value in the box."""
    return [box.lower.clamp(min=point).minimum(box.upper) for point in points]
