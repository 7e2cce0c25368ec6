"""What one row costs to pass through a graph, so that certifiers can budget work and memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.nn.graph import chain
from robust_transfer.nn.layers import CustomLeaf, Sum

VALUE_COST = 16  # multiply-adds that take about as long as one trip of a value through memory


def layer_cost(layer: nn.Module, inputs: int, outputs: int) -> int:
    """Multiply-adds for one row, given how many values go in and come out."""
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
        return outputs * layer.weight[0].numel() + VALUE_COST * inputs
    return VALUE_COST * inputs


@dataclass(frozen=True)
class Footprint:
    work: int
    """Multiply-adds."""
    values: int
    """Values in all layers together."""
    widest: int

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, x: Tensor) -> "Footprint":
        sizes = list(_sizes(nn.Sequential(nn.Identity(), model), x[:1].clone()))
        return cls(
            sum(layer_cost(*size) for size in sizes),
            sum(outputs for _, _, outputs in sizes),
            # A kernel layer may compare each of its inputs with each of its centres.
            max(i * o if isinstance(layer, CustomLeaf) else o for layer, i, o in sizes),
        )


def _sizes(model: nn.Module, x: Tensor) -> Iterator[tuple[nn.Module, int, int]]:
    for layer in chain(model):
        if isinstance(layer, Sum):
            for branch in layer.branches:
                yield from _sizes(branch, x.clone())
        inputs, x = x.numel(), layer(x)
        yield layer, inputs, x.numel()


def chunks(rows: int, each: int, limit: int) -> list[slice]:
    """Slices of the rows that hold at most `limit` values, or one row, when a row holds `each`."""
    size = max(1, limit // max(each, 1))
    return [slice(start, start + size) for start in range(0, rows, size)]
