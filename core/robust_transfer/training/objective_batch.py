"""The `Batch` that an objective gets: the rows of one step whose tasks have heads of one size."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from robust_transfer.attacking import at_rest
from robust_transfer.contracts import AttackGoal, Batch, Scoring, TaskKind, Threat, Training
from robust_transfer.errors import InputError, PluginError
from robust_transfer.training.batches import Block

if TYPE_CHECKING:
    from robust_transfer.training.objectives import Step


@dataclass(frozen=True, eq=False)
class BlockBatch:
    _step: "Step"
    _block: Block

    @cached_property
    def x(self) -> Tensor:
        return self._step.part_of(self._step.data.x, self._block)

    @property
    def y(self) -> Tensor:
        return self._block.y

    @property
    def kind(self) -> TaskKind:
        return self._block.kind

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.kind, self._step.bound.setup.loss)

    @property
    def threat(self) -> Threat:
        self._hold_to_traits(self._step.bound.traits.uses_threat, "uses the threat")
        return self._step.threat

    @property
    def training(self) -> Training:
        return self._step.bound.stage.training

    @property
    def progress(self) -> float:
        return self._step.progress

    @property
    def generator(self) -> torch.Generator:
        return self._step.generator

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return self._step.weights

    def outputs(self, x: Tensor | None = None) -> Tensor:
        return self._step.outputs(self._block, self._checked(x))

    def loss(self, x: Tensor | None = None) -> Tensor:
        return self.scoring.losses(self.outputs(x), self.y)

    def attacked(self, goal: AttackGoal | None = None, *, threat: Threat | None = None) -> Tensor:
        self._hold_to_traits(self._step.bound.traits.attacks, "calls batch.attacked")
        return self._step.attacked(self._block, goal, threat)

    def certified_scores(self, x: Tensor | None = None, *, threat: Threat | None = None) -> Tensor:
        self._hold_to_traits(self._step.bound.traits.uses_threat, "uses the threat")
        step, block = self._step, self._block
        matrix, offset = self.scoring.specification(self.y, block.outputs, step.data.x.dtype)
        return step.lower_bounds(block, matrix, self._checked(x), threat) + offset

    def certified_loss(self, x: Tensor | None = None, *, threat: Threat | None = None) -> Tensor:
        worst = self.scoring.worst_losses(self.certified_scores(x, threat=threat))
        if worst is None:
            title = self._step.bound.title
            raise InputError(f"{title} needs a decreasing loss, or one with `worst`.")
        return worst

    def initial_outputs(self, x: Tensor | None = None) -> Tensor:
        step = self._step
        self._hold_to_traits(not step.bound.traits.plain_loss, "calls batch.initial_outputs")
        initial = step.bound.initial
        initial.update({name: tensor.to(self.y.device) for name, tensor in initial.items()})
        with at_rest(step.model):
            earlier = step.once("initial", lambda: step.with_tensors(initial))
            return replace(self, _step=earlier).outputs(x)

    def auxiliary_outputs(self, x: Tensor | None = None, index: int = 0) -> Tensor:
        self._hold_to_traits(not self._step.bound.traits.plain_loss, "reads an auxiliary model")
        x = self.x if x is None else x
        outputs: Tensor = self._step.bound.teacher(index).to(x.device, x.dtype)(x)
        return outputs.reshape(len(x), -1).to(x.dtype)

    def weight_gradients(self, value: Callable[[Batch], Tensor]) -> dict[str, Tensor]:
        return self._step.weight_gradients(value)

    def shifted(self, shift: Callable[[Batch], Mapping[str, Tensor]]) -> "BlockBatch":
        def moved() -> "Step":
            weights = self.weights
            return self._step.with_tensors({k: weights[k] + v for k, v in shift(self).items()})

        return replace(self, _step=self._step.once(shift, moved))

    def _checked(self, x: Tensor | None) -> Tensor | None:
        if x is not None and len(x) != len(self.y):
            raise PluginError(
                f"{self._step.bound.title} passed {len(x)} inputs to a batch of {len(self.y)} "
                "rows. Each row may belong to another task, so pass one input for each."
            )
        return x

    def _hold_to_traits(self, allowed: bool, deed: str) -> None:
        if not allowed:
            raise PluginError(f"{self._step.bound.title} {deed}, which its traits deny.")
