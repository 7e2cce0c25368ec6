"""Layers for kernel models. Each takes and returns (rows, features)."""

import math

import torch
from torch import Tensor

from robust_transfer.nn.layers import CustomLeaf

_VALUES_AT_ONCE = 2**22


class GaussianKernel(CustomLeaf):
    """exp(−‖x − c‖² / (2 bandwidth²)) for each centre c."""

    arguments = ("count", "features", "bandwidth")
    centres: Tensor

    def __init__(self, count: int, features: int, bandwidth: float) -> None:
        super().__init__()
        self.count, self.features, self.bandwidth = count, features, bandwidth
        self.register_buffer("centres", torch.zeros(count, features))

    def forward(self, x: Tensor) -> Tensor:
        origin = self.centres.mean(dim=0)  # far from it, the three terms below would cancel
        x, centres = x - origin, self.centres - origin
        squares = x.square().sum(1, keepdim=True) + centres.square().sum(1) - 2 * x @ centres.T
        return self._of(squares)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Exact for each centre: the box's furthest and nearest points."""
        rows = max(1, _VALUES_AT_ONCE // self.centres.numel())
        far, near = [], []
        for low, high in zip(lower.split(rows), upper.split(rows), strict=True):
            offset = ((low + high)[:, None] / 2 - self.centres).abs()
            radius = (high - low)[:, None] / 2
            far.append((offset + radius).square().sum(dim=2))
            near.append((offset - radius).clamp_min(0).square().sum(dim=2))
        return self._of(torch.cat(far)), self._of(torch.cat(near))

    def lipschitz(self) -> float:
        return math.sqrt(self.count / math.e) / self.bandwidth

    def _of(self, squares: Tensor) -> Tensor:
        return (squares / (-2 * self.bandwidth**2)).exp()


class Cosine(CustomLeaf):
    def forward(self, x: Tensor) -> Tensor:
        return x.cos()

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        def holds(phase: float) -> Tensor:
            return ((upper - phase) / math.tau).floor() >= (lower - phase) / math.tau

        least, most = torch.stack([lower.cos(), upper.cos()]).aminmax(dim=0)
        return least.where(~holds(math.pi), -1.0), most.where(~holds(0.0), 1.0)

    def lipschitz(self) -> float:
        return 1.0


class Power(CustomLeaf):
    arguments = ("degree",)

    def __init__(self, degree: int) -> None:
        super().__init__()
        self.degree = degree

    def forward(self, x: Tensor) -> Tensor:
        return x**self.degree

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        if self.degree % 2 == 0:
            lower, upper = lower.maximum(-upper).clamp_min(0), upper.maximum(-lower)
        return lower**self.degree, upper**self.degree


class Product(CustomLeaf):
    """Cut the features into equal blocks, and multiply the blocks entry by entry."""

    arguments = ("blocks",)

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks

    def forward(self, x: Tensor) -> Tensor:
        return math.prod(x.chunk(self.blocks, dim=1), start=x.new_ones(()))

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        (least, *lows), (most, *highs) = (end.chunk(self.blocks, dim=1) for end in (lower, upper))
        for low, high in zip(lows, highs, strict=True):
            corners = torch.stack([least * low, least * high, most * low, most * high])
            least, most = corners.amin(dim=0), corners.amax(dim=0)
        return least, most
