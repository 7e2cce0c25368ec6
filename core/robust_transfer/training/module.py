"""The LightningModule that runs every stage.

A stage is one pass over its step numbers. The batch, the learning rate, the size of the threat
and all randomness are functions of the step, so there is no hidden state to lose.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import Tensor

from robust_transfer.contracts import Scalable, SolverStage, Stage, Threat, Training
from robust_transfer.randomness import isolated, stream
from robust_transfer.training.batch_statistics import WholeBatchStatistics, has_batch_norm
from robust_transfer.training.batches import Batches
from robust_transfer.training.checkpoints import Checkpoint
from robust_transfer.training.devices import run_module
from robust_transfer.training.distributed import Diverged, World
from robust_transfer.training.episodes import EpisodeBatches
from robust_transfer.training.objectives import Objective
from robust_transfer.training.signals import held_signals

STEPS_AT_A_TIME = 50  # Lightning spends about half a millisecond on each of its own steps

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
        start: Checkpoint | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = stage.model
        self.stage, self.objective, self.threat = stage, objective, threat
        self.seed, self.start = seed, start
        self._scalable = threat if isinstance(threat, Scalable) else None
        self.batches: Batches | None = None
        if isinstance(stage, Stage):
            self.batches = (EpisodeBatches if stage.episodes else Batches)(stage, seed)
        self.steps_done = start.steps if start else 0
        self.last_value = math.nan

    @property
    def steps(self) -> int:
        if isinstance(self.stage, SolverStage):
            return self.stage.max_steps
        assert self.batches
        return self.batches.steps

    def run(
        self,
        world: World,
        on_epoch: EpochHook | None = None,
        save: Callable[[Checkpoint], object] | None = None,
    ) -> None:
        """Take the steps that are left. `save` is called by time, and before stopping."""
        self.world, self.on_epoch, self.save = world, on_epoch, save
        self._statistics: AbstractContextManager[object] = nullcontext()
        if world.size > 1 and has_batch_norm(self.model):
            # A group of its own, since DDP's reductions overlap with the backward pass.
            group = dist.new_group(timeout=timedelta(seconds=world.timeout_seconds))
            self._statistics = WholeBatchStatistics(group)
        self._saved = time.monotonic()
        if self.steps_done < self.steps:
            run_module(self, range(self.steps_done, self.steps, STEPS_AT_A_TIME), world)

    def configure_optimizers(self) -> torch.optim.Optimizer | None:
        if isinstance(self.stage, SolverStage):
            return None
        training = self.stage.training
        weights = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = (
            torch.optim.SGD(weights, training.learning_rate, momentum=training.momentum)
            if training.optimizer == "sgd"
            else torch.optim.Adam(weights, training.learning_rate, fused=True)
        )
        if self.start:
            state = optimizer.state_dict()
            for key, tensor in self.start.optimizer.items():
                index, _, name = key.partition(".")
                state["state"].setdefault(int(index), {})[name] = tensor
            optimizer.load_state_dict(state)
        return optimizer

    def on_train_start(self) -> None:
        self.model.train()
        earlier = self.start.epoch_values if self.start else []
        self._values = [torch.tensor(value, device=self.device) for value in earlier]

    def training_step(self, first: int, *_: Any) -> None:
        with held_signals() as stop:
            for step in range(first, min(first + STEPS_AT_A_TIME, self.steps)):
                with isolated(self.seed, "step", step, self.world.rank):
                    if isinstance(self.stage, SolverStage):
                        self._solve(self.stage, step)
                    else:
                        self._descend(self.stage, step)
                self.steps_done = step + 1
                if self.world.rank:
                    stop.clear()  # rank 0 says when to stop
                due = time.monotonic() - self._saved > self.world.checkpoint_seconds
                if self.save and (stop or due):
                    self.save(self._checkpoint())
                    self._saved = time.monotonic()
                if stop or self.trainer.should_stop:
                    break

    def _checkpoint(self) -> Checkpoint:
        optimizer = {
            f"{index}.{name}": value
            for each in self.trainer.optimizers
            for index, state in each.state_dict().get("state", {}).items()
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        values = [float(value) for value in self._values]
        return Checkpoint(self.model.state_dict(), optimizer, self.seed, self.steps_done, values)

    def _solve(self, stage: SolverStage, step: int) -> None:
        with torch.autocast(self.device.type, enabled=False):
            value, converged = stage.step()
        self._end_epoch(step + 1, step + 1 if converged else stage.max_steps, {"objective": value})
        self.trainer.should_stop = converged

    def _descend(self, stage: Stage, step: int) -> None:
        assert self.batches and self.objective
        training, rank, ranks = stage.training, self.world.rank, self.world.size
        share, threat = 1.0, self.threat
        if self._scalable and (share := threat_share(training, step, self.steps)) < 1:
            threat = self._scalable.scaled(share)
        batch = self.batches.at(step, self.device, rank, ranks)
        generator = stream(self.seed, "attack", step, rank, device=self.device)
        torch.clear_autocast_cache()  # it holds copies of the last step's weights
        with self._statistics:
            value = self.objective(batch, threat, generator)
        if stage.penalty:
            value = value + stage.penalty()
        optimizer = self.trainer.optimizers[0]
        weights = optimizer.param_groups[0]["params"]
        rate = optimizer.param_groups[0]["lr"] = step_size(training, step, self.steps)
        optimizer.zero_grad()
        if ranks > 1:
            self.manual_backward(value)
        else:
            value.backward()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if training.clip_norm:
                torch.nn.utils.clip_grad_norm_(weights, training.clip_norm)
            optimizer.step()
            if stage.proximal:
                self._take_proximal_step(stage.proximal, rate, weights)
            self._values.append(value + (stage.proximal_penalty() if stage.proximal_penalty else 0))

        epoch, position = divmod(step + 1, self.batches.per_epoch)
        if position == 0:
            mean = torch.stack(self._values).mean()
            if ranks > 1:
                dist.all_reduce(mean)
            self._values.clear()
            figures = {"objective": float(mean) / ranks, "learning_rate": rate}
            if training.ramp and training.objective != "standard":
                figures["threat_share"] = share
            self._end_epoch(epoch, self.steps // self.batches.per_epoch, figures)

    def _take_proximal_step(
        self, proximal: Callable[[float], None], rate: float, weights: list[Tensor]
    ) -> None:
        """A projection may choke on diverged weights before the epoch's end would report them."""
        try:
            proximal(rate)
        except Exception:
            total = sum(float(weight.square().sum()) for weight in weights)
            require_finite(0 * total, self.stage.name, f"at step {self.steps_done + 1}")
            raise

    def _end_epoch(self, epoch: int, epochs: int, figures: Mapping[str, float]) -> None:
        self.last_value = figures["objective"]
        require_finite(self.last_value, self.stage.name, f"in epoch {epoch}")
        if self.on_epoch:
            with torch.autocast(self.device.type, enabled=False):
                self.on_epoch(epoch, epochs, figures)


def require_finite(objective: float, stage: str, when: str) -> None:
    if not math.isfinite(objective):
        raise Diverged(
            f"The objective of the stage {stage!r} became {objective} {when}. "
            "Lower its learning_rate, or set clip_norm."
        )
