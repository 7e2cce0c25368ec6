"""Auto-PGD (Croce and Hein, 2020): momentum, and a step that halves whenever progress stalls."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.gradient import Best, best_so_far, slope_of
from robust_transfer_plugins.attacks.region import by_row, norm_of, region_of


def checkpoints(steps: int) -> list[int]:
    """When to consider halving: after 22% of the steps, then ever sooner, down to every 6%."""
    marks, gap = [22], 22
    while marks[-1] + (gap := max(gap - 3, 6)) < 100:
        marks.append(marks[-1] + gap)
    return sorted({math.ceil(mark * steps / 100) for mark in marks})


def logit_spread(outputs: Tensor, targeted: bool) -> Tensor:
    """The denominator of the DLR loss: z₁ − z₃, or z₁ − (z₃ + z₄) / 2, with logits sorted.

    With too few classes for that it is 1, which leaves the margin itself.
    """
    needed = 4 if targeted else 3
    if outputs.shape[1] < needed:
        return torch.ones_like(outputs[:, 0])
    top = outputs.topk(needed, dim=1).values
    return top[:, 0] - top[:, 2:].mean(dim=1) + 1e-12


@dataclass(frozen=True)
class APGD:
    """Auto-PGD (Croce and Hein, 2020): gradient ascent that sets its own step size."""

    steps: int = 100
    """The number of gradient steps in each run."""
    loss: Literal["auto", "ce", "dlr", "targeted"] = "auto"
    """What to maximise: `ce` (cross-entropy), `dlr` or `targeted`. `auto` is the task's loss, or
    cross-entropy in a search for errors."""
    restarts: int = 1
    """The total number of runs. With `targeted`, it is the number for each rival class."""
    targets: int = 9
    """How many rival classes `targeted` tries, nearest first. Regression has two sides to try."""
    draws: int = 1
    """How many passes are averaged at each step. Raise it for a model with random outputs."""

    def __post_init__(self) -> None:
        require(
            min(self.steps, self.restarts, self.targets, self.draws) > 0,
            "steps, restarts, targets and draws must be positive.",
        )

    def supports(self, setting: AttackSetting) -> bool | str:
        searchable = norm_of(setting.threat) in (2, math.inf)
        return searchable or "it searches linf and l2 balls only (for l1, use 'annealed')"

    def perturb(self, problem: AttackProblem) -> Tensor:
        best, settled = best_so_far(problem)
        if self.draws > 1:  # one draw of a random model settles nothing
            best, settled = Best(problem.x), torch.full_like(settled, torch.inf)
        aims: list[Tensor | None] = [None]
        if self.loss == "targeted":
            with torch.no_grad():
                aims = list(problem.margins(problem.x).argsort(dim=1).T[: self.targets])
        for aim in aims * self.restarts:
            (rows,) = (best.value <= settled).nonzero(as_tuple=True)
            if len(rows):
                targets = None if aim is None else aim[rows]
                best.merge(rows, self._climb(problem.select(rows), targets))
        return best.point

    def _climb(self, problem: AttackProblem, targets: Tensor | None) -> Best:
        """Algorithm 1 of the paper, with a step size for each row."""
        region, best = region_of(problem.threat, problem.x), Best(problem.x)
        point = previous = problem.threat.sample(problem.x, problem.generator)
        value, gradient = self._measure(problem, point, targets, best)
        top, top_value, top_gradient = point, value, gradient
        share, rises = torch.full_like(value, 2.0), torch.zeros_like(value)
        marks, last_mark = checkpoints(self.steps), 0
        marked_value, halved = top_value, torch.zeros_like(value, dtype=torch.bool)
        for step in range(1, self.steps + 1):
            ahead = region.advance(point, gradient, by_row(share, point).to(point))
            if step > 1:
                ahead = region.project(point + 0.75 * (ahead - point) + 0.25 * (point - previous))
            previous, point, earlier = point, ahead, value
            value, gradient = self._measure(problem, point, targets, best)
            rises += value > earlier
            higher = by_row(value > top_value, point)
            top, top_gradient = point.where(higher, top), gradient.where(higher, top_gradient)
            top_value = top_value.fmax(value)
            if step in marks:
                stalled = ~halved & (top_value <= marked_value)
                halved = (rises < 0.75 * (step - last_mark)) | stalled
                share, value = (share / 2).where(halved, share), top_value.where(halved, value)
                point = top.where(by_row(halved, point), point)
                gradient = top_gradient.where(by_row(halved, point), gradient)
                marked_value, last_mark, rises = top_value, step, torch.zeros_like(rises)
        return best

    def _measure(
        self, problem: AttackProblem, point: Tensor, targets: Tensor | None, best: Best
    ) -> tuple[Tensor, Tensor]:
        """The attack's objective and its gradient. The problem's own loss is offered to `best`."""
        draws = [self._draw(problem, point, targets) for _ in range(self.draws)]
        loss, value, gradient = (
            sum(parts[1:], parts[0]) / self.draws for parts in zip(*draws, strict=True)
        )
        best.offer(point, loss)
        return value, gradient

    def _draw(
        self, problem: AttackProblem, point: Tensor, targets: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        point = point.detach().requires_grad_()
        if self.loss == "auto" and not problem.seeks_errors:
            loss = value = problem.loss(point)
            return loss.detach(), value.detach(), slope_of(value, point)
        outputs = problem.outputs(point)
        margins = problem.scoring.margins(outputs, problem.y)
        if targets is not None:
            value = -margins.gather(1, targets[:, None])[:, 0] / logit_spread(outputs, True)
        elif self.loss == "dlr" or problem.scoring.kind == "regression":
            value = -margins.amin(dim=1) / logit_spread(outputs, False)
        else:
            # Cross-entropy is the softplus of this, which rounds to a flat zero for large logits.
            value = (-margins).logsumexp(dim=1)
        loss = problem.scoring.losses(outputs.detach(), problem.y)
        return loss, value.detach(), slope_of(value, point)


OFFERS = {"apgd": APGD}
