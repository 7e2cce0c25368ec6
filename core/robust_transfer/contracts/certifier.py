"""Certifiers: proofs about every point of a threat's set."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from robust_transfer.contracts.threat import Threat


@dataclass(frozen=True, eq=False)
class CertifyProblem:
    """Bound `specification @ model(x')` from below, over every allowed x'.

    The model is a private copy in evaluation mode. It and all tensors are float64.
    """

    model: nn.Module
    x: Tensor
    threat: Threat
    specification: Tensor
    """(rows, J, K): J linear functions of each row's K outputs."""
    enough: Tensor
    """(rows, J): a bound above this settles the question, so work on it may stop."""


class Certifier(Protocol):
    """Optional: `supports(model, threat)` returns True, or else the reason why not;
    `stages(model, threat)` returns certifiers to run in its place, cheapest first.
    """

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        """(rows, J). Minus infinity where nothing is proved."""
