"""The union of several threats."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from robust_transfer.contracts import (
    AdvisingThreat,
    Attack,
    AttackSetting,
    ChecksInputs,
    Covered,
    DependsOnData,
    Described,
    Scalable,
    SizedOnTarget,
    Tasks,
    Threat,
)
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.union import EachMember
from robust_transfer_plugins.threats import features


@dataclass(frozen=True)
class Union:
    """The attacker may use any one of several threats."""

    threats: tuple[Threat, ...]
    """Required: the list of threats. They are never combined on one input."""

    training_attack = "union"
    example: ClassVar[dict[str, Any]] = {
        "threats": [{"name": "linf", "eps": 0.05}, {"name": "l2", "eps": 0.2}]
    }

    def __post_init__(self) -> None:
        require(self.threats, "threats cannot be empty.")

    def for_tasks(self, tasks: Tasks) -> Self:
        filled = (t.for_tasks(tasks) if isinstance(t, DependsOnData) else t for t in self.threats)
        return replace(self, threats=tuple(filled))

    @property
    def sized_on_target(self) -> bool:
        return any(isinstance(t, SizedOnTarget) and t.sized_on_target for t in self.threats)

    def advice_for(self, tasks: Tasks) -> list[str]:
        advising = [threat for threat in self.threats if isinstance(threat, AdvisingThreat)]
        return [warning for threat in advising for warning in threat.advice_for(tasks)]

    def check(self, x: Tensor) -> None:
        for threat in self.threats:
            if isinstance(threat, ChecksInputs):
                threat.check(x)

    def describe(self) -> str:
        parts = (
            t.describe() if isinstance(t, Described) else type(t).__name__ for t in self.threats
        )
        return ", or ".join(parts)

    def scaled(self, factor: float) -> Self:
        """A member that has no budget to scale stays as it is."""
        members = (t.scaled(factor) if isinstance(t, Scalable) else t for t in self.threats)
        return replace(self, threats=tuple(members))

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        return torch.stack([threat.contains(x, candidate) for threat in self.threats]).any(dim=0)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        drawn = torch.randint(len(self.threats), (len(x),), generator=generator, device=x.device)
        points = torch.stack([threat.sample(x, generator) for threat in self.threats])
        return points[drawn, torch.arange(len(x), device=x.device)]

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """The nearest of the members' projections. One that has none offers the candidate or x."""

        def projected(threat: Threat) -> Tensor:
            if hasattr(threat, "project"):
                point: Tensor = threat.project(x, candidate)
                return point
            return candidate.where(threat.contains(x, candidate).view(-1, *[1] * (x.ndim - 1)), x)

        return features.nearest(map(projected, self.threats), candidate)

    def pieces(self, x: Tensor) -> tuple[Threat, ...]:
        return self.threats

    def log_covering_number(self, dimension: int, scale: float) -> float:
        """The members' covers together. It is infinite if a member has none."""
        logs = [
            t.log_covering_number(dimension, scale) if isinstance(t, Covered) else math.inf
            for t in self.threats
        ]
        return float(torch.tensor(logs, dtype=torch.float64).logsumexp(dim=0))

    def attack_stages(
        self, setting: AttackSetting, default: Callable[[AttackSetting], list[Attack]]
    ) -> list[Attack]:
        """Every member's first stage, then every member's second: the cheap ones come first."""
        stages = [
            (depth, EachMember((attack,), member))
            for member, threat in enumerate(self.threats)
            for depth, attack in enumerate(default(replace(setting, threat=threat)))
        ]
        return [attack for _, attack in sorted(stages, key=lambda stage: stage[0])]


OFFERS = {"union": Union}
