"""The weights of an affine model, in a form that `vmap` and autograd can follow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Probed this far out, the bias rounds away no small weight, whose sign still steers an attack.
_FAR = 2.0**50


def matrix_of(model: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> Tensor:
    """(outputs, d + 1), with the bias last. It is differentiable, and works under `vmap`."""
    size = math.prod(shape)
    outputs = model(_FAR * torch.eye(size + 1, size).view(-1, *shape)).reshape(size + 1, -1)
    return torch.cat([(outputs[:-1] - outputs[-1]) / _FAR, outputs[-1:]]).T
