"""Callbacks whose figures come from every rank: when to stop, and the rows trained a second."""

import time
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import Checkpoint as RunsLast


class AgreeOnStopping(RunsLast):
    """If a signal or a callback asks any rank to stop, all of them stop at the same step."""

    def __init__(self, received: list[int]) -> None:
        self.received = received
        self.signals: list[int] = []
        """The signal that every rank knows of, if there is one."""

    def _agree(self, trainer: pl.Trainer, *_: Any) -> None:
        # On the CPU, so that a GPU need not be waited for.
        wishes = torch.tensor([int(trainer.should_stop), max(self.received[:1], default=0)])
        dist.all_reduce(wishes, dist.ReduceOp.MAX)
        stop, number = wishes.tolist()
        trainer.should_stop, self.signals[:] = bool(stop), [number] if number else []

    # Lightning reads `should_stop` after each of these.
    on_fit_start = on_train_start = on_train_epoch_start = _agree  # type: ignore[assignment]
    on_train_batch_end = on_train_epoch_end = on_train_end = _agree  # type: ignore[assignment]


class Throughput(pl.Callback):
    """This rank's rows a second, with validation and checkpoints but without starting up."""

    rows, rows_per_second = 0, 0.0

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._start = time.perf_counter()

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, _: int) -> None:
        self.rows += len(batch.x)

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        self.rows_per_second = self.rows / (time.perf_counter() - self._start)
