"""The worst case over the members of a union, each searched by an attack that suits it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_transfer import AttackProblem
from robust_transfer.contracts import (
    AdvisingAttack,
    Attack,
    AttackSetting,
    FittableAttack,
    HasMembers,
    SelectiveAttack,
    Threat,
)
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.auto import RandomSearch
from robust_transfer_plugins.attacks.enumerate import Enumerate
from robust_transfer_plugins.attacks.gradient import PGD, Best
from robust_transfer_plugins.attacks.patch import PatchSearch


@dataclass(frozen=True)
class EachMember:
    """Attack each member of a union, and keep the worst point."""

    attacks: tuple[Attack, ...] = ()
    """One for each member, or one for all. By default, a short search that suits the member."""
    member: int | None = None
    """Attack only this member, counting from 0."""

    def __post_init__(self) -> None:
        require(self.member is None or self.member >= 0, "member cannot be negative.")

    def supports(self, setting: AttackSetting) -> bool | str:
        if not isinstance(setting.threat, HasMembers):
            return "it needs the threat `union`"
        members = setting.threat.threats
        if len(self.attacks) not in (0, 1, len(members)):
            return f"it lists {len(self.attacks)} attacks for {len(members)} threats"
        if (self.member or 0) >= len(members):
            return f"the union has no member {self.member}"
        for threat, attack in self._pairs(setting):
            if isinstance(attack, FittableAttack):
                return f"{type(attack).__name__} is fitted first, which only the host can do"
            if (verdict := _verdict(attack, replace(setting, threat=threat))) is not True:
                names = f"{type(attack).__name__} cannot search the member {type(threat).__name__}"
                return f"{names}: {verdict}" if verdict else names
        return True

    def advice(self, setting: AttackSetting) -> list[str]:
        return [
            line
            for threat, attack in self._pairs(setting)
            if isinstance(attack, AdvisingAttack)
            for line in attack.advice(replace(setting, threat=threat))
        ]

    def perturb(self, problem: AttackProblem) -> Tensor:
        setting = AttackSetting(problem.threat, problem.scoring.kind, False, problem.seeks_errors)
        points = [a.perturb(replace(problem, threat=t)).detach() for t, a in self._pairs(setting)]
        if len(points) == 1:
            return points[0]
        best = Best(problem.x)
        with torch.no_grad():
            for point in points:
                best.offer(point, problem.loss(point))
        return best.point

    def _pairs(self, setting: AttackSetting) -> list[tuple[Threat, Attack]]:
        members = setting.threat.threats if isinstance(setting.threat, HasMembers) else ()
        attacks = self.attacks * len(members) if len(self.attacks) == 1 else self.attacks
        pairs = [
            (threat, attacks[index] if attacks else _suitable(replace(setting, threat=threat)))
            for index, threat in enumerate(members)
        ]
        return pairs if self.member is None else [pairs[self.member]]


def _verdict(attack: Attack, setting: AttackSetting) -> bool | str:
    verdict = attack.supports(setting) if isinstance(attack, SelectiveAttack) else True
    return verdict if isinstance(verdict, str) else bool(verdict)


def _suitable(setting: AttackSetting) -> Attack:
    known: tuple[Attack, ...] = (Enumerate(), PatchSearch(), EachMember(), PGD())
    return next((attack for attack in known if _verdict(attack, setting) is True), RandomSearch())


OFFERS = {"union": EachMember}
