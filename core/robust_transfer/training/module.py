"""The LightningModule that trains every gradient stage, with Lightning's own optimisation.

The batch, the learning rate, the size of the threat and all randomness are functions of the step,
so there is no hidden state for a checkpoint to lose.
"""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from robust_transfer.contracts import Scalable
from robust_transfer.errors import PluginError
from robust_transfer.randomness import reseed, stream
from robust_transfer.training.batch_statistics import WholeBatchStatistics, has_batch_norm
from robust_transfer.training.batches import Batches, Minibatch
from robust_transfer.training.distributed import World
from robust_transfer.training.divergence import require_finite
from robust_transfer.training.objectives import Step
from robust_transfer.training.optimizers import make_optimizer, rate_factor, threat_share
from robust_transfer.training.stage_work import StageWork
from robust_transfer.training.validation import ValidationBatches


class StageModule(pl.LightningModule):
    """Callbacks may read `model`, `stage` and `figures`, which are those of the latest epoch."""

    def __init__(self, work: StageWork, batches: Batches, world: World) -> None:
        super().__init__()
        self.model, self.stage = work.stage.model, work.stage
        self.work, self.batches, self.world = work, batches, replace(world, peers=None)
        self.first_step = work.start.steps if work.start else 0
        epoch, step = divmod(self.first_step, batches.steps_per_epoch)
        self.first_batch = epoch * batches.per_epoch + step * self.stage.training.accumulate
        self.figures: dict[str, float] = {}
        self.values: list[Tensor] = []
        """The objective at each step of this epoch so far."""
        self._value: Tensor | float = 0.0
        self._share, self._rate = 1.0, 0.0
        threat = work.objective.setup.threat
        self._scalable = threat if isinstance(threat, Scalable) else None
        self._statistics: AbstractContextManager[object] = nullcontext()
        if world.size > 1 and has_batch_norm(self.model):
            self._statistics = WholeBatchStatistics()

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning notes the running hook some 60 times a step, and a Module's setattr is slow."""
        if name == "_current_fx_name":
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Any:
        return self.model(x)

    def train_dataloader(self) -> DataLoader[Minibatch]:
        return self.batches.loader(self.first_batch)

    def val_dataloader(self) -> DataLoader[Minibatch]:
        assert self.work.validation
        rows = ValidationBatches(self.stage, self.work.validation, self.world.rank, self.world.size)
        return rows.loader()

    def configure_optimizers(self) -> Any:
        training, steps = self.stage.training, self.batches.steps
        weights = [p for p in self.model.parameters() if p.requires_grad]
        # A fused optimiser undoes the loss scaling itself, too late for clipping and callbacks.
        optimizer = make_optimizer(training, weights, fused=self.world.precision != "16-mixed")
        if self.work.start:
            state = optimizer.state_dict()
            for key, tensor in self.work.start.optimizer.items():
                index, _, name = key.partition(".")
                state["state"].setdefault(int(index), {})[name] = tensor
            optimizer.load_state_dict(state)
        optimizer.param_groups[0]["initial_lr"] = training.learning_rate
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(training, step, steps), self.first_step - 1
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_fit_start(self) -> None:
        self.model.train()
        earlier = self.work.start.epoch_values if self.work.start else []
        self.values = [torch.tensor(value, device=self.device) for value in earlier]

    def training_step(self, batch: Minibatch, batch_idx: int) -> Tensor:
        work, rank, step, steps = self.work, self.world.rank, self.global_step, self.batches.steps
        reseed(work.seed, "step", batch.number, rank)
        threat = work.objective.setup.threat
        if self._scalable:
            self._share = threat_share(self.stage.training, step, steps)
            threat = self._scalable.scaled(self._share) if self._share < 1 else threat
        generator = stream(work.seed, "attack", batch.number, rank, device=self.device)
        torch.clear_autocast_cache()  # it may hold copies of the last step's weights
        value = work.step(
            batch, threat, generator, step / steps, self.world.size, self._statistics
        ).mean(work.objective.objective.value)
        if not value.requires_grad:
            raise PluginError(f"{work.objective.title} has no gradient for the model's weights.")
        if self.stage.penalty:
            value = value + self.stage.penalty()
        # Lightning divides by `most`, though an epoch's last step may have fewer batches.
        most = self.trainer.accumulate_grad_batches
        batches = min(most, self.batches.per_epoch - batch_idx // most * most)
        self._value = self._value + value.detach() / batches
        return value if batches == most else value * (most / batches)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, *closure: Any) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, *closure)
        stage, self._rate = self.stage, optimizer.param_groups[0]["lr"]
        with torch.no_grad():
            if stage.proximal:
                if self.world.size > 1:  # a random projection must not part the ranks' weights
                    reseed(self.work.seed, "proximal", self.global_step)
                try:
                    stage.proximal(self._rate)
                except Exception:  # a projection may choke on weights that have diverged
                    total = sum(float(w.square().sum()) for w in self.model.parameters())
                    require_finite(0 * total, stage.name, f"in epoch {epoch + 1}")
                    raise
            penalty = stage.proximal_penalty() if stage.proximal_penalty else 0
        self.values.append(torch.as_tensor(self._value + penalty))
        self._value = 0.0

    def on_train_batch_end(self, *_: Any) -> None:
        if not (self.values and (self.trainer.is_last_batch or self.trainer.should_stop)):
            return
        mean = float(self._over_ranks(torch.stack(self.values).mean())) / self.world.size
        require_finite(mean, self.stage.name, f"in epoch {self.current_epoch + 1}")
        self.values, self.figures = [], {}
        figures = {"objective": mean, "learning_rate": self._rate}
        if self.stage.training.ramp and self.work.objective.traits.uses_threat:
            figures["threat_share"] = self._share
        self._publish(figures)

    def validation_step(self, batch: Minibatch, batch_idx: int) -> None:
        work, validation, rank = self.work, self.work.validation, self.world.rank
        assert validation
        if batch_idx == 0:
            self._sums = torch.zeros(len(validation.names), dtype=torch.float64)
        if len(batch.x):
            # The same draws in every epoch, so that epochs differ by their weights alone.
            generator = stream(work.seed, "validation", batch_idx, rank, device=self.device)
            reseed(work.seed, "validation", batch_idx, rank)
            objective = copy.copy(work.objective)
            objective.traits = replace(objective.traits, attacks=True, plain_loss=None)
            self._sums += validation.sums(Step(objective, batch, objective.setup.threat, generator))
        # Here, since Lightning calls the callbacks' end-of-epoch hooks before the module's.
        if batch_idx + 1 == self.trainer.num_val_batches[0]:
            means = (self._over_ranks(self._sums) / len(validation.rows)).tolist()
            self._publish(dict(zip(validation.names, means, strict=True)))
            metrics = self.trainer.callback_metrics
            metrics.update({short: metrics[name] for short, name in validation.short_names.items()})

    def _over_ranks(self, value: Tensor) -> Tensor:
        if self.world.size > 1:
            dist.all_reduce(value)
        return value

    def _publish(self, figures: dict[str, float]) -> None:
        """Hand figures straight to the callbacks. `self.log` would cost as much as a small step."""
        self.figures |= figures
        self.trainer.callback_metrics.update({k: torch.tensor(v) for k, v in figures.items()})
