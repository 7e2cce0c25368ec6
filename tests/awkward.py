"""Ways in which other people's models differ from a plain `nn.Sequential`."""

import itertools

import torch
from torch import nn


class Wrap(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 0 * gradient


class Tripled(torch.Tensor):
    """A weight that acts three times as strongly as its values say."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if function is nn.functional.linear:
                return 3 * result
            return result.as_subclass(cls) if function is torch.Tensor.detach else result


def tripled(layer):
    weight = layer.weight.detach().as_subclass(Tripled)
    del layer.weight
    layer.weight = weight
    return layer


def with_backward_hook(module):
    module.register_full_backward_hook(
        lambda _, gradients, __: tuple(g if g is None else 0 * g for g in gradients)
    )
    return module


def with_tensor_hook(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: 0 * gradient)
    return x


def grid(x, eps, points=2):
    """Changed rows (count, rows, features) in double precision, corners included."""
    steps = torch.linspace(-eps, eps, points, dtype=torch.float64).tolist()
    changes = torch.tensor(list(itertools.product(steps, repeat=x.shape[1])), dtype=torch.float64)
    return x.double() + changes[:, None]
