"""The exact worst case of a linear model."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting, Supported
from robust_transfer_plugins.attacks.gradient import Best, value_and_gradient


@dataclass(frozen=True)
class ExactLinear:
    """Push each margin of a linear model to its extreme, and keep the worst.

    That is exact for errors, and for any loss of one score or of the smallest margin. For a loss
    that mixes several margins, such as cross-entropy over many classes, it is a strong attack.
    """

    exact_on_linear = True

    def supports(self, setting: AttackSetting) -> bool | str:
        if not setting.linear:
            return "the model is not linear"
        return isinstance(setting.threat, Supported) or "the threat has no exact linear maximum"

    def perturb(self, problem: AttackProblem) -> Tensor:
        threat, best = cast(Supported, problem.threat), Best(problem.x)
        scoring = problem.scoring
        signs = (-1, 1) if scoring.two_sided and scoring.kind != "regression" else (-1,)
        with torch.no_grad():
            count = problem.margins(problem.x).shape[1]
        for index in range(count):
            _, slope = value_and_gradient(lambda x: problem.margins(x)[:, index], problem.x)  # noqa: B023 (called at once)
            for sign in signs:
                point = threat.extreme(problem.x, sign * slope)
                with torch.no_grad():
                    best.offer(point, problem.loss(point))
        return best.point


OFFERS = {"exact_linear": ExactLinear}
