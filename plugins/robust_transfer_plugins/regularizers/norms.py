"""Penalties made of the squared l2 norm and the l1 norm, with exact proximal maps."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import softshrink

from robust_transfer.errors import require


class _Mixture:
    """(1 − l1_ratio) ‖w‖² + l1_ratio ‖w‖₁."""

    l1_ratio: float

    @property
    def strong_convexity(self) -> float:
        return 2 * (1 - self.l1_ratio)

    def value(self, weights: Tensor) -> Tensor:
        return ((1 - self.l1_ratio) * weights.square() + self.l1_ratio * weights.abs()).sum(dim=-1)

    def proximal(self, weights: Tensor, strength: float) -> Tensor:
        return softshrink(weights, strength * self.l1_ratio) / (
            1 + strength * self.strong_convexity
        )


@dataclass(frozen=True)
class SquaredL2(_Mixture):
    """The squared Euclidean norm ‖w‖² of the weights."""

    l1_ratio = 0.0


@dataclass(frozen=True)
class L1(_Mixture):
    """The sum ‖w‖₁ of the weights' absolute values. It is not strongly convex."""

    l1_ratio = 1.0


@dataclass(frozen=True)
class ElasticNet(_Mixture):
    """(1 − l1_ratio) ‖w‖² + l1_ratio ‖w‖₁."""

    l1_ratio: float = 0.5
    """The weight of the l1 norm in the mixture, from 0 to 1."""

    def __post_init__(self) -> None:
        require(0 <= self.l1_ratio <= 1, "l1_ratio must lie between 0 and 1.")


OFFERS = {"l2": SquaredL2, "l1": L1, "elastic_net": ElasticNet}
