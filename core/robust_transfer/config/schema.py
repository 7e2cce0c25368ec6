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
    """The MLflow experiment that records the run. A config file defaults to its own name."""
    seed: int = 0
    """Decides the split, and every random choice in training and in the attacks."""
    data: Dataset
    """Required: a [dataset](#each-dataset), which gives the target task and the source tasks."""
    threat: Threat
    """Required: a [threat](#each-threat), which says how an attacker may change an input."""
    auxiliary: tuple[AuxiliaryConfig, ...] = ()
    """Trained models to transfer from."""
    representation: Representation
    """The [representation](#each-representation), which maps inputs to features. The usual default
    is `cnn` for images with channels, and `mlp` for other inputs."""
    head: Head = field(default_factory=Head)
    """The linear layer from the features to a task's outputs."""
    loss: Loss
    """The [loss](#each-loss). The default is `squared` for regression, and otherwise `logistic`."""
    regularizer: Regularizer
    """The [penalty](#each-regularizer) that a stage's `lam` multiplies. The default is `l2`."""
    algorithm: Algorithm
    """The [algorithm](#each-algorithm). The default is the first that suits: `distill` with
    unlabelled rows, `arerm` with auxiliary models, `pooled` for a table whose tasks share their
    labels, `mtrl` with other sources, and `scratch`."""
    ranking: RankingConfig | bool = False
    """Set it to true, or set one of its keys, to rank the sources by how much they help."""
    attack: Attack
    """The [attack](#each-attack) that training uses. The default is `pgd`, unless the threat or the
    algorithm names another."""
    evaluation: EvaluationConfig
    """How the trained model is measured."""
    decision: DecisionConfig | None = None
    """The threshold between two classes. With null, the likelier class is predicted."""
    bounds: tuple[Literal["auto"] | Bound, ...] = ("auto",)
    """The [bounds](#each-bound) to evaluate. `auto` is every bound that applies, except `new_task`,
    which has to be named."""
    baselines: Mapping[str, Mapping[str, Any] | None] | None = None
    """For each label, the settings that the baseline overrides. With null, the algorithm chooses
    its baselines. `{}` trains none, and `LABEL: null` drops one."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    """The devices, precision, checkpoints and callbacks."""
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    """Where the run is recorded."""

    def __post_init__(self) -> None:
        require(self.experiment.strip(), "experiment cannot be empty.")
