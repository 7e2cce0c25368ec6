"""The PAC-Bayes priors over a head. Training and the guarantee both take them from here."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from robust_transfer.contracts import SourceParts
from robust_transfer.nn.multitask import MultiTask
from robust_transfer.nn.parts import multitask_parts

# Fixed before any data are seen. The guarantee pays for every entry, used or not.
SCALES = tuple(2.0**-step for step in range(1, 9))
"""The multiples s of the prior's deviation."""
THRESHOLDS = (1.0, 1.75, 2.5)
"""The margins τ that a drawn head has to clear, in standard deviations."""

DRAWS = 20_000
"""How many heads are drawn, by default, to measure the posterior's loss."""

_ISOTROPIC_SHARE = 0.05


def source_heads(transferred: object, outputs: int | None = None) -> Tensor | None:
    """The sources' heads with so many outputs, (heads, outputs, k + 1), if there are any.

    `transferred` is a `MultiTask` or `SourceParts`.
    With no number given, each output of every head counts as a head.
    """
    parts = multitask_parts(transferred) if isinstance(transferred, MultiTask) else transferred
    heads = [head.cpu().double() for head in parts.heads] if isinstance(parts, SourceParts) else []
    if outputs is None:
        heads = [row[None] for head in heads for row in head]
    heads = [head for head in heads if len(head) == (outputs or 1)]
    return torch.stack(heads) if heads else None


@dataclass(frozen=True, eq=False)
class GaussianPrior:
    """Each output's weights are independently N(its row of `mean`, s² · root · rootᵀ)."""

    mean: Tensor
    """(outputs, k + 1)."""
    root: Tensor
    """(k + 1, k + 1), lower triangular."""

    @classmethod
    def from_sources(cls, transferred: object, outputs: int, width: int) -> Self:
        """Centred on the mean source head, and widest along the source heads.

        Without source heads it is the standard normal.
        """
        mean = torch.zeros(outputs, width, dtype=torch.float64)
        covariance = torch.eye(width, dtype=torch.float64)
        if (alike := source_heads(transferred, outputs)) is not None:
            mean = alike.mean(0)
        if (heads := source_heads(transferred)) is not None and heads.any():
            moment = heads[:, 0].T @ heads[:, 0] / len(heads)
            covariance = moment.lerp(covariance * moment.trace() / width, _ISOTROPIC_SHARE)
        return cls(mean, torch.linalg.cholesky(covariance))

    @property
    def covariance(self) -> Tensor:
        return self.root @ self.root.T

    def whiten(self, change: Tensor) -> Tensor:
        """A change to a head, in the coordinates in which the prior at s = 1 is standard normal."""
        whitened: Tensor = torch.linalg.solve_triangular(
            self.root.T, change, upper=True, left=False
        )
        return whitened

    def noise(self, draws: int, generator: torch.Generator) -> Tensor:
        """Independent deviations from the mean at s = 1: (draws, outputs, k + 1)."""
        white = torch.randn(draws, *self.mean.shape, generator=generator, dtype=torch.float64)
        return white @ self.root.T
