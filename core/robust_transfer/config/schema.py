"""The keys of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.config.decision import DecisionConfig
from robust_transfer.config.evaluation import EvaluationConfig
from robust_transfer.config.ranking import RankingConfig
from robust_transfer.config.runtime import TrackingConfig, TrainerConfig
from robust_transfer.contracts import (
    Algorithm,
    Attack,
    Bound,
    Dataset,
    Head,
    Loss,
    Regularizer,
    Representation,
    Threat,
)
from robust_transfer.errors import require


@dataclass(frozen=True, kw_only=True)
class Config:
    experiment: str = "robust-transfer"
    seed: int = 0
    data: Dataset
    threat: Threat
    auxiliary: tuple[AuxiliaryConfig, ...] = ()
    representation: Representation
    head: Head = field(default_factory=Head)
    loss: Loss
    regularizer: Regularizer
    algorithm: Algorithm
    ranking: RankingConfig | bool = False
    attack: Attack
    evaluation: EvaluationConfig
    decision: DecisionConfig | None = None
    bounds: tuple[Literal["auto"] | Bound, ...] = ("auto",)
    baselines: Mapping[str, Mapping[str, Any] | None] | None = None
    """Labelled overrides. None: the algorithm's own choice."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)

    def __post_init__(self) -> None:
        require(self.experiment.strip(), "experiment cannot be empty.")
