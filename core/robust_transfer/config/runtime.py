"""The keys of a config that say where a run computes and where it is recorded."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from robust_transfer.errors import require


@dataclass(frozen=True)
class TrainerConfig:
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    """`cpu`, or `gpu` (also spelt `cuda`). `auto` takes a GPU if there is one."""
    devices: int = 1
    """The number of processes on each node. On GPUs, each process has its own."""
    num_nodes: int = 1
    """The number of machines. More than one needs torchrun or srun."""
    precision: Literal["32-true", "64-true", "bf16-mixed", "16-mixed"] = "32-true"
    """Lightning's precision for training: `32-true`, `64-true`, `bf16-mixed` or `16-mixed`."""
    checkpoint_seconds: float = 60.0
    """The time between checkpoints inside a stage."""
    timeout_seconds: float = 1800.0
    """How long a process waits for another that has stopped answering."""
    callbacks: tuple[Any, ...] = ()
    """Lightning callbacks for every gradient stage: names, or `{name: ..., arguments}`."""
    workers: int | None = None
    """The number of processes that read streamed rows ahead, for each device. With null, it is the
    device's share of the cores, up to 8, and 0 outside Linux. It changes no figure."""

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
    """A folder, a database URI or the address of an MLflow server. With null, it is
    `MLFLOW_TRACKING_URI`, or else `mlruns/mlflow.db` in the working directory."""
    run_name: str | None = None
    """The run's name, or in a sweep the parent's. With null, the name says how the run differs from
    others."""
