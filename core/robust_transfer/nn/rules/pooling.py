"""Rules for pooling."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_transfer.nn.box import Box
from robust_transfer.nn.relaxations import Choices, Lines, Rows, Step
from robust_transfer.nn.rules.base import AffineRule, LayerRule, overlap, pair

_WINDOW = ("kernel_size", "stride", "padding", "ceil_mode")


class AvgPool2d(AffineRule):
    module: ClassVar[type[nn.Module]] = nn.AvgPool2d
    example_settings: ClassVar[dict[str, Any]] = {"kernel_size": 2}
    arguments: ClassVar[tuple[str, ...]] = (*_WINDOW, "count_include_pad", "divisor_override")
    calls: ClassVar[tuple[str, ...]] = ("avg_pool2d",)
    mixes = True

    def interval(self, layer: Any, box: Box) -> Box:
        return Box(layer(box.clean), layer(box.centre), layer(box.radius).abs())

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float | None:
        if shape is None:
            return 1.0 if getattr(layer, "output_size", None) in (1, (1, 1)) else None
        # Schur's test: no entry has another sign, so ones give the row and column sums.
        ones = torch.ones(1, 1, *shape[-2:], dtype=torch.float64)
        rows = layer(ones)
        columns = self.transposed(layer, torch.ones_like(rows), ones.shape[1:])
        return math.sqrt(rows.abs().max() * columns.abs().max())

    def has_lipschitz(self, layer: Any) -> bool:
        return True

    def from_call(self, name: str, arguments: dict[str, Any]) -> nn.Module | None:
        return _built(self, arguments)


class AdaptiveAvgPool2d(AvgPool2d):
    module = nn.AdaptiveAvgPool2d
    example_settings: ClassVar[dict[str, Any]] = {"output_size": 3}
    arguments = ("output_size",)
    calls = ("_adaptive_avg_pool2d",)


class MaxPool2d(LayerRule):
    module = nn.MaxPool2d
    example_settings: ClassVar[dict[str, Any]] = {"kernel_size": 3, "stride": 1}
    arguments = (*_WINDOW, "dilation")
    calls = ("max_pool2d_with_indices",)

    def accepts(self, layer: Any) -> bool:
        return not layer.return_indices

    def interval(self, layer: Any, box: Box) -> Box:
        return Box.between(layer(box.clean), layer(box.lower), layer(box.upper))

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float:
        return math.sqrt(overlap(layer))

    def from_call(self, name: str, arguments: dict[str, Any]) -> nn.Module | None:
        return _built(self, arguments)

    def relax(self, layer: Any, box: Box) -> list[Step]:
        """Follow the entry z of each window that has the highest lower bound.

        With M the highest upper bound of the others, z ≤ max ≤ M + relu(z − M).
        """
        pooled = layer(box.clean)
        windows = _windows(layer, box.clean.shape[-2:], pooled.shape[-2:]).to(pooled.device)
        lower, upper, clean = (
            functional.pad(values.flatten(-2), (1, 0), value=-torch.inf)[..., windows]
            for values in (box.lower, box.upper, box.clean)
        )
        chosen = lower.argmax(dim=-2, keepdim=True)
        low, high, own = (v.gather(-2, chosen).view_as(pooled) for v in (lower, upper, clean))
        others = upper.scatter(-2, chosen, -torch.inf).amax(dim=-2).view_as(pooled).maximum(low)
        slope = ((high - others).relu() / (high - low)).where(high > low, 0.0)
        above = others + slope * (own - low) - pooled
        index = (windows.expand_as(lower).gather(-2, chosen)[..., 0, :] - 1).clamp_min(0)
        return [
            Pick(index, box.clean.shape[1:]),
            Lines(torch.ones_like(own), own - pooled, slope, above, own),
        ]


def _built(rule: LayerRule, arguments: dict[str, Any]) -> nn.Module:
    """Torch's operations list one size for both axes, or none for the default stride."""
    return rule.build(
        {k: (pair(v) if v else None) if isinstance(v, list) else v for k, v in arguments.items()}
    )


@dataclass(frozen=True, eq=False)
class Pick:
    """Each output is one input of the same channel."""

    index: Tensor
    """(rows, channels, outputs)."""
    shape: torch.Size

    def select(self, rows: Rows) -> Self:
        return replace(self, index=self.index[rows])

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, float]:
        slopes = slopes.flatten(-2)
        blank = slopes.new_zeros(*slopes.shape[:-1], self.shape[-2:].numel())
        spread = blank.scatter_add(-1, self.index[:, None].expand_as(slopes), slopes)
        return spread.unflatten(-1, self.shape[-2:]), 0.0


def _windows(layer: nn.MaxPool2d, size: torch.Size, pooled: torch.Size) -> Tensor:
    """(entries, windows): each entry's position in its channel counted from 1, or 0 for padding."""
    settings = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    pairs = [pair(value) for value in settings]
    down, across = (
        torch.arange(kernel)[:, None] * dilation + torch.arange(count) * stride - padding
        for count, kernel, stride, padding, dilation in zip(pooled, *pairs, strict=True)
    )
    down, across = down[:, None, :, None], across[None, :, None, :]
    inside = (down >= 0) & (down < size[0]) & (across >= 0) & (across < size[1])
    positions: Tensor = (down * size[1] + across + 1) * inside
    return positions.flatten(2).flatten(0, 1)


RULES = (AvgPool2d, AdaptiveAvgPool2d, MaxPool2d)
