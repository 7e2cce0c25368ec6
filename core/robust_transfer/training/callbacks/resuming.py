"""Callbacks that save a stage's checkpoints, stop it at a signal, and resume it exactly."""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint as RunsLast
from torch import Tensor

from robust_transfer.errors import InputError, Interrupted
from robust_transfer.training.callbacks.weights import BestEpoch
from robust_transfer.training.checkpoints import Checkpoint


class Resume(pl.Callback):
    """Puts the trainer, the loss scaler and the callbacks back where a checkpoint left them."""

    def __init__(self, start: Checkpoint, callbacks: Sequence[pl.Callback]) -> None:
        self.start, self.callbacks = start, callbacks

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        state, loop = self.start.state, trainer.fit_loop
        for callback, saved in zip(self.callbacks, state.get("callbacks", ()), strict=False):
            if saved:
                callback.load_state_dict(saved)
        if state.get("scaler"):
            trainer.precision_plugin.load_state_dict(state["scaler"])

        # The counters, as Lightning's own checkpoint would hold them.
        epoch, batch = divmod(module.first_batch, module.batches.per_epoch)
        epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
        steps = loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        for counter, count in (
            (epochs.total, epoch),
            (epochs.current, epoch),
            (batches.total, module.first_batch),
            (batches.current, batch),
            (steps.total, self.start.steps),
        ):
            vars(counter).update(dict.fromkeys(vars(counter), count))
        loop.epoch_loop._batches_that_stepped = self.start.steps
        if batch:
            epochs.increment_ready()
            epochs.increment_started()
            loop.restarting = True


class SaveCheckpoints(RunsLast):
    """Saves by time, and before stopping at a signal. It does so only between whole steps."""

    def __init__(
        self,
        save: Callable[[Checkpoint], object] | None,
        callbacks: Sequence[pl.Callback],
        signals: list[int],
    ) -> None:
        self.save, self.callbacks, self.signals = save, callbacks, signals
        self.handler = signal.getsignal(signal.SIGTERM)
        self.saved, self.between_steps = time.monotonic(), False

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.step = trainer.global_step
        if signal.getsignal(signal.SIGTERM) is not self.handler:  # Lightning's would exit with 0
            signal.signal(signal.SIGTERM, self.handler)

    def on_train_batch_start(self, *_: Any) -> None:
        self.between_steps = False

    def on_exception(self, trainer: pl.Trainer, module: Any, error: BaseException) -> None:
        """Save the steps so far if a batch cannot be read, as from a damaged file."""
        if self.save and self.between_steps and isinstance(error, InputError):
            self.save(self._checkpoint(trainer, module))

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        stepped, self.step = trainer.global_step > self.step, trainer.global_step
        self.between_steps = stepped and not (trainer.is_last_batch or trainer.should_stop)
        if self.between_steps:
            self._offer(trainer, module)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        if not trainer.should_stop and trainer.current_epoch + 1 < module.batches.epochs:
            self._offer(trainer, module)

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        self._offer(trainer, module, trained=True)

    def _offer(self, trainer: pl.Trainer, module: Any, trained: bool = False) -> None:
        stop = self.signals[:1]
        if self.save and (stop or time.monotonic() - self.saved > module.world.checkpoint_seconds):
            self.save(trained_checkpoint(module) if trained else self._checkpoint(trainer, module))
            self.saved = time.monotonic()
        if stop:
            raise Interrupted(stop[0])

    def _checkpoint(self, trainer: pl.Trainer, module: Any) -> Checkpoint:
        optimizer = {
            f"{index}.{name}": value
            for index, state in trainer.optimizers[0].state_dict()["state"].items()
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        state = {
            "callbacks": [callback.state_dict() for callback in self.callbacks],
            "scaler": trainer.precision_plugin.state_dict(),
        }
        values = [float(value) for value in module.values]
        weights, seed = module.model.state_dict(), module.work.seed
        return Checkpoint(weights, optimizer, seed, trainer.global_step, values, state=state)


def trained_checkpoint(module: Any) -> Checkpoint:
    """The stage's final weights. Only its final objective is still to be measured."""
    state: dict[str, Any] = {"trained": True}
    for callback in module.trainer.callbacks:
        if isinstance(callback, BestEpoch) and callback.keep:
            state["best_epoch"] = callback.epoch
    weights = module.model.state_dict()
    return Checkpoint(weights, {}, module.work.seed, module.global_step, state=state)
