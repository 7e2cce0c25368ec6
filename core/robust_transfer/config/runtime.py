"""The keys of a config that say where a run computes and where it is recorded."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from robust_transfer.errors import require


@dataclass(frozen=True)
class TrainerConfig:
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: int = 1
    """Processes on each node, one for each GPU."""
    num_nodes: int = 1
    """More than one needs torchrun or srun."""
    precision: Literal["32-true", "64-true", "bf16-mixed", "16-mixed"] = "32-true"
    checkpoint_seconds: float = 60.0
    """The time between checkpoints inside a stage."""
    timeout_seconds: float = 1800.0
    """How long a rank waits for one that has stopped answering."""
    callbacks: tuple[Any, ...] = ()
    """Lightning callbacks for every gradient stage: names, or `{name: ..., arguments}`."""
    workers: int | None = None
    """Processes that read streamed rows ahead, for each device. None: its cores, up to 8."""

    def __post_init__(self) -> None:
        for name in ("devices", "num_nodes", "checkpoint_seconds", "timeout_seconds"):
            value = getattr(self, name)
            require(0 < value < math.inf, f"{name} must be positive and finite, not {value}.")
        require((self.workers or 0) >= 0, f"workers cannot be negative, not {self.workers}.")

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


@dataclass(frozen=True)
class TrackingConfig:
    uri: str | None = None
    """None: MLFLOW_TRACKING_URI, or else mlruns/mlflow.db in the working directory."""
    run_name: str | None = None
