"""A base class for a plugin that computes many related quantities, each with its own function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from robust_transfer.contracts import Quantity, RunView

Provider = Callable[[RunView], Quantity]


@dataclass(frozen=True)
class Table:
    providers: ClassVar[Mapping[str, Provider]]

    def compute(self, name: str, run: RunView) -> Quantity:
        return self.providers[name](run)
