"""Rules for linear layers, convolutions and normalisation."""

import math
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input

from robust_transfer.contracts import Ball
from robust_transfer.nn import layers
from robust_transfer.nn.box import Box
from robust_transfer.nn.rules.base import AffineRule, UnknownLayer, overlap

EXACT_NORM_WORK = 2e9  # beyond this many multiply-adds, a cheaper bound replaces a decomposition
# Each layer's norm, with the input shape and weights that it holds for. Without this, a large
# network would be decomposed again for every batch.
_NORMS: WeakKeyDictionary[nn.Module, tuple[torch.Size, Tensor, float]] = WeakKeyDictionary()


class Linear(AffineRule):
    module: ClassVar[type[nn.Module]] = nn.Linear
    example_settings: ClassVar[dict[str, Any]] = {"in_features": 4, "out_features": 3}
    arguments: ClassVar[tuple[str, ...]] = ("in_features", "out_features", "bias")
    mixes = True

    def settings(self, layer: Any) -> dict[str, Any]:
        return {**super().settings(layer), "bias": layer.bias is not None}

    def interval(self, layer: Any, box: Box) -> Box:
        size = layer.weight.abs()
        result = Box(layer(box.clean), layer(box.centre), self._apply(layer, box.radius, size))
        # Padding that repeats a pixel lets it count twice, which a ball's bound does not allow for.
        if box.ball is None or not self.has_lipschitz(layer):
            return result
        if box.ball.norm == 2:
            reach = (self._apply(layer, box.ball.radii.square(), size.square()) + 1e-30).sqrt()
        else:
            reach = self._l1_reach(size, box.ball.radii)
        lower = result.lower.maximum(result.clean - reach)
        return Box.between(result.clean, lower, result.upper.minimum(result.clean + reach))

    def transposed(self, layer: Any, slopes: Tensor, shape: torch.Size) -> Tensor:
        before: Tensor = slopes @ layer.weight
        return before

    def has_lipschitz(self, layer: Any) -> bool:
        return getattr(layer, "padding_mode", "zeros") == "zeros"

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float | None:
        if shape is None:
            return float(operator_norm(layer))
        known = _NORMS.get(layer)
        if known is None or known[0] != shape or not torch.equal(known[1], layer.weight):
            known = _NORMS[layer] = (shape, layer.weight.detach().clone(), self._norm(layer, shape))
        return known[2]

    def _apply(self, layer: Any, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight)

    def _l1_reach(self, size: Tensor, radii: Tensor) -> Tensor:
        return (size * radii[..., None, :]).amax(-1)

    def _norm(self, layer: Any, shape: torch.Size) -> float:
        return float(matrix_norm(layer.weight))


class Conv1d(Linear):
    module: ClassVar[type[nn.Module]] = nn.Conv1d
    example_settings: ClassVar[dict[str, Any]] = {
        "in_channels": 2,
        "out_channels": 3,
        "kernel_size": 2,
    }
    example_shape: ClassVar[tuple[int, ...]] = (2, 4)
    arguments = (
        *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"),
        *("groups", "bias", "padding_mode"),
    )

    def transposed(self, layer: Any, slopes: Tensor, shape: torch.Size) -> Tensor:
        return AffineRule.transposed(self, layer, slopes, shape)

    def _apply(self, layer: Any, x: Tensor, weight: Tensor) -> Tensor:
        convolved: Tensor = layer._conv_forward(x, weight, None)
        return convolved

    def _l1_reach(self, size: Tensor, radii: Tensor) -> Tensor:
        return size.amax(tuple(range(1, size.ndim)), keepdim=True)[:, 0] * radii.max()

    def _norm(self, layer: Any, shape: torch.Size) -> float:
        return float(operator_norm(layer))


class Conv2d(Conv1d):
    module = nn.Conv2d
    example_shape: ClassVar[tuple[int, ...]] = (2, 4, 4)

    def transposed(self, layer: Any, slopes: Tensor, shape: torch.Size) -> Tensor:
        if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            return super().transposed(layer, slopes, shape)
        settings = (layer.stride, layer.padding, layer.dilation, layer.groups)
        before: Tensor = conv2d_input((len(slopes), *shape), layer.weight, slopes, *settings)
        return before

    def _norm(self, layer: Any, shape: torch.Size) -> float:
        return min(float(operator_norm(layer)), _circular_norm(layer, shape))


