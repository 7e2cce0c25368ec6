"""The model under evaluation together with its rows, which it is fed a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from robust_transfer.adapter.calling import Adapted, weights_of
from robust_transfer.adapter.modules import private_copy
from robust_transfer.contracts import Scoring, Task, Threat
from robust_transfer.errors import InputError
from robust_transfer.nn import as_graph, is_affine
from robust_transfer.nn.devices import has_float64


def placement(model: nn.Module, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and float type that the model wants its inputs in."""
    like = next(weights_of(model), x)
    dtype = x.dtype if isinstance(model, Adapted) else like.dtype  # an adapter casts for itself
    return like.device, torch.promote_types(dtype, torch.float32)


def outputs_of(model: nn.Module, x: Tensor) -> Tensor:
    """The model's outputs as (rows, K), in at least single precision.

    The model gets a copy of the rows, since its forward may work in place.
    """
    outputs = model(x.clone())
    if not isinstance(outputs, Tensor) or outputs.ndim not in (0, 1, 2):
        got = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise InputError(f"The model must return a tensor (rows,) or (rows, outputs), not {got}.")
    return outputs.reshape(len(x), -1).to(torch.promote_types(outputs.dtype, torch.float32))


@dataclass(frozen=True, eq=False)
class Subject:
    model: nn.Module
    task: Task
    threat: Threat
    scoring: Scoring
    batch_size: int
    original: "Subject | None" = None
    """The subject on its own device, if this is its copy on the CPU."""

    @cached_property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        return placement(self.model, self.task.x)

    @cached_property
    def with_float64(self) -> "Subject":
        """This subject, or a copy on the CPU if its device has no double precision."""
        if has_float64(self.placement[0]):
            return self
        model = private_copy(self.model).cpu()
        for module in model.modules():  # `cpu` moves only parameters and buffers
            attributes = vars(module)
            attributes |= {name: t.cpu() for name, t in attributes.items() if isinstance(t, Tensor)}
        return replace(self, model=model, original=self)

    def own_outputs(self, x: Tensor) -> Tensor:
        """The outputs as the model really computes them, with its own device's rounding."""
        subject = self.original or self
        return outputs_of(subject.model, x.to(subject.placement[0])).to(x.device)

    @cached_property
    def is_linear(self) -> bool:
        """Whether the model is certainly affine, even if it has a `forward` of its own."""
        if is_affine(self.model):
            return True
        _, x, _ = next(self.batches(torch.arange(min(len(self.task), 8))))
        with torch.no_grad():
            ends, middle = outputs_of(self.model, x), outputs_of(self.model, (x + x.roll(1, 0)) / 2)
        # Most models bend between two rows, which saves tracing them.
        bend = (middle - (ends + ends.roll(1, 0)) / 2).abs().max()
        if not bend <= 1e-4 * ends.abs().max():
            return False
        traced = self.with_float64
        return is_affine(as_graph(traced.model, x.to(traced.placement[0])))

    def batches(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Row indices with their inputs and labels, on the model's device."""
        device, dtype = self.placement
        for part in rows.split(self.batch_size) if len(rows) else ():
            yield part, self.task.inputs(part).to(device, dtype), self.task.y[part].to(device)

    @torch.no_grad()
    def clean_outputs(self) -> Tensor:
        batches = self.batches(torch.arange(len(self.task)))
        return torch.cat([outputs_of(self.model, x).cpu() for _, x, _ in batches])
