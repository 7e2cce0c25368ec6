"""Backward linear bounds, tightened step by step for the rows that are still open."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Enclosed, Projectable, Threat
from robust_transfer.errors import require
from robust_transfer.nn.cost import Footprint, chunks
from robust_transfer.nn.crown import Relaxation, unsupported_layers
from robust_transfer.nn.interval import flat

STORED_VALUES = 2**22  # hidden units, over all rows, that are relaxed at one time
FAR = 50  # a factor that neither a bound nor a budget makes up
PROBE_STEPS = (1.0, 0.5, 0.25, 0.25, 0.125)


@dataclass(frozen=True)
class Crown:
    """Bound each activation by two lines, and follow the lines back to the input."""

    steps: int = 30
    """Gradient steps on the lower lines' slopes, for each bound that is still open."""
    budget: float = 2e10
    """Multiply-adds that each stage may spend on one row."""

    every_row = True

    def __post_init__(self) -> None:
        require(self.steps >= 0, "steps cannot be negative.")
        require(self.budget > 0, "budget must be positive.")

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        if unknown := unsupported_layers(model):
            return f"it has no rule for the layer {', '.join(unknown)}"
        return isinstance(threat, Enclosed) or "the threat has no enclosing box"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        size = Footprint.of(problem.model, problem.x)
        if size.work * problem.enough.shape[1] > self.budget:
            return torch.full_like(problem.enough, -torch.inf)
        parts = chunks(len(problem.x), size.values, STORED_VALUES)
        return torch.cat([self._bounds(problem.select(part), size.work) for part in parts])

    def _bounds(self, problem: CertifyProblem, work: int) -> Tensor:
        rough = Relaxation.of(problem.model, problem.x, problem.threat)
        lower = rough.lower_bounds(problem.specification)
        settled = (lower > problem.enough).all(dim=1)
        rows = (~settled & ~self._out_of_reach(problem, rough, lower)).nonzero()[:, 0]
        del rough
        if len(rows):
            rows = rows[~_refuted(problem.select(rows))]
        if len(rows):
            lower[rows] = self._tightened(problem.select(rows), lower[rows], work)
        return lower

    def _out_of_reach(self, problem: CertifyProblem, rough: Relaxation, lower: Tensor) -> Tensor:
        """Rows whose bounds are far off, in a network of which the budget can tighten little."""
        clean = (problem.specification @ flat(rough.box.clean)[..., None])[..., 0]
        far = (clean - lower > FAR * (clean - problem.enough)).any(dim=1)
        return far & (rough.unstable_units() * rough.work > FAR * self.budget)

    def _tightened(self, problem: CertifyProblem, lower: Tensor, work: int) -> Tensor:
        relaxation = Relaxation.of(problem.model, problem.x, problem.threat, self.budget)
        lower = lower.fmax(relaxation.lower_bounds(problem.specification))
        enough, waiting = problem.enough, ~(lower > problem.enough)
        turns = self.budget / (2 * work * self.steps) if self.steps else 0
        # The hardest bound goes first: if it fails, the row's others are of no use.
        for _ in range(math.floor(min(turns, lower.shape[1]))):
            rows = waiting.any(dim=1).nonzero()[:, 0]
            if not len(rows):
                break
            at = (rows, (enough - lower).where(waiting, -torch.inf)[rows].argmax(dim=1))
            part = relaxation.select(rows)
            found = part.optimised(problem.specification[at], enough[at], self.steps)
            lower[at], waiting[at] = lower[at].fmax(found), False
            waiting[rows[~(lower[at] > enough[at]) & enough[at].isfinite()]] = False
        return lower


def _refuted(problem: CertifyProblem) -> Tensor:
    """Rows on which a short search finds a point that no valid bound could settle."""
    x, threat = problem.x, problem.threat
    goal = problem.enough.where(problem.enough < torch.inf, -torch.inf)
    refuted = torch.zeros_like(goal[:, 0], dtype=torch.bool)
    if not goal.isfinite().any():
        return refuted
    point = x
    for length in (*PROBE_STEPS, None):
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            outputs = flat(problem.model(point.clone()))
            room = ((problem.specification @ outputs[..., None])[..., 0] - goal).amin(dim=1)
            refuted |= ~(room > 0)
            if length is None or refuted.all():
                break
            (slope,) = torch.autograd.grad(-room.sum(), point, materialize_grads=True)
        point, slope = point.detach(), slope.nan_to_num(0.0)
        if isinstance(threat, Projectable):
            point = threat.project(x, point + length * threat.ascent(point, slope))
        elif isinstance(threat, Enclosed):  # the bounds cover the whole box, allowed or not
            low, high = threat.enclosure(x)
            point = (point + length * (high - low) * slope.sign()).clamp(low, high)
    return refuted


OFFERS = {"crown": Crown}
