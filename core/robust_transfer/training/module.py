"""The LightningModule that runs every stage.

A stage is one pass over its step numbers. The batch, the learning rate, the size of the threat
and all randomness are functions of the step, so there is no hidden state to lose.
"""

import math
import signal
from collections.abc import Callable, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from robust_transfer.contracts import Scalable, SolverStage, Stage, Threat, Training
from robust_transfer.errors import Interrupted
from robust_transfer.randomness import isolated, stream
from robust_transfer.training.batches import Batches
from robust_transfer.training.objectives import Objective

EpochHook = Callable[[int, int, Mapping[str, float]], None]
"""Receives the number of finished epochs, the number in all, and that epoch's figures."""


def step_size(training: Training, step: int, steps: int) -> float:
    factor: dict[str, float] = {
        "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
        "constant": 1.0,
        "inverse": 1 / (step + 1),
        "inverse_sqrt": (step + 1) ** -0.5,
    }
    return training.learning_rate * factor[training.schedule]


def threat_share(training: Training, step: int, steps: int) -> float:
    return min(1.0, (step + 1) / (training.ramp * steps)) if training.ramp else 1.0


class StageModule(pl.LightningModule):
    def __init__(
        self,
        stage: Stage | SolverStage,
        objective: Objective | None,
        threat: Threat,
        seed: int,
        on_epoch: EpochHook,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = stage.model
        self.stage, self.objective, self.threat = stage, objective, threat
        self.seed, self.on_epoch = seed, on_epoch
        self.batches = Batches(stage, seed) if isinstance(stage, Stage) else None
        self.steps_done = 0
        self.last_value = math.nan
        self._values: list[Tensor] = []

    @property
    def steps(self) -> int:
        if isinstance(self.stage, SolverStage):
            return self.stage.max_steps
        assert self.batches
        return self.batches.steps

    def configure_optimizers(self) -> torch.optim.Optimizer | None:
        if isinstance(self.stage, SolverStage):
            return None
        training = self.stage.training
        weights = [p for p in self.model.parameters() if p.requires_grad]
        if training.optimizer == "sgd":
            return torch.optim.SGD(weights, training.learning_rate, momentum=training.momentum)
        return torch.optim.Adam(weights, training.learning_rate, fused=True)

    def on_train_start(self) -> None:
        self.model.train()

    def training_step(self, step: int, *_: Any) -> None:
        try:
            with isolated(self.seed, "step", step, self.global_rank):
                if isinstance(self.stage, SolverStage):
                    self._solve(self.stage, step)
                else:
                    self._descend(self.stage, step)
        except KeyboardInterrupt:
            raise Interrupted(signal.SIGINT) from None
        self.steps_done = step + 1

    def _solve(self, stage: SolverStage, step: int) -> None:
        with torch.autocast(self.device.type, enabled=False):
            value, converged = stage.step()
        self._end_epoch(step + 1, step + 1 if converged else stage.max_steps, {"objective": value})
        self.trainer.should_stop = converged

    def _descend(self, stage: Stage, step: int) -> None:
        assert self.batches and self.objective
        training, ranks = stage.training, self.trainer.world_size
        share = threat_share(training, step, self.steps) if isinstance(self.threat, Scalable) else 1
        threat = (
            self.threat.scaled(share)
            if isinstance(self.threat, Scalable) and share < 1
            else self.threat
        )
        batch = self.batches.at(step, self.device, self.global_rank, ranks)
        generator = stream(self.seed, "attack", step, self.global_rank, device=self.device)
        value = self.objective(batch, threat, generator)
        if stage.penalty:
            value = value + stage.penalty()
        optimizer = self.trainer.optimizers[0]
        weights = optimizer.param_groups[0]["params"]
        if ranks > 1:  # DDP waits for a gradient from every head, in this batch or not
            value = value + 0 * torch.stack([weight.flatten()[0] for weight in weights]).sum()

        rate = optimizer.param_groups[0]["lr"] = step_size(training, step, self.steps)
        optimizer.zero_grad()
        self.manual_backward(value)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if training.clip_norm:
                torch.nn.utils.clip_grad_norm_(weights, training.clip_norm)
            optimizer.step()
            if stage.proximal:
                stage.proximal(rate)
            self._values.append(value + (stage.proximal_penalty() if stage.proximal_penalty else 0))

        epoch, position = divmod(step + 1, self.batches.per_epoch)
        if position == 0:
            mean = self.trainer.strategy.reduce(torch.stack(self._values).mean())
            self._values.clear()
            figures = {"objective": float(mean), "learning_rate": rate}
            if training.ramp and training.objective != "standard":
                figures["threat_share"] = share
            self._end_epoch(epoch, self.steps // self.batches.per_epoch, figures)

    def _end_epoch(self, epoch: int, epochs: int, figures: Mapping[str, float]) -> None:
        self.last_value = figures["objective"]
        if not math.isfinite(self.last_value):
            raise FloatingPointError(
                f"The objective of the stage {self.stage.name!r} became {self.last_value} in epoch "
                f"{epoch}. Lower its learning_rate, or set clip_norm."
            )
        with torch.autocast(self.device.type, enabled=False):
            self.on_epoch(epoch, epochs, figures)
