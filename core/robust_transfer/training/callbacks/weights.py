"""Callbacks that choose a stage's final weights: the keys `ema`, `keep` and `patience`."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from robust_transfer.training.optimizers import threat_share


def _copy_of(module: Any) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in module.model.state_dict().items()}


class MovingAverage(pl.Callback):
    """An exponential moving average of weights and buffers. It is validated, and it is kept."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.average: dict[str, Tensor] = {}
        self._trained: dict[str, Tensor] = {}

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._step = trainer.global_step
        self.average = {name: t.to(module.device) for name, t in self.average.items()}

    @torch.no_grad()
    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step == self._step:  # gradients are still being accumulated
            return
        self._step = trainer.global_step
        self.average = self.average or _copy_of(module)
        for name, tensor in module.model.state_dict().items():
            if tensor.is_floating_point():
                self.average[name].lerp_(tensor, 1 - self.decay)
            else:
                self.average[name].copy_(tensor)

    def on_validation_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._trained = _copy_of(module)
        self._use_average(module)

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        module.model.load_state_dict(self._trained)
        self._trained = {}

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        self._use_average(module)

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, saved: dict[str, Any]) -> None:
        """A user's `ModelCheckpoint` stores the weights that were validated."""
        saved["state_dict"].update({f"model.{name}": t for name, t in self.average.items()})

    @torch.no_grad()
    def _use_average(self, module: Any) -> None:
        if self.average:
            module.model.load_state_dict(self.average)
            if module.stage.proximal:  # an average can leave a class that is not convex
                module.stage.proximal(0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state["average"]


class BestEpoch(pl.Callback):
    """Follows the epoch with the least validation error, and among those the least loss.

    It can keep that epoch's weights, and stop when `patience` epochs have brought no better one.
    Epochs in which the threat or the learning rate is still growing do not use up patience.
    """

    def __init__(self, keep: bool, patience: int | None) -> None:
        self.keep, self.patience = keep, patience
        self.score: list[float] | None = None
        self.weights: dict[str, Tensor] = {}
        self.epoch = self.waited = 0

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        training, steps, step = module.stage.training, module.batches.steps, trainer.global_step
        score = [module.figures[name] for name in module.work.validation.short_names.values()]
        if training.class_weight == "balanced":  # only the loss is weighted by class
            score = score[-1:]
        if self.score is None or score < self.score:
            self.score, self.epoch, self.waited = score, trainer.current_epoch + 1, 0
            self.weights = _copy_of(module) if self.keep else {}
        elif threat_share(training, step - 1, steps) == 1 and step >= training.warmup * steps:
            self.waited += 1
        if self.patience is not None and self.waited >= self.patience:
            trainer.should_stop = True

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        if self.weights:
            module.model.load_state_dict(self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("score", "weights", "epoch", "waited")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
