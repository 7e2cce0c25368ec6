"""Backward linear bounds, tightened step by step for the rows that are still open."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Enclosed, Threat
from robust_transfer.errors import require
from robust_transfer.nn.cost import Footprint, chunks
from robust_transfer.nn.crown import Relaxation, unsupported_layers
from robust_transfer.nn.interval import flat
from robust_transfer_plugins.certifiers.branching.attack import descend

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
        if len(rows) and problem.enough[rows].isfinite().any():
            # A row that a short attack breaks cannot be proved.
            rows = rows[descend(problem.select(rows), problem.x[rows], PROBE_STEPS)[0] > 0]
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


OFFERS = {"crown": Crown}
