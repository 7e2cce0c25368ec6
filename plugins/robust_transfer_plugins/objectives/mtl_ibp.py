"""MTL-IBP (De Palma et al., 2024): (1 − alpha) · attacked loss + alpha · certified loss.

The worst loss lies between the two. A small alpha keeps a network accurate and yet verifiable,
though it then takes a tighter certifier than interval bounds to show that.
"""

from dataclasses import dataclass

from torch import Tensor

from robust_transfer.contracts import Batch, ObjectiveTraits
from robust_transfer.errors import require


@dataclass(frozen=True)
class MTLIBP:
    """A mix of the attacked loss and the certified loss (De Palma et al., 2024)."""

    alpha: float = 0.1
    """The share of the certified loss."""

    traits = ObjectiveTraits(certifies=True)

    def __post_init__(self) -> None:
        require(0 <= self.alpha <= 1, "alpha must lie between 0 and 1.")

    def value(self, batch: Batch) -> Tensor:
        return batch.loss(batch.attacked()).lerp(batch.certified_loss(), self.alpha)


OFFERS = {"mtl_ibp": MTLIBP}
