"""TRADES (Zhang et al., 2019): the clean loss + trades_weight · KL(clean ‖ attacked)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from robust_transfer.contracts import Batch, TaskKind


def divergence(outputs: Tensor, clean: Tensor, y: Tensor, kind: TaskKind) -> Tensor:
    """KL(clean ‖ outputs) between the predicted distributions: unit Gaussians in regression."""
    if kind == "regression":
        return (clean - outputs)[:, 0].square() / 2
    if kind == "binary":
        clean, outputs = functional.pad(clean, (1, 0)), functional.pad(outputs, (1, 0))
    log_p, log_q = clean.log_softmax(dim=1), outputs.log_softmax(dim=1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)


@dataclass(frozen=True)
class TRADES:
    """The clean loss, plus how far an attack can move the prediction (Zhang et al., 2019)."""

    def value(self, batch: Batch) -> Tensor:
        attacked = batch.outputs(batch.attacked(divergence))
        moved = divergence(attacked, batch.outputs(), batch.y, batch.kind)
        return batch.loss() + batch.training.trades_weight * moved


OFFERS = {"trades": TRADES}
