"""Adam for many small models at once, where a Lightning step would cost more than the work."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

_SETTINGS: dict[str, Any] = {"beta1": 0.85, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.0}
_SETTINGS |= {"amsgrad": False, "maximize": False, "fused": True}


def descend(
    weights: Iterable[Tensor], objective: Callable[[], Tensor], steps: int, rate: float
) -> Iterator[float]:
    """Minimise in place under a cosine schedule, and yield the objective before each step."""
    free = list(weights)
    means, squares = ([torch.zeros_like(each) for each in free] for _ in range(2))
    counts = [each.new_zeros((), dtype=torch.float32) for each in free]
    for step in range(steps):
        with torch.enable_grad():
            value = objective()
            gradients = list(torch.autograd.grad(value, free))
        lr = rate * (1 + math.cos(math.pi * step / steps)) / 2
        with torch.no_grad():  # an Optimizer's hooks would cost more than the update
            adam(free, gradients, means, squares, [], counts, lr=lr, **_SETTINGS)
        yield float(value.detach())