class BatchNorm1d(AffineRule):
    module: ClassVar[type[nn.Module]] = nn.BatchNorm1d
    example_settings: ClassVar[dict[str, Any]] = {"num_features": 2}
    example_shape: ClassVar[tuple[int, ...]] = (2, 4)
    arguments = ("num_features", "eps", "momentum", "affine", "track_running_stats")

    def accepts(self, layer: Any) -> bool:
        """Without running statistics, a row's output depends on the rest of its batch."""
        return layer.track_running_stats and layer.running_var is not None

    def interval(self, layer: Any, box: Box) -> Box:
        """While training, the clean batch supplies the statistics (Shi et al., 2021)."""
        variance = layer.running_var
        if layer.training:
            variance = box.clean.var([0, *range(2, box.clean.ndim)], correction=0)
        gain = self._gain(layer, variance).view(-1, *[1] * (box.clean.ndim - 2))
        clean = layer(box.clean)
        return Box(clean, clean + gain * (box.centre - box.clean), gain.abs() * box.radius)

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float:
        return float(self._gain(layer, layer.running_var).abs().max())

    def _gain(self, layer: Any, variance: Tensor) -> Tensor:
        gain: Tensor = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
        return gain


class BatchNorm2d(BatchNorm1d):
    module = nn.BatchNorm2d
    example_shape: ClassVar[tuple[int, ...]] = (2, 4, 4)


class Normalize(AffineRule):
    module = layers.Normalize
    example_settings: ClassVar[dict[str, Any]] = {"shape": (2, 1, 1)}
    arguments = ("shape",)

    def interval(self, layer: Any, box: Box) -> Box:
        gain = 1 / layer.deviation.abs()
        ball = box.ball and Ball(box.ball.norm, box.ball.radii * gain)
        return Box(layer(box.clean), layer(box.centre), box.radius * gain, ball)

    def lipschitz(self, layer: Any, shape: torch.Size | None) -> float:
        return float(1 / layer.deviation.abs().min().double())


def operator_norm(layer: nn.Linear | nn.Conv1d | nn.Conv2d) -> Tensor:
    """A linear layer's spectral norm, or an upper bound on a zero-padded convolution's.

    A convolution applies its flattened kernel to patches, and a pixel lies in at most
    ⌈kernel / stride⌉ patches along each axis.
    """
    norm: Tensor = torch.linalg.matrix_norm(layer.weight.detach().flatten(1), 2)
    if isinstance(layer, nn.Linear):
        return norm
    if layer.padding_mode != "zeros":
        name = type(layer).__name__
        raise UnknownLayer(f"No norm bound is known for {name} with {layer.padding_mode} padding.")
    return norm * math.sqrt(overlap(layer))


def matrix_norm(weight: Tensor) -> Tensor:
    """The spectral norm, or an upper bound on it for a very large matrix."""
    if weight.numel() * min(weight.shape) <= EXACT_NORM_WORK and weight.isfinite().all():
        exact: Tensor = torch.linalg.matrix_norm(weight, 2)
        return exact
    size = weight.abs()
    return (size.sum(0).max() * size.sum(1).max()).sqrt().minimum(weight.norm())


def _circular_norm(layer: nn.Conv2d, shape: torch.Size) -> float:
    """The norm of a circular convolution that holds this one (Sedghi et al., 2019).

    A stride becomes extra input channels, one for each phase. The Fourier transform then leaves
    one small matrix for each frequency.
    """
    if layer.groups > 1 or max(layer.dilation) > 1 or isinstance(layer.padding, str):
        return math.inf
    axes = zip(shape[-2:], layer.padding, layer.stride, strict=True)
    grid = [-(-(size + 2 * padding) // stride) for size, padding, stride in axes]
    (down, across), (height, width) = layer.stride, layer.kernel_size
    kernel = functional.pad(layer.weight, (0, -width % across, 0, -height % down))
    kernel = kernel.unflatten(3, (-1, across)).unflatten(2, (-1, down))
    kernel = kernel.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    outputs, inputs = kernel.shape[:2]
    if 8 * math.prod(grid) * outputs * inputs * max(min(outputs, inputs), 32) > EXACT_NORM_WORK:
        return math.inf
    spectrum = torch.fft.rfft2(kernel, s=grid).permute(2, 3, 0, 1)
    return float(torch.linalg.matrix_norm(spectrum, 2).max())


RULES = (Linear, Conv1d, Conv2d, BatchNorm1d, BatchNorm2d, Normalize)
