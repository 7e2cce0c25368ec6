"""An attack that learns one change from the training rows, and applies it to every other row.

robust-transfer run quickstart --plugin examples/universal_attack.py evaluation.attacks=universal
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer import AttackProblem, hookimpl
from robust_transfer.contracts import AttackSetting, Projectable


@dataclass(frozen=True, eq=False)
class Shift:
    """Add the same change to every row. It never queries the model."""

    change: Tensor

    def perturb(self, problem: AttackProblem) -> Tensor:
        assert isinstance(problem.threat, Projectable)
        return problem.threat.project(problem.x, problem.x + self.change.to(problem.x))


@dataclass(frozen=True)
class Universal:
    """Gradient ascent on the mean loss of the training rows, over one shared change."""

    steps: int = 50

    def supports(self, setting: AttackSetting) -> bool | str:
        return isinstance(setting.threat, Projectable) or "it needs a threat with a projection"

    def fitted_on(self, problem: AttackProblem) -> Shift:
        threat, x = problem.threat, problem.x
        assert isinstance(threat, Projectable)
        centre = x.mean(dim=0, keepdim=True)
        change = torch.zeros_like(centre)
        for _ in range(self.steps):
            order = torch.randperm(len(x), generator=problem.generator, device=x.device)
            batch = problem.select(order[: problem.batch_size])
            point = Shift(change).perturb(batch).requires_grad_()
            (gradient,) = torch.autograd.grad(batch.loss(point).sum(), point)
            step = threat.ascent(centre + change, gradient.sum(dim=0, keepdim=True)) / 5
            change = threat.project(centre, centre + change + step) - centre
        return Shift(change)


@hookimpl
def register_attacks() -> dict[str, type]:
    return {"universal": Universal}
