"""MART (Wang et al., 2020). With p the clean prediction and q the attacked one, a row costs

    −log q_y − log(1 − max_{k≠y} q_k) + weight · KL(p ‖ q) · (1 − p_y).

The first term is the configured loss, which is the paper's for `loss: logistic`.
"""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from robust_transfer.contracts import Batch, ObjectiveTraits
from robust_transfer.errors import require


@dataclass(frozen=True)
class MART:
    """Adversarial training that attends most to misclassified rows (Wang et al., 2020)."""

    weight: float = 5.0
    """The weight of the divergence, which the paper calls λ."""

    traits = ObjectiveTraits(kinds=("binary", "multiclass"))

    def __post_init__(self) -> None:
        require(0 <= self.weight < math.inf, "weight must be finite and not negative.")

    def value(self, batch: Batch) -> Tensor:
        worst, label = batch.attacked(), batch.y[:, None]
        log_q, log_p = _log_probabilities(batch.outputs(worst)), _log_probabilities(batch.outputs())
        rival = log_q.scatter(1, label, -math.inf).argmax(dim=1, keepdim=True)
        # 1 − q_rival is summed over the other classes, so its logarithm stays finite.
        margin_term = -log_q.scatter(1, rival, -math.inf).logsumexp(dim=1)
        divergence = (log_p.exp() * (log_p - log_q)).sum(dim=1)
        doubt = 1 - log_p.gather(1, label)[:, 0].exp()
        return batch.loss(worst) + margin_term + self.weight * divergence * doubt


def _log_probabilities(outputs: Tensor) -> Tensor:
    logits = functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
    return logits.log_softmax(dim=1)


OFFERS = {"mart": MART}
