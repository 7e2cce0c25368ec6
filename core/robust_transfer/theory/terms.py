"""The value of a bound that is a sum, with its summands kept."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from robust_transfer.theory.conditions import require_finite


@dataclass(frozen=True)
class Terms:
    """Named summands, in the order of the formula. ``float(terms)`` is their total.

    >>> Terms({"complexity": 0.25, "confidence": 0.5}).total
    0.75
    """

    parts: Mapping[str, float]

    def __post_init__(self) -> None:
        require_finite(**self.parts)

    @property
    def total(self) -> float:
        """The value of the bound."""
        return math.fsum(self.parts.values())

    def __float__(self) -> float:
        return self.total
