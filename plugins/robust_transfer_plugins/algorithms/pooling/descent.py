"""Adam for many small models at once, where a Lightning step would cost more than the work."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


def descend(
    weights: Iterable[Tensor], objective: Callable[[], Tensor], steps: int, rate: float
) -> Iterator[float]:
    """Minimise in place under a cosine schedule, and yield the objective before each step."""
    optimizer = torch.optim.Adam(weights, rate, betas=(0.85, 0.99), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        with torch.enable_grad():
            value = objective()
            optimizer.zero_grad()
            value.backward()
        optimizer.step()
        yield float(value.detach())
