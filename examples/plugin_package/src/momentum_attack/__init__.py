"""The momentum iterative attack (Dong et al., 2018) as an installable plugin."""

from dataclasses import dataclass

import torch

from robust_transfer import AttackProblem, hookimpl
from robust_transfer.contracts import AttackSetting, Projectable


@dataclass(frozen=True)
class Momentum:
    """Gradient ascent that steers by a running sum of normalised gradients."""

    steps: int = 10
    decay: float = 1.0

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError("steps must be at least 1.")

    def supports(self, setting: AttackSetting) -> bool | str:
        return isinstance(setting.threat, Projectable) or "it needs a threat with a projection"

    def perturb(self, problem: AttackProblem) -> torch.Tensor:
        threat = problem.threat
        assert isinstance(threat, Projectable)
        point, velocity = problem.x, torch.zeros_like(problem.x)
        for _ in range(self.steps):
            point = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(problem.loss(point).sum(), point)
            direction = torch.nn.functional.normalize(gradient.flatten(1), p=1).view_as(gradient)
            velocity = self.decay * velocity + direction
            point = threat.project(problem.x, point + threat.ascent(point, velocity) / self.steps)
        return point


@hookimpl
def register_attacks() -> dict[str, type]:
    return {"momentum": Momentum}
