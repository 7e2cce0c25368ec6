"""The default attack: the strongest built-in search that suits the model and the threat."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import Attack, AttackSetting, HasAttackStages, Projectable
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.anneal import Annealed
from robust_transfer_plugins.attacks.apgd import APGD
from robust_transfer_plugins.attacks.gradient import PGD, Best, best_so_far
from robust_transfer_plugins.attacks.halving import Halving
from robust_transfer_plugins.attacks.linear import ExactLinear
from robust_transfer_plugins.attacks.square import Square
from robust_transfer_plugins.attacks.unmask import Unmask


@dataclass(frozen=True)
class RandomSearch:
    """Keep the worst of many random points. It works with any threat."""

    draws: int = 100
    """The number of random points for each row."""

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
    """The default attack. It is exact for a linear model, and otherwise a cascade of attacks.

    Each stage of the cascade attacks only the rows that are not yet broken or certified.
    """

    thorough: bool = False
    """Add longer searches of every undecided row, for figures that will be published."""

    def stages(self, setting: AttackSetting) -> list[Attack]:
        threat = setting.threat
        if not isinstance(threat, HasAttackStages):
            return self._default(setting)

        def default(other: AttackSetting) -> list[Attack]:
            """A member of a union may have a search of its own too."""
            return self._default(other) if other.threat is setting.threat else self.stages(other)

        return list(threat.attack_stages(setting, default))

    def _default(self, setting: AttackSetting) -> list[Attack]:
        effort = 3 if self.thorough else 1
        if not isinstance(setting.threat, Projectable):
            return [RandomSearch(100 * effort**2)]
        if ExactLinear().supports(setting) is True:
            mixes_margins = setting.kind == "multiclass" and not setting.seeks_errors
            return [ExactLinear(), PGD(steps=20)] if mixes_margins else [ExactLinear()]
        published = APGD().supports(setting) is True
        if setting.random and published:
            # Halving would promote lucky draws, so every row gets the same averaged search.
            return [APGD(steps=20 * effort, loss=loss, draws=8) for loss in ("auto", "dlr")]
        if not setting.seeks_errors:
            restarts = 2 if setting.kind == "regression" else 1
            return [Annealed(15 * effort, restarts * effort), Unmask(effort)]
        if not self.thorough:
            return [PGD(steps=5), Halving(), Unmask()]
        stages: list[Attack] = [PGD(steps=5), Halving(effort, steps=50, targets=1000)]
        if published:
            return [*stages, APGD(), APGD(loss="targeted", targets=3), Unmask(effort), Square(1000)]
        return [*stages, Annealed(), Unmask(effort)]

    def perturb(self, problem: AttackProblem) -> Tensor:
        best, settled = best_so_far(problem)
        setting = AttackSetting(problem.threat, problem.scoring.kind, False, problem.seeks_errors)
        for attack in self.stages(setting):
            (rows,) = (best.value <= settled).nonzero(as_tuple=True)
            if len(rows):
                part = replace(problem, incumbent=best.point).select(rows)
                point, found = attack.perturb(part), Best(part.x)
                with torch.no_grad():
                    found.offer(point, part.loss(point))
                best.merge(rows, found)
        return best.point


OFFERS = {"auto": Auto, "random": RandomSearch}
