"""Where a stage runs: this process's place among the ranks, and a Lightning trainer to match."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from pytorch_lightning.strategies import DDPStrategy


@dataclass(frozen=True)
class World:
    """With more than one rank, the process group already exists."""

    gpu: bool = False
    precision: Any = "32-true"
    rank: int = 0
    size: int = 1

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.rank) if self.gpu else torch.device("cpu")


class _Launched(LightningEnvironment):
    """Stops Lightning from starting processes, or guessing at them from Slurm's variables."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.rank

    def node_rank(self) -> int:
        return 0


def run_module(module: pl.LightningModule, steps: range, world: World, *, shared: bool) -> None:
    """Take the steps: over all ranks if `shared`, else in this process alone."""
    distributed = shared and world.size > 1
    alone: Any = [world.rank] if world.gpu else 1
    with _quiet():
        trainer = pl.Trainer(
            accelerator="cuda" if world.gpu else "cpu",
            devices=world.size if distributed else alone,
            strategy=DDPStrategy() if distributed else "auto",
            plugins=[_Launched(world.rank if distributed else 0)],
            precision=world.precision,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        trainer.fit(module, steps)


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's advice is about settings that users do not control here."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
