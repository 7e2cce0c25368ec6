"""Linear feature maps."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from robust_transfer.errors import require


@dataclass(frozen=True)
class Identity:
    """The inputs themselves, so that the model is linear."""

    normalize: bool = False
    """Whether to standardise the inputs first."""

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        return nn.Flatten()

    def lipschitz(self, module: nn.Module) -> float:
        return 1.0


@dataclass(frozen=True)
class LinearSubspace:
    """A linear map B x, where the matrix B has orthonormal rows."""

    features: int | None = None
    """The number of rows of B. With null, it is 8, or the number of inputs if that is smaller."""
    normalize: bool = False
    """Whether to standardise the inputs first."""

    def __post_init__(self) -> None:
        require(self.features is None or self.features > 0, "features must be positive.")

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        inputs = math.prod(shape)
        features = self.features or min(8, inputs)
        require(
            features <= inputs, f"representation.features ({features}) exceeds the {inputs} inputs."
        )
        layer = nn.Linear(inputs, features, bias=False)
        nn.init.orthogonal_(layer.weight)
        return nn.Sequential(nn.Flatten(), layer)

    @torch.no_grad()
    def constrain(self, module: nn.Module) -> None:
        """Move to the nearest matrix with orthonormal rows: the polar factor."""
        (weight,) = module.parameters()
        left, _, right = torch.linalg.svd(weight, full_matrices=False)
        weight.copy_(left @ right)

    def lipschitz(self, module: nn.Module) -> float:
        return 1.0


OFFERS = {"identity": Identity, "linear": LinearSubspace}
