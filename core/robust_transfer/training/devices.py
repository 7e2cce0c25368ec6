"""A Lightning trainer for this process's place among the ranks."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pytorch_lightning as pl
from lightning_fabric.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from pytorch_lightning.strategies import DDPStrategy

from robust_transfer.training.distributed import World

__all__ = ["World", "run_module"]


class _Launched(LightningEnvironment):
    """Stops Lightning from starting processes, or guessing at them from Slurm's variables.

    Each rank is presented as a node with one device, which suits every way of launching.
    """

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.rank

    def teardown(self) -> None:
        """Lightning's would remove WORLD_SIZE from the environment."""


def run_module(module: pl.LightningModule, batches: range, world: World) -> None:
    """With more than one rank, the process group already exists."""
    # A head may have no row on a rank, or in a whole batch: then its gradient must stay None.
    strategy = DDPStrategy(find_unused_parameters=True) if world.size > 1 else "auto"
    with _quiet():
        trainer = pl.Trainer(
            accelerator="cuda" if world.gpu else "cpu",
            devices=[world.device.index] if world.gpu else 1,
            num_nodes=world.size,
            strategy=strategy,
            plugins=[_Launched(world.rank)],
            precision=world.precision,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        trainer.fit(module, batches)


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
