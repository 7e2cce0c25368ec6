"""The default attack: the strongest built-in search that suits the model and the threat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import Attack, AttackSetting, Projectable
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.gradient import PGD, Best
from robust_transfer_plugins.attacks.linear import ExactLinear


@dataclass(frozen=True)
class RandomSearch:
    """Keep the worst of many random points. It works with any threat."""

    draws: int = 100

    def __post_init__(self) -> None:
        require(self.draws > 0, "draws must be positive.")

    @torch.no_grad()
    def perturb(self, problem: AttackProblem) -> Tensor:
        best = Best(problem.x)
        best.offer(problem.x, problem.loss(problem.x))
        for _ in range(self.draws):
            point = problem.threat.sample(problem.x, problem.generator)
            best.offer(point, problem.loss(point))
        return best.point


@dataclass(frozen=True)
class Auto:
    """Exact for linear models; otherwise a short search, then a long one on what survives."""

    def stages(self, setting: AttackSetting) -> list[Attack]:
        own = getattr(setting.threat, "attack_stages", None)
        if own is None:
            return self._default(setting)

        def default(other: AttackSetting) -> list[Attack]:
            """A member of a union may have a search of its own too."""
            return self._default(other) if other.threat is setting.threat else self.stages(other)

        return list(own(setting, default))

    def _default(self, setting: AttackSetting) -> list[Attack]:
        if not isinstance(setting.threat, Projectable):
            return [RandomSearch()]
        if ExactLinear().supports(setting) is True:
            mixes_margins = setting.kind == "multiclass" and not setting.seeks_errors
            return [ExactLinear(), PGD(steps=20)] if mixes_margins else [ExactLinear()]
        if not setting.seeks_errors:
            return [PGD(steps=20, restarts=2 if setting.kind == "regression" else 1)]
        return [PGD(steps=10), PGD(steps=40, restarts=5)]

    def perturb(self, problem: AttackProblem) -> Tensor:
        best = Best(problem.x)
        setting = AttackSetting(problem.threat, problem.scoring.kind, False, problem.seeks_errors)
        for attack in self.stages(setting):
            point = attack.perturb(problem)
            with torch.no_grad():
                best.offer(point, problem.loss(point))
        return best.point


OFFERS = {"auto": Auto, "random": RandomSearch}
