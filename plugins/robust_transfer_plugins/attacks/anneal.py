"""Gradient ascent whose steps start as long as the threat's set is wide, and shrink to zero.

Long steps cross the small local maxima of a robust network's loss, and short ones converge. A
search may also start in a wider ball that narrows to eps, as l1-APGD does (Croce and Hein, 2021).
Errors are easier to find in the wider ball, and they lead towards errors within the threat.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.gradient import Best, best_so_far, needs_projection, slope_of
from robust_transfer_plugins.attacks.region import edge_point, norm_of, region_of, widened


@dataclass(frozen=True)
class Schedule:
    """Step t of n has length · (1 − t / n) ** power, in units that suit the norm."""

    steps: int
    length: float = 1.0
    power: float = 2.0
    wide: bool = False
    """Whether the first 60% of the steps are taken in a narrowing ball."""

    def share(self, step: int, norm: float | None) -> float:
        """The step's length as a share of the radius."""
        unit = {math.inf: 2.0, 2.0: 4.0, 1.0: 2.0}.get(norm or 0, 1.0)
        return float(unit * self.length * (1 - step / self.steps) ** self.power)

    def width(self, step: int, norm: float | None) -> float:
        """The radius in which the step lands, as a multiple of eps."""
        extra = (5 if norm == 1 else 2) if self.wide and norm else 0
        return 1 + extra * max(0, 1 - (step + 1) / (0.6 * self.steps))


def restart_schedule(restart: int, steps: int) -> Schedule:
    """The schedule of a restart. Each kind is best on some networks, so they take turns."""
    kinds = [(0.5, 1, True), (1, 2, True), (1, 2, False)]
    return Schedule(steps, *kinds[restart % len(kinds)])


def anneal(
    problem: AttackProblem, point: Tensor, targets: Tensor | None, schedule: Schedule
) -> tuple[Best, Tensor]:
    """Climb from `point`, lowering each row's targeted margin, or else raising the problem's loss.

    Returns the allowed points with the highest loss, and the highest value of what was climbed.
    """
    threat, norm, steps = problem.threat, norm_of(problem.threat), schedule.steps
    region, best = region_of(threat, problem.x), Best(problem.x, in_place=True)
    peak, width = best.value, 1.0
    for step in range(steps + 1):
        leaf = point.detach().requires_grad_(step < steps)
        if targets is None:
            value = climbed = problem.loss(leaf)
        else:
            outputs = problem.outputs(leaf)
            margins = problem.scoring.margins(outputs, problem.y)
            climbed = -margins.gather(1, targets[:, None])[:, 0]
            value = -margins.detach().amin(dim=1)
            if not problem.seeks_errors:
                value = problem.scoring.losses(outputs.detach(), problem.y)
        if width == 1:
            best.offer(point, value.detach())
            peak = peak.fmax(climbed.detach())
        if step < steps:
            width = schedule.width(step, norm)
            within = region if width == 1 else region_of(widened(threat, width), problem.x)
            point = within.advance(point, slope_of(climbed, leaf), schedule.share(step, norm))
    return best, peak


@dataclass(frozen=True)
class Annealed:
    """Gradient ascent with shrinking steps, from random points. The attack of choice for l1.

    On an l1 ball it takes the sparse steps of l1-APGD (Croce and Hein, 2021), and projects onto
    the ball and the domain at once.
    """

    steps: int = 100
    """The number of gradient steps in each run."""
    restarts: int = 5
    """The total number of runs. Later ones aim at the nearest rival classes, or at each side of a
    regression."""

    example: ClassVar[dict[str, int]] = {"steps": 10, "restarts": 2}

    def __post_init__(self) -> None:
        require(self.steps > 0 and self.restarts > 0, "steps and restarts must be positive.")

    def supports(self, setting: AttackSetting) -> bool | str:
        return needs_projection(setting)

    def perturb(self, problem: AttackProblem) -> Tensor:
        best, settled = best_so_far(problem)
        # Both sides of a regression need a run, whichever the untargeted one would take.
        first_aimed = 0 if problem.scoring.kind == "regression" and self.restarts > 1 else 1
        for restart in range(self.restarts):
            (rows,) = (best.value <= settled).nonzero(as_tuple=True)
            if not len(rows):
                break
            part, targets = problem.select(rows), None
            if restart >= first_aimed:
                with torch.no_grad():
                    nearest = part.margins(part.x).argsort(dim=1)
                targets = nearest[:, (restart - first_aimed) % nearest.shape[1]]
            schedule = restart_schedule(restart, self.steps)
            if self.steps < 20:  # too few to spend most of them outside the set
                schedule = Schedule(self.steps)
            best.merge(rows, anneal(part, edge_point(part), targets, schedule)[0])
        return best.point


OFFERS = {"annealed": Annealed}
