"""Adversarial logit pairing (Kannan, Kurakin and Goodfellow, 2018) as an objective.

robust-transfer run quickstart --plugin examples/logit_pairing.py \
    "algorithm.target.objective={name: pairing, weight: 1}"
"""

from dataclasses import dataclass

from robust_transfer import hookimpl


@dataclass(frozen=True)
class Pairing:
    """The attacked loss, plus the squared distance between attacked and clean outputs."""

    weight: float = 0.5

    def value(self, batch):
        worst = batch.attacked()
        gap = batch.outputs(worst) - batch.outputs(batch.x)
        return batch.loss(worst) + self.weight * gap.square().sum(1)


@hookimpl
def register_objectives():
    return {"pairing": Pairing}
