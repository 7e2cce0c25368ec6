"""The keys of a config that say where a run computes and where it is recorded."""

from dataclasses import dataclass
from typing import Literal

from robust_transfer.errors import require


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
