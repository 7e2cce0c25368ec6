"""Finite feature maps φ for which ‖w‖ is the RKHS norm of w · φ(x)."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robust_transfer.errors import require
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.kernels import Cosine, GaussianKernel, Power, Product

AUTO_EXACT_ROWS = 1000
MOST_CENTRES = 5000
# Directions with less of the kernel matrix's spectrum than this would magnify rounding.
_CUTOFF = 1e-6


def inverse_root(gram: Tensor) -> Tensor:
    """The matrix that turns kernel values into features whose weights have the RKHS norm."""
    values, vectors = torch.linalg.eigh(gram)
    kept = values > _CUTOFF * values[-1]
    root: Tensor = (vectors[:, kept] / values[kept].sqrt()).T
    return root


@dataclass(frozen=True)
class Kernel:
    """The kernel of `hypothesis: kernel`."""

    name: Literal["gaussian", "polynomial"] = "gaussian"
    """`gaussian` is exp(−‖x − x'‖² / (2 bandwidth²)). `polynomial` is (x · x' / bandwidth² +
    offset) ^ degree."""
    bandwidth: float | None = None
    """The kernel's length scale. With null, it is the median distance between training rows, or for
    a polynomial their root mean square length."""
    degree: int = 2
    """The degree of the polynomial."""
    offset: float = 1.0
    """The constant inside the polynomial."""
    approximation: Literal["auto", "exact", "nystrom", "random"] = "auto"
    """`exact`, `nystrom`, or `random` for random features. `auto` is exact up to 1,000 rows, and
    Nyström beyond that."""
    features: int = 512
    """The number of Nyström centres, or of random features."""

    @staticmethod
    def shorthand(name: Any) -> dict[str, Any]:
        return {"name": name}

    def __post_init__(self) -> None:
        require(
            self.bandwidth is None or 0 < self.bandwidth < math.inf, "bandwidth must be positive."
        )
        require(self.degree > 0, "degree must be positive.")
        require(0 <= self.offset < math.inf, "offset cannot be negative.")
        require(self.features > 1, "features must be at least 2.")

    def method(self, rows: int) -> str:
        method: str = self.approximation
        if method == "auto":
            method = "exact" if rows <= AUTO_EXACT_ROWS else "nystrom"
        require(
            method == "random" or self._centres(method, rows) <= MOST_CENTRES,
            f"A kernel with more than {MOST_CENTRES:,} centres needs too much time and memory. Set "
            "algorithm.kernel.approximation to nystrom or random, with fewer features.",
        )
        return method

    def _centres(self, method: str, rows: int) -> int:
        return rows if method == "exact" else min(rows, self.features)

    def sample_size(self, rows: int) -> int:
        """How many training rows, drawn at random, `build` needs."""
        return min(rows, max(AUTO_EXACT_ROWS, self._centres(self.method(rows), rows)))

    def build(
        self, sample: Tensor, rows: int, generator: torch.Generator
    ) -> tuple[list[nn.Module], Tensor | None, dict[str, Any]]:
        """Layers, the matrix that completes φ from their output, and the settings as resolved."""
        method, sample = self.method(rows), sample.double()
        bandwidth = self.bandwidth or self._typical_size(sample[:AUTO_EXACT_ROWS])
        settings = {**asdict(self), "bandwidth": bandwidth, "approximation": method}
        if method == "random":
            return *self._random(sample.shape[1], bandwidth, generator), settings
        centres = sample[: self._centres(method, rows)]
        layers: list[nn.Module]
        if self.name == "gaussian":
            kernel = GaussianKernel(len(centres), centres.shape[1], bandwidth)
            kernel.centres.copy_(centres)
            layers = [kernel]
            gram = (-torch.cdist(centres, centres).square() / (2 * bandwidth**2)).exp()
        else:
            offset = torch.full((len(centres),), self.offset)
            layers = [linear_layer(centres / bandwidth**2, offset), Power(self.degree)]
            gram = (centres @ centres.T / bandwidth**2 + self.offset) ** self.degree
        return layers, inverse_root(gram), settings

    def _typical_size(self, sample: Tensor) -> float:
        if self.name == "polynomial":
            return float(sample.square().sum(dim=1).mean().sqrt()) or 1.0
        distances = torch.pdist(sample)
        return float(distances[distances > 0].median()) if distances.any() else 1.0

    def _random(
        self, inputs: int, bandwidth: float, generator: torch.Generator
    ) -> tuple[list[nn.Module], Tensor]:
        """Pairs of cosines and sines, so that ‖φ‖ = 1; or products of sums with random signs."""
        if self.name == "gaussian":
            pairs = self.features // 2
            waves = torch.randn(pairs, inputs, generator=generator).repeat(2, 1) / bandwidth
            phases = torch.tensor([0, -math.pi / 2]).repeat_interleave(pairs)
            scale = torch.eye(2 * pairs, dtype=torch.float64) / pairs**0.5
            return [linear_layer(waves, phases), Cosine()], scale
        shape = (self.degree * self.features, inputs + 1)
        signs = 2.0 * torch.randint(2, shape, generator=generator) - 1
        sums = linear_layer(signs[:, 1:] / bandwidth, signs[:, 0] * self.offset**0.5)
        scale = torch.eye(self.features, dtype=torch.float64) / self.features**0.5
        return [sums, Product(self.degree)], scale
