"""A whole attack plugin in one file.

robust-transfer run quickstart --plugin examples/corner_attack.py evaluation.attacks=corners
"""

from dataclasses import dataclass

import torch

from robust_transfer import AttackProblem, hookimpl
from robust_transfer.contracts import AttackSetting, Projectable


@dataclass(frozen=True)
class Corners:
    """Walk along the edge of the set without gradients, redrawing a few features at a time."""

    steps: int = 200
    share: float = 0.1

    def supports(self, setting: AttackSetting) -> bool | str:
        return isinstance(setting.threat, Projectable) or "it needs a threat with a projection"

    @torch.no_grad()
    def perturb(self, problem: AttackProblem) -> torch.Tensor:
        x, threat, generator = problem.x, problem.threat, problem.generator
        assert isinstance(threat, Projectable)
        best, highest = x.clone(), problem.loss(x)
        for _ in range(self.steps):
            redrawn = torch.empty_like(x).bernoulli_(self.share, generator=generator)
            push = redrawn * torch.empty_like(x).normal_(generator=generator)
            candidate = threat.project(x, best + 2 * threat.ascent(best, push))
            loss = problem.loss(candidate)
            higher = loss > highest
            best[higher], highest[higher] = candidate[higher], loss[higher]
        return best


@hookimpl
def register_attacks() -> dict[str, type]:
    return {"corners": Corners}
