"""A robust-transfer attack. Its fields are its config keys."""

from dataclasses import dataclass

import torch

from robust_transfer import AttackProblem, hookimpl


@dataclass(frozen=True)
class ReleasedAttackAttack:
    """Try random allowed points, and keep the one with the highest loss."""

    draws: int = 50

    @torch.no_grad()
    def perturb(self, problem: AttackProblem) -> torch.Tensor:
        best, highest = problem.x.clone(), problem.loss(problem.x)
        for _ in range(self.draws):
            candidate = problem.threat.sample(problem.x, problem.generator)
            loss = problem.loss(candidate)
            higher = loss > highest
            best[higher], highest[higher] = candidate[higher], loss[higher]
        return best


@hookimpl
def register_attacks():
    return {"released_attack": ReleasedAttackAttack}
