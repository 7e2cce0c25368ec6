"""Rules for layers that only move, drop, copy or pad values."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Ball
from robust_transfer.nn import layers
from robust_transfer.nn.box import Box
from robust_transfer.nn.rules.base import AffineRule


class _Move(AffineRule):
    def interval(self, layer: Any, box: Box) -> Box:
        ball = box.ball and Ball(box.ball.norm, layer(box.ball.radii))
        return Box(layer(box.clean), layer(box.centre), layer(box.radius), ball)

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float:
        return 1.0


class _InOrder(_Move):
    def transposed(self, layer: Any, slopes: Tensor, shape: torch.Size) -> Tensor:
        return slopes


class Identity(_InOrder):
    module = nn.Identity


class Flatten(_InOrder):
    module = nn.Flatten
    arguments = ("start_dim", "end_dim")


class Unflatten(_InOrder):
    module = nn.Unflatten
    example_settings: ClassVar[dict[str, Any]] = {"dim": 2, "unflattened_size": (2, 2)}
    arguments = ("dim", "unflattened_size")


class Reshape(_InOrder):
    module = layers.Reshape
    arguments = ("shape", "drop", "add")


class Dropout(_InOrder):
    module = nn.Dropout
    arguments = ("p",)

    def interval(self, layer: Any, box: Box) -> Box:
        if not layer.training:
            return box
        mask = layer(torch.ones_like(box.clean))
        return Box(box.clean * mask, box.centre * mask, box.radius * mask)


class Permute(_Move):
    module = layers.Permute
    example_settings: ClassVar[dict[str, Any]] = {"axes": (0, 2, 3, 1)}
    arguments = ("axes",)


class Slice(_Move):
    module = layers.Slice
    example_settings: ClassVar[dict[str, Any]] = {"start": 1, "stop": 2}
    arguments = ("start", "stop")


class Gather(_Move):
    module = layers.Gather
    example_settings: ClassVar[dict[str, Any]] = {"shape": (50,)}
    arguments = ("shape",)

    def interval(self, layer: Any, box: Box) -> Box:
        if box.ball and self.lipschitz(layer, None) > 1:  # a copied change leaves the ball
            box = Box(box.clean, box.centre, box.radius)
        return super().interval(layer, box)

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float:
        return math.sqrt(layer.index.flatten().bincount(minlength=2)[1:].max())


class ConstantPad1d(_Move):
    module: ClassVar[type[nn.Module]] = nn.ConstantPad1d
    example_settings: ClassVar[dict[str, Any]] = {"padding": 1, "value": 0.5}
    arguments: ClassVar[tuple[str, ...]] = ("padding", "value")

    def interval(self, layer: Any, box: Box) -> Box:
        ball = box.ball and Ball(box.ball.norm, nn.functional.pad(box.ball.radii, layer.padding))
        radius = nn.functional.pad(box.radius, layer.padding)
        return Box(layer(box.clean), layer(box.centre), radius, ball)


class ConstantPad2d(ConstantPad1d):
    module = nn.ConstantPad2d


class ZeroPad1d(ConstantPad1d):
    module: ClassVar[type[nn.Module]] = nn.ZeroPad1d
    example_settings: ClassVar[dict[str, Any]] = {"padding": 1}
    arguments = ("padding",)


class ZeroPad2d(ZeroPad1d):
    module = nn.ZeroPad2d


RULES = (
    *(Identity, Flatten, Unflatten, Reshape, Dropout, Permute, Slice, Gather),
    *(ConstantPad1d, ConstantPad2d, ZeroPad1d, ZeroPad2d),
)
