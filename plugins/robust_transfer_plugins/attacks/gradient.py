"""Gradient attacks: FGSM (Goodfellow et al., 2015) and PGD (Madry et al., 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting, Projectable
from robust_transfer.errors import require

Objective = Callable[[Tensor], Tensor]


def value_and_gradient(objective: Objective, point: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's value and gradient. A gradient that is missing or NaN becomes zero."""
    point = point.detach().requires_grad_()
    value = objective(point)
    if not value.requires_grad:
        return value, torch.zeros_like(point)
    (gradient,) = torch.autograd.grad(value.sum(), point, materialize_grads=True)
    return value.detach(), gradient.nan_to_num(0.0)


class Best:
    """The highest value seen for each row, and where."""

    def __init__(self, x: Tensor) -> None:
        self.point = x
        self.value = x.new_full((len(x),), -torch.inf)

    def offer(self, point: Tensor, value: Tensor) -> None:
        better = ~(value < self.value)  # a tie goes to the later point, and NaN is a failure found
        self.value = value.nan_to_num(torch.inf, torch.inf).where(better, self.value)
        self.point = point.where(better.view(-1, *[1] * (point.ndim - 1)), self.point)


def needs_projection(setting: AttackSetting) -> bool | str:
    return isinstance(setting.threat, Projectable) or "it needs a threat with a projection"


@dataclass(frozen=True)
class NoAttack:
    """Leave every input as it is."""

    def perturb(self, problem: AttackProblem) -> Tensor:
        return problem.x

    def advice(self, setting: AttackSetting) -> list[str]:
        return ["it changes nothing, so attacked figures are clean ones."] * setting.seeks_errors


@dataclass(frozen=True)
class FGSM:
    """One full-length step along the gradient."""

    def supports(self, setting: AttackSetting) -> bool | str:
        return needs_projection(setting)

    def perturb(self, problem: AttackProblem) -> Tensor:
        threat, x = cast(Projectable, problem.threat), problem.x
        return threat.project(x, x + threat.ascent(x, value_and_gradient(problem.loss, x)[1]))


@dataclass(frozen=True)
class PGD:
    """Projected gradient ascent that returns the best iterate of all its restarts."""

    steps: int = 10
    step_size: float | None = None
    """In the units of eps. None: 2.5 · eps / steps."""
    restarts: int = 1
    """Runs in all. In a search for errors, later ones aim at the nearest rival classes in turn."""
    random_start: bool = False
    """Whether the first run starts at a random point too."""

    def __post_init__(self) -> None:
        require(self.steps > 0 and self.restarts > 0, "steps and restarts must be positive.")
        require(
            self.step_size is None or 0 < self.step_size < torch.inf, "step_size must be positive."
        )

    def supports(self, setting: AttackSetting) -> bool | str:
        if self.step_size is not None and not hasattr(setting.threat, "eps"):
            return "step_size needs a threat with an eps"
        return needs_projection(setting)

    def advice(self, setting: AttackSetting) -> list[str]:
        eps = getattr(setting.threat, "eps", 0)
        if self.step_size is None or not eps:
            return []
        if self.steps * self.step_size < eps * (1 - 1e-9):
            return [f"{self.steps} steps of step_size {self.step_size:g} cannot reach eps {eps:g}."]
        if self.step_size > 2 * eps:
            return [f"step_size {self.step_size:g} is more than twice eps {eps:g}."]
        return []

    def perturb(self, problem: AttackProblem) -> Tensor:
        best = Best(problem.x)
        for restart in range(self.restarts):
            start = problem.x
            if restart or self.random_start:
                start = problem.threat.sample(problem.x, problem.generator)
            self._climb(problem, self._objective(problem, restart), start, best)
        return best.point

    def _objective(self, problem: AttackProblem, restart: int) -> Objective:
        if not (restart and problem.seeks_errors):
            return problem.loss
        with torch.no_grad():
            nearest = problem.margins(problem.x).argsort(dim=1)
        target = nearest[:, restart % nearest.shape[1], None]

        def aimed(point: Tensor) -> Tensor:
            """Valued by the smallest margin, but steered by the target's."""
            margins = problem.margins(point)
            steer = margins.gather(1, target)[:, 0]
            return -margins.detach().amin(dim=1) - (steer - steer.detach())

        return aimed

    def _climb(
        self, problem: AttackProblem, objective: Objective, point: Tensor, best: Best
    ) -> None:
        threat = cast(Projectable, problem.threat)
        eps = getattr(threat, "eps", 0)
        share = self.step_size / eps if self.step_size and eps else min(1.0, 2.5 / self.steps)
        for _ in range(self.steps):
            value, gradient = value_and_gradient(objective, point)
            best.offer(point, value)
            point = threat.project(
                problem.x, point.add(threat.ascent(point, gradient), alpha=share)
            )
        with torch.no_grad():
            best.offer(point, objective(point))


OFFERS = {"none": NoAttack, "fgsm": FGSM, "pgd": PGD}
