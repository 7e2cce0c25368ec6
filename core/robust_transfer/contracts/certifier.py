"""Certifiers: proofs about every point of a threat's set."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

from torch import Tensor, nn

from robust_transfer.contracts.threat import Threat


@dataclass(frozen=True, eq=False)
class CertifyProblem:
    """Bound `specification @ model(x')` from below, over every allowed x'.

    The model is a private copy in evaluation mode. It and all tensors are float64.
    """

    model: nn.Module
    x: Tensor
    """The clean inputs, (rows, ...)."""
    threat: Threat
    specification: Tensor
    """(rows, J, K): J linear functions of each row's K outputs."""
    enough: Tensor
    """(rows, J): the value that each bound must exceed, after which work on it may stop.

    A row is proved only if all its J bounds exceed theirs. Infinity asks for the tightest bound.
    """

    def select(self, rows: Tensor | slice) -> Self:
        """The problem for some rows, given as a mask or as indices."""
        return replace(
            self, x=self.x[rows], specification=self.specification[rows], enough=self.enough[rows]
        )


class Certifier(Protocol):
    """A proof that holds for every allowed change to an input.

    It may also be a `SelectiveCertifier`, a `StagedCertifier` or a `CheapCertifier`.
    """

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        """A lower bound on each function, (rows, J). Minus infinity where nothing is proved."""
