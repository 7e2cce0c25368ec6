"""The exact worst case of a finite threat."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import AttackSetting
from robust_transfer.contracts.threat import Enumerable
from robust_transfer_plugins.attacks.gradient import Best


@dataclass(frozen=True)
class Enumerate:
    """Try every point of a finite threat."""

    def supports(self, setting: AttackSetting) -> bool | str:
        return isinstance(setting.threat, Enumerable) or "the threat is not a finite set"

    @torch.no_grad()
    def perturb(self, problem: AttackProblem) -> Tensor:
        best = Best(problem.x)
        for variant in cast(Enumerable, problem.threat).variants(problem.x):
            best.offer(variant, problem.loss(variant))
        return best.point


OFFERS = {"enumerate": Enumerate}
