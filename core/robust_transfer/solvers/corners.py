"""Predicting the kinks of a box's worst-case loss that a Newton step would cross.

Each weight has a corner at zero. A step that knows only the curvature where it starts shoots past
them, and the line search then cuts the whole step short. Taking the corners that the step would
meet into its model costs a small factorisation, but no pass over the rows.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_transfer.solvers.problem import Problem
from robust_transfer.solvers.smoothing import Multipliers, Point


class Corners:
    """For a model with one output. A corner's side is -1 or 1, or 0 within its smoothed part."""

    def __init__(
        self, problem: Problem, point: Point, anchors: Multipliers, softness: Multipliers
    ) -> None:
        region, (table, index, _) = problem.region, problem.sides
        factors = point.slopes * problem.weights[..., None]
        spread = factors.new_zeros(*index.shape[:2], 2).scatter_(2, index, factors)
        self.problem, self.v, self.anchor = problem, point.v, anchors.region
        self.gain = table * region.radii / softness.region
        self.weight = table * region.radii * region.totals(spread)
        self.target = self._target(point.v)
        self.first = self.sides = _side(self.target)

    def met_by(self, direction: Tensor) -> tuple[Tensor, Tensor] | None:
        """What to add to the Hessian and the gradient. None if the last call foresaw it all."""
        reached = _side(self._target(self.v + direction))
        reached = reached.where(reached * self.sides >= 0, 0.0)  # stop at a corner before passing
        if torch.equal(reached, self.sides):
            return None
        self.sides, problem = reached, self.problem
        moved = self.target.where(reached == 0, reached) - self.target.clamp(-1, 1)
        slope = pad((self.weight * moved).sum(dim=1, keepdim=True), (0, 1))
        bend = (self.weight * self.gain * (self.first.abs() - reached.abs())).sum(dim=1)
        bend = pad(bend, (0, 1)).diag_embed()
        if problem.mixing is not None or problem.auxiliary is not None:
            bend = problem.pulled_back(problem.pulled_back(bend[:, :, None]).mT[:, :, None])
        return bend, problem.pulled_back(slope)

    def _target(self, v: Tensor) -> Tensor:
        return self.anchor + self.gain * self.problem.model(v)[..., :-1]


def _side(target: Tensor) -> Tensor:
    return target.clamp(-1, 1).trunc()
