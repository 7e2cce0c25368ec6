"""The exact worst case of a linear model."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting, Supported
from robust_transfer.nn.cost import chunks
from robust_transfer_plugins.attacks.gradient import Best, value_and_gradient

_MANY, _TRIED = 100, 8  # of that many margins, only those that can fall lowest are tried
_HELD_VALUES = 2**22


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
            margins = problem.margins(problem.x)
        slots = torch.arange(margins.shape[1], device=margins.device).expand_as(margins)
        if margins.shape[1] >= _MANY and len(signs) == 1:
            slots = _worst_margins(problem, margins).topk(_TRIED, largest=False).indices
        for slot in slots.split(1, dim=1):
            _, slope = value_and_gradient(
                lambda x: problem.margins(x).gather(1, slot)[:, 0],  # noqa: B023 (called at once)
                problem.x,
            )
            for sign in signs:
                point = threat.extreme(problem.x, sign * slope)
                with torch.no_grad():
                    best.offer(point, problem.loss(point))
        return best.point


def _worst_margins(problem: AttackProblem, margins: Tensor) -> Tensor:
    """How low each margin (rows, J) can go. All rows share the slopes of the outputs."""
    x, y, threat = problem.x, problem.y, cast(Supported, problem.threat)
    copies = problem.select(y.new_zeros(margins.shape[1] + 1))
    _, weights = value_and_gradient(lambda z: copies.outputs(z).diagonal(), copies.x)
    weights, slots = weights.flatten(1), torch.arange(margins.shape[1], device=x.device)
    falls = []
    for rows in chunks(len(x), weights.numel(), _HELD_VALUES):
        right = y[rows, None]
        falls.append(threat.support(x[rows], weights[slots + (slots >= right)] - weights[right]))
    return margins - torch.cat(falls)


OFFERS = {"exact_linear": ExactLinear}
