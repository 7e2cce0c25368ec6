"""Gradient attacks: FGSM (Goodfellow et al., 2015) and PGD (Madry et al., 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import Attack, AttackSetting, HasEps, Projectable
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.region import AllowedSet, by_row, norm_of, region_of

Objective = Callable[[Tensor], Tensor]


def slope_of(value: Tensor, point: Tensor) -> Tensor:
    """Each row's gradient, which may hold NaN. One that is missing is zero."""
    if not value.requires_grad:
        return torch.zeros_like(point)
    return torch.autograd.grad(value.sum(), point, materialize_grads=True)[0]


def value_and_gradient(objective: Objective, point: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's value and gradient. A gradient that is missing or NaN becomes zero."""
    point = point.detach().requires_grad_()
    value = objective(point)
    return value.detach(), slope_of(value, point).nan_to_num(0.0)


class Best:
    """The highest value seen for each row, and where."""

    def __init__(self, x: Tensor, in_place: bool = False) -> None:
        """With `in_place`, `point` is one tensor that each offer overwrites."""
        self.point, self.in_place = x.clone() if in_place else x, in_place
        self.value = x.new_full((len(x),), -torch.inf)

    def offer(self, point: Tensor, value: Tensor) -> None:
        better = ~(value < self.value)  # a tie goes to the later point, and NaN is a failure found
        self.value = value.nan_to_num(torch.inf, torch.inf).where(better, self.value)
        # Weights of 0 and 1 copy exactly, and several times faster than `where`.
        blend = self.point.lerp_ if self.in_place else self.point.lerp
        self.point = blend(point.detach().to(self.point), by_row(better, point).to(self.point))

    def merge(self, rows: Tensor, other: "Best") -> None:
        """Take what is better from a search of some rows, which may repeat."""
        value = self.value.to(other.value).scatter_reduce(0, rows, other.value, "amax")
        order = torch.arange(len(rows), device=rows.device)
        winner = torch.full_like(self.value, -1, dtype=torch.long)
        winner.scatter_reduce_(0, rows, order.where(other.value >= value[rows], -1), "amax")
        (changed,) = (winner >= 0).nonzero(as_tuple=True)
        self.point = self.point.index_put((changed,), other.point[winner[changed]])
        self.value = value

    def select(self, rows: Tensor) -> "Best":
        part = Best(self.point[rows])
        part.value = self.value[rows]
        return part


@torch.no_grad()
def best_so_far(problem: AttackProblem) -> tuple[Best, Tensor]:
    """The worse of the input and the incumbent, and the value above which a row is settled.

    An error must clear zero by more than rounding, since the host judges it in another batch.
    """
    best, outputs = Best(problem.x), problem.outputs(problem.x)
    best.offer(problem.x, problem.scoring.losses(outputs, problem.y))
    size = outputs.nan_to_num(0.0, 0.0, 0.0).abs().amax(dim=1)
    settled = (1e-4 * size).minimum(0.05 * best.value.abs()).nan_to_num(0.0)
    if problem.incumbent is not None:
        # One member of a union cannot start from a point that another found.
        allowed = by_row(problem.threat.contains(problem.x, problem.incumbent), problem.x)
        incumbent = problem.incumbent.where(allowed, problem.x)
        best.offer(incumbent, problem.loss(incumbent))
    if not (problem.seeks_errors and problem.scoring.has_errors):
        settled = torch.full_like(settled, torch.inf)
    return best, settled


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

    random_start: bool = False
    """Step from a random point, and a quarter further (Wong, Rice and Kolter, 2020)."""

    def supports(self, setting: AttackSetting) -> bool | str:
        return needs_projection(setting)

    def perturb(self, problem: AttackProblem) -> Tensor:
        threat, x = cast(Projectable, problem.threat), problem.x
        start = problem.threat.sample(x, problem.generator) if self.random_start else x
        step = threat.ascent(x, value_and_gradient(problem.loss, start)[1])
        return threat.project(x, start + (1.25 * step if self.random_start else step))


@dataclass(frozen=True)
class FurtherSteps:
    """Projected gradient steps from the point that an earlier attack reached."""

    lengths: tuple[float, ...] = (0.8, 0.4)
    """In radii of the threat."""

    def perturb(self, problem: AttackProblem) -> Tensor:
        point = problem.x if problem.incumbent is None else problem.incumbent
        region = region_of(problem.threat, problem.x)
        for length in self.lengths:
            leaf = point.detach().requires_grad_()
            point = region.advance(point, slope_of(problem.loss(leaf), leaf), length)
        return point


@dataclass(frozen=True)
class PGD:
    """Projected gradient ascent that returns the best iterate of all its restarts."""

    steps: int = 10
    """The number of gradient steps in each run."""
    step_size: float | None = None
    """The length of a step, in the units of eps. With null, it is 2.5 · eps / steps."""
    restarts: int = 1
    """The total number of runs. In a search for errors, later ones aim at the nearest rival classes
    in turn."""
    random_start: bool = False
    """Whether the first run starts at a random point too. In training it does by default."""

    def __post_init__(self) -> None:
        require(self.steps > 0 and self.restarts > 0, "steps and restarts must be positive.")
        require(
            self.step_size is None or 0 < self.step_size < torch.inf, "step_size must be positive."
        )

    def supports(self, setting: AttackSetting) -> bool | str:
        if self.step_size is not None and not isinstance(setting.threat, HasEps):
            return "step_size needs a threat with an eps"
        return needs_projection(setting)

    def advice(self, setting: AttackSetting) -> list[str]:
        eps = setting.threat.eps if isinstance(setting.threat, HasEps) else 0
        if self.step_size is None or not eps:
            return []
        if self.steps * self.step_size < eps * (1 - 1e-9):
            return [f"{self.steps} steps of step_size {self.step_size:g} cannot reach eps {eps:g}."]
        if self.step_size > 2 * eps:
            return [f"step_size {self.step_size:g} is more than twice eps {eps:g}."]
        return []

    def training_defaults(self) -> dict[str, object]:
        """Start at a random point, unless a single step from there could not cross the set."""
        return {"random_start": self.steps > 1}

    def continuation(self) -> Attack:
        return FurtherSteps()

    def perturb(self, problem: AttackProblem) -> Tensor:
        best, threat = Best(problem.x, in_place=True), problem.threat
        # On an l1 ball the threat's own ascent is the steepest; `sparse` takes the other kind.
        plain = AllowedSet(cast(Projectable, threat), problem.x)
        region = plain if norm_of(threat) == 1 else region_of(threat, problem.x)
        for restart in range(self.restarts):
            start = problem.x
            if restart or self.random_start:
                start = threat.sample(problem.x, problem.generator)
            self._climb(region, self._objective(problem, restart), start, best)
        return best.point

    def _objective(self, problem: AttackProblem, restart: int) -> Objective:
        if not (restart and problem.seeks_errors):
            return problem.loss
        with torch.no_grad():
            nearest = problem.margins(problem.x).argsort(dim=1)
        target = nearest[:, restart % nearest.shape[1], None]

        def aimed(point: Tensor) -> Tensor:
            """The value is minus the smallest margin, and the gradient is the target margin's."""
            margins = problem.margins(point)
            steer = margins.gather(1, target)[:, 0]
            return -margins.detach().amin(dim=1) - (steer - steer.detach())

        return aimed

    def _climb(self, region: AllowedSet, objective: Objective, point: Tensor, best: Best) -> None:
        eps = region.threat.eps if isinstance(region.threat, HasEps) else 0
        share = self.step_size / eps if self.step_size and eps else min(1.0, 2.5 / self.steps)
        point, spare = point.clone(), torch.empty_like(point)  # two buffers that take turns
        for step in range(self.steps):
            leaf = point.detach().requires_grad_()
            value = objective(leaf)
            gradient = slope_of(value, leaf)
            best.offer(point, value.detach())
            if step < 0.9 * self.steps - 1:
                point, spare = region.hasten(point, gradient, share, spare), point
            else:
                point = region.advance(point, gradient, share)
        with torch.no_grad():
            best.offer(point, objective(point))


OFFERS = {"none": NoAttack, "fgsm": FGSM, "pgd": PGD}
