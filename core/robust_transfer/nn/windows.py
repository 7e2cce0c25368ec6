"""Receptive fields. A unit of a convolution sees a small window of every layer before it.

Treating each position as a row of its own, with only its windows, makes a backward pass from such
units many times cheaper and leaves its result the same.
"""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_transfer.contracts import Ball
from robust_transfer.nn.box import Box
from robust_transfer.nn.cost import VALUE_COST, layer_cost
from robust_transfer.nn.layers import Normalize
from robust_transfer.nn.relaxations import Affine, Lines, Step


@dataclass(frozen=True)
class Window:
    """Along each axis, position p sees `size` entries from p · stride − padding on."""

    positions: tuple[int, ...]
    size: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)

    def before(self, layer: nn.Conv2d) -> "Window":
        size, stride, padding = [], [], []
        for axis, step in enumerate(layer.stride):
            span = layer.dilation[axis] * (layer.kernel_size[axis] - 1) + 1
            size.append((self.size[axis] - 1) * step + span)
            stride.append(self.stride[axis] * step)
            padding.append(self.padding[axis] * step + int(layer.padding[axis]))
        return Window(self.positions, tuple(size), tuple(stride), tuple(padding))

    def cut(self, values: Tensor) -> Tensor:
        """(rows, channels, height, width) to (rows · positions, channels, *size), zero outside."""
        margins = []
        for axis in (1, 0):
            end = (self.positions[axis] - 1) * self.stride[axis] + self.size[axis]
            margins += [self.padding[axis], end - self.padding[axis] - values.shape[2 + axis]]
        values = functional.pad(values, margins)
        for axis in (0, 1):
            values = values.unfold(2 + axis, self.size[axis], self.stride[axis])
        return values.permute(0, 2, 3, 1, 4, 5).flatten(0, 2)


@dataclass(frozen=True, eq=False)
class Windows:
    """The window at the input of each step of a path."""

    windows: list[Window]
    work: int
    widest: int

    @classmethod
    def of(cls, path: list[Step], shape: torch.Size) -> "Windows | None":
        """None unless the path holds only convolutions and steps that act on each entry alone."""
        if len(shape) != 3:
            return None
        window, channels = Window(tuple(shape[1:])), shape[0]
        windows, work, widest = [], 0, channels
        for step in reversed(path):
            outputs = channels * window.size[0] * window.size[1]
            if isinstance(step, Affine) and _is_plain_convolution(step.layer):
                assert isinstance(step.layer, nn.Conv2d)
                window, channels = window.before(step.layer), step.layer.in_channels
                inputs = channels * window.size[0] * window.size[1]
                work, widest = work + layer_cost(step.layer, inputs, outputs), max(widest, inputs)
            elif isinstance(step, Lines) or (isinstance(step, Affine) and _is_uniform(step)):
                work += VALUE_COST * outputs
            else:
                return None
            windows.append(window)
        return cls(windows[::-1], work, widest)

    def start(self, box: Box) -> Box:
        cut = self.windows[0].cut
        ball = box.ball and Ball(box.ball.norm, box.ball.radii.max())
        return Box(cut(box.clean), cut(box.centre), cut(box.radius), ball)

    def path(self, path: list[Step], like: Tensor) -> list[Step]:
        """The steps on windows, for the rows of `like`."""
        result: list[Step] = []
        masked = False
        for step, window in zip(path, self.windows, strict=True):
            if isinstance(step, Lines):
                names = ("lower_slope", "lower_offset", "upper_slope", "upper_offset")
                cuts = [window.cut(getattr(step, name)) for name in names]
                result.append(Lines(cuts[0], cuts[1], cuts[2], cuts[3], clean=cuts[0]))
                masked = True
                continue
            assert isinstance(step, Affine)
            layer = step.layer
            if isinstance(layer, nn.Conv2d):
                if not masked:  # padding is constant, so no slope may pass through it
                    inside = window.cut(like.new_ones(len(like), *step.shape))
                    zero = torch.zeros_like(inside)
                    result.append(Lines(inside, zero, inside, zero, clean=zero))
                layer, masked = copy.copy(layer), False
                layer.padding = (0, 0)
            result.append(
                replace(step, layer=layer, shape=torch.Size((step.shape[0], *window.size)))
            )
        return result


def _is_plain_convolution(layer: nn.Module) -> bool:
    padded = isinstance(layer, nn.Conv2d) and not isinstance(layer.padding, str)
    return padded and layer.padding_mode == "zeros"


def _is_uniform(step: Affine) -> bool:
    """Whether the layer treats all entries of a channel alike."""
    if isinstance(step.layer, Normalize):
        return step.layer.deviation.shape[-2:].numel() == 1
    return isinstance(step.layer, nn.BatchNorm2d | nn.Identity | nn.Dropout)
