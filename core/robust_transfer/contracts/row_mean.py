"""A quantity that is a mean over rows, and keeps each row's value so that a bound can clip them."""

from dataclasses import InitVar, dataclass

from torch import Tensor

from robust_transfer.contracts.bound import Quantity


@dataclass(frozen=True)
class RowMean(Quantity):
    """A mean over rows. It keeps each row's value, which stays off the bound's record."""

    each: InitVar[Tensor | None] = None

    def __post_init__(self, each: Tensor | None) -> None:
        object.__setattr__(self, "each", each)

    def clipped(self, limit: float) -> float:
        """The mean after each row's value is cut to [0, limit]."""
        each: Tensor = vars(self)["each"]
        return float(each.double().clamp(0, limit).mean())
