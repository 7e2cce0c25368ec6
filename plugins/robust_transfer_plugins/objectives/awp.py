"""Adversarial weight perturbation (Wu, Xia and Wang, 2020).

After the inputs are attacked, each layer's weights w take one step up the batch's gradient g, to
w + gamma · ‖w‖ · g / ‖g‖. The gradient there then updates w. Biases and the scales of
normalising layers are not moved.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from robust_transfer.contracts import Batch, Objective, ObjectiveTraits, traits_of
from robust_transfer.errors import require
from robust_transfer_plugins.objectives.plain import Adversarial

_ADVERSARIAL = Adversarial()


@dataclass(frozen=True)
class AWP:
    """Another objective, at the worst weights nearby (Wu, Xia and Wang, 2020)."""

    gamma: float = 0.01
    """How far a layer's weights move, as a share of their norm."""
    base: Objective = _ADVERSARIAL
    """The objective that is evaluated at the perturbed weights."""

    def __post_init__(self) -> None:
        require(0 <= self.gamma < math.inf, "gamma must be finite and not negative.")

    @property
    def traits(self) -> ObjectiveTraits:
        return replace(traits_of(self.base), plain_loss=None)

    def value(self, batch: Batch) -> Tensor:
        return self.base.value(batch.shifted(self.ascent))

    def ascent(self, batch: Batch) -> dict[str, Tensor]:
        gradients = batch.weight_gradients(self.base.value)
        return {
            name: self.gamma * batch.weights[name].detach().norm() * g / g.norm().clamp(min=1e-20)
            for name, g in gradients.items()
            if g.ndim > 1
        }


OFFERS = {"awp": AWP}
