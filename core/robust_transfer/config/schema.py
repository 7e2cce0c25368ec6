"""The keys of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from robust_transfer.contracts import (
    Algorithm,
    Attack,
    Bound,
    Certifier,
    Dataset,
    Head,
    Loss,
    Regularizer,
    Representation,
    Threat,
)
from robust_transfer.errors import require


@dataclass(frozen=True)
class EvaluationConfig:
    attacks: tuple[Attack, ...]
    certifiers: tuple[Certifier, ...]
    delta: float = 0.05
    """The chance that a guarantee is allowed to fail."""
    tolerance: float | None = None
    """In regression, a miss by more than this, in the label's units, is an error."""
    batch_size: int = 256
    source_rows: int = 2048
    """The most rows, over all sources, that the `source/...` metrics are measured on."""
    bounds_every: int | None = None
    """Also evaluate the bounds every so many epochs of the target's training."""

    def __post_init__(self) -> None:
        require(0 < self.delta < 1, f"delta must lie between 0 and 1, not {self.delta}.")
        require(self.tolerance is None or self.tolerance > 0, "tolerance must be positive.")
        require(self.batch_size > 0, "batch_size must be positive.")
        require(self.source_rows >= 0, "source_rows cannot be negative.")
        require(
            self.bounds_every is None or self.bounds_every > 0, "bounds_every must be positive."
        )


@dataclass(frozen=True)
class TrainerConfig:
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int = 1
    precision: Literal["32-true", "64-true", "bf16-mixed"] = "32-true"

    def __post_init__(self) -> None:
        require(self.devices > 0, f"devices must be positive, not {self.devices}.")


@dataclass(frozen=True)
class TrackingConfig:
    uri: str | None = None
    """None: MLFLOW_TRACKING_URI, or else mlruns/mlflow.db in the working directory."""
    run_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Config:
    experiment: str = "robust-transfer"
    seed: int = 0
    data: Dataset
    threat: Threat
    representation: Representation
    head: Head = field(default_factory=Head)
    loss: Loss
    regularizer: Regularizer
    algorithm: Algorithm
    attack: Attack
    evaluation: EvaluationConfig
    bounds: tuple[Literal["auto"] | Bound, ...] = ("auto",)
    baselines: Mapping[str, Mapping[str, Any] | None] | None = None
    """Labelled overrides. None: the algorithm's own choice."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)

    def __post_init__(self) -> None:
        require(self.experiment.strip(), "experiment cannot be empty.")
