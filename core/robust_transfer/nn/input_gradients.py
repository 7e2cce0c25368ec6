"""A quicker input gradient for convolutions of few channels, which a network's first layer is.

On a CPU, torch's kernel fills a vector register with input channels, so with one or three most of
its work is wasted. Ordinary training never takes this gradient; an attack takes it at every step.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robust_transfer.nn.graph import unknown_layers
from robust_transfer.nn.multitask import MultiTask


def _channels_last(x: Tensor) -> Tensor:
    """`contiguous` would leave a single channel as it is."""
    if x.ndim != 4:
        return x
    return x.movedim(1, 3).clone(memory_format=torch.contiguous_format).movedim(3, 1)


class _Folded(torch.autograd.Function):
    """The layer with its weights held constant."""

    generate_vmap_rule = True

    @staticmethod
    def forward(layer: nn.Conv2d, reorder: bool, x: Tensor) -> Tensor:
        return nn.Conv2d.forward(layer, _channels_last(x) if reorder else x)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.layer, context.size = inputs[0], inputs[-1].shape[-2:]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        layer = context.layer
        columns = layer.weight.detach().flatten(1).T.to(gradient) @ gradient.flatten(-2)
        window = (layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        return None, None, functional.fold(columns, context.size, *window)


class _Flattened(torch.autograd.Function):
    """Its gradient has the channels last too. A ReLU's is 40 times slower between two layouts."""

    generate_vmap_rule = True

    @staticmethod
    def forward(layer: nn.Flatten, x: Tensor) -> Tensor:
        return nn.Flatten.forward(layer, x).clone()  # a view could not be changed in place

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.shape = inputs[-1].shape

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _channels_last(gradient.reshape(context.shape))


def _gains(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.in_channels <= 3
        # Folding pays while the windows that it adds up are few or small.
        and (
            layer.in_channels <= math.prod(layer.stride)
            or layer.weight[0].numel() <= layer.out_channels
        )
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and not isinstance(layer.padding, str)
        and "forward" not in vars(layer)
        and layer.weight.is_cpu
    )


@contextmanager
def quick_input_gradients(model: nn.Module) -> Iterator[None]:
    """For an attack: inside the block, those layers' own weights get no gradient."""
    layers = list(filter(_gains, model.modules()))
    if layers and unknown_layers(model.body if isinstance(model, MultiTask) else model):
        layers = []  # unknown code may count on torch's own layer, or on its layout
    # Later convolutions are quicker with the channels last.
    reorder = sum(isinstance(layer, nn.Conv2d) for layer in model.modules()) > 1
    forwards = {layer: partial(_Folded.apply, layer, reorder) for layer in layers}
    for layer in model.modules() if layers and reorder else ():
        if type(layer) is nn.Flatten and "forward" not in vars(layer):
            forwards[layer] = partial(_Flattened.apply, layer)
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)
