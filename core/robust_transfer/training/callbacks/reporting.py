"""How a stage's figures reach the run: its curves, its progress bar and its bounds."""

from collections.abc import Callable, Mapping
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint as RunsLast
from pytorch_lightning.loggers import Logger

from robust_transfer.training.stage_work import EpochHook


class ReportEpochs(RunsLast):
    """Logs each epoch. It runs after callbacks that may stop the stage, to know the last epoch."""

    def __init__(self, hook: EpochHook) -> None:
        self.hook = hook

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        epoch = trainer.current_epoch + 1
        epochs = epoch if trainer.should_stop else max(epoch, module.batches.epochs)
        self.hook(epoch, epochs, module.figures)


class RunLogger(Logger):
    """Logs to the run. Lightning's MLflow logger would end it after a stage, and restart steps."""

    def __init__(self, log: Callable[[Mapping[str, float], int], None] | None) -> None:
        super().__init__()
        self._log = log

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._log:
            self._log({k: float(v) for k, v in metrics.items() if k != "epoch"}, step or 0)

    def log_hyperparams(self, *arguments: Any, **keywords: Any) -> None:
        """The run has logged its config already."""
