"""The discontinuous attack of MTRL appendix B.2: x itself, or x + δ / ‖δ‖."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer.nn.devices import doubled
from robust_transfer_plugins.threats import features, geometry
from robust_transfer_plugins.threats.balls import L2


@dataclass(frozen=True)
class Sphere(L2):
    """No change, or one of Euclidean length exactly eps, then clipped to the domain."""

    # The set lies in the l2 ball and holds its extreme points, so the ball's enclosure, support
    # function and covering number all serve.
    eps: float = 1.0
    """The Euclidean length of every change."""

    def describe(self) -> str:
        return super().describe().replace("changes up to", "changes of length 0 or exactly")

    def contains(self, x: Tensor, candidate: Tensor) -> Tensor:
        ulp = torch.finfo(x.dtype).eps * (x.abs() + candidate.abs())
        longest: Tensor = doubled(self._shrunk((candidate - x).abs() + ulp, x)).norm(dim=1)
        unmoved = (candidate == x).flatten(1).all(dim=1)
        reaches = (longest >= self.eps * (1 - 1e-5)).to(x.device) | self._clipped(x, candidate, ulp)
        return super().contains(x, candidate) & (unmoved | reaches)

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """The paper's map. Only x goes to x, or else a search could never leave it."""
        nearest = super().project(x, candidate)
        direction = geometry.unit(self._shrunk(nearest - x, x)).view_as(x)
        stretched = (x + self.eps * direction * self._scale(x)).clamp(*self.enclosure(x))
        stays = self._clipped(x, nearest, 0.0).view(-1, *[1] * (x.ndim - 1))
        return nearest.where(stays, stretched)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """The input itself one time in ten; otherwise uniform on the sphere, then clipped."""
        noise = torch.empty_like(x).normal_(generator=generator) * (self._scale(x) > 0)
        change = self.eps * geometry.unit(noise.flatten(1))
        change *= torch.empty_like(change[:, :1]).bernoulli_(0.9, generator=generator)
        return (x + change.view_as(x) * self._scale(x)).clamp(*self.enclosure(x))

    def _clipped(self, x: Tensor, point: Tensor, slack: Tensor | float) -> Tensor:
        """Whether a feature is at the domain's edge, where clipping hides any further length."""
        low, high = features.domain_box(self.domain, x)
        edge = (point <= low + slack) | (point >= high - slack)
        return (edge & (self._scale(x) > 0)).flatten(1).any(dim=1)


OFFERS = {"sphere": Sphere}
