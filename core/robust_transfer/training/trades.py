"""The divergence that TRADES attacks and penalises."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_transfer.contracts import LossConstants, Scoring, TaskKind


def divergence(reference: Tensor, outputs: Tensor, kind: TaskKind) -> Tensor:
    """KL(reference ‖ outputs) between predicted distributions; unit Gaussians for regression."""
    if kind == "regression":
        return (reference - outputs)[:, 0].square() / 2
    if kind == "binary":
        reference, outputs = (torch.nn.functional.pad(t, (1, 0)) for t in (reference, outputs))
    log_p, log_q = reference.log_softmax(dim=1), outputs.log_softmax(dim=1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)


class Plain:
    """Minus the smallest score. Set as a loss, it tells attacks that one error ends nothing."""

    def value(self, scores: Tensor, kind: TaskKind) -> Tensor:
        return -scores.amin(dim=1)

    def constants(self, reach: float, kind: TaskKind, outputs: int = 1) -> LossConstants:
        return LossConstants()


@dataclass(frozen=True, kw_only=True)
class Divergence(Scoring):
    """Scores outputs by their divergence from the reference of the rows last passed forward."""

    reference: Tensor
    rows: list[Tensor] = field(default_factory=list)

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return divergence(self.reference[self.rows[0]], outputs, self.kind)
