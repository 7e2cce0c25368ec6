"""A model with the rows that it is judged on, fed to it a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Scoring, Task, Threat
from robust_transfer.errors import InputError


def placement(model: nn.Module, x: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and float type that the model wants its inputs in."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            return tensor.device, torch.promote_types(tensor.dtype, torch.float32)
    return x.device, torch.promote_types(x.dtype, torch.float32)


def outputs_of(model: nn.Module, x: Tensor) -> Tensor:
    """The model's outputs as (rows, K), in at least single precision."""
    outputs = model(x)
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

    @cached_property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        return placement(self.model, self.task.x)

    def batches(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Row indices with their inputs and labels, on the model's device."""
        device, dtype = self.placement
        for part in rows.split(self.batch_size) if len(rows) else ():
            yield part, self.task.inputs(part).to(device, dtype), self.task.y[part].to(device)

    @torch.no_grad()
    def clean_outputs(self) -> Tensor:
        batches = self.batches(torch.arange(len(self.task)))
        return torch.cat([outputs_of(self.model, x).cpu() for _, x, _ in batches])
