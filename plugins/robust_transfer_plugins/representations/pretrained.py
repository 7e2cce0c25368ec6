"""An auxiliary model's features, frozen."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from torch import nn

from robust_transfer.contracts import Auxiliary
from robust_transfer.errors import InputError, require
from robust_transfer.nn import Frozen

_UNBOUND = "The representation pretrained needs a trained model. Name one under `auxiliary`."


@dataclass(frozen=True)
class Pretrained:
    """What an auxiliary model feeds its last linear layer. It takes the place of stage 1."""

    index: int = 0
    """Which of the auxiliary models, counted from 0."""
    model: Auxiliary | None = field(default=None, init=False, repr=False, compare=False)

    frozen = True

    def for_auxiliary(self, models: Sequence[Auxiliary]) -> Self:
        require(models, _UNBOUND)
        require(
            0 <= self.index < len(models),
            f"representation.index must be 0 to {len(models) - 1}, not {self.index}.",
        )
        require(
            models[self.index].body is not None,
            "The representation pretrained needs a model that is already trained. To learn "
            "features from source tasks, use mtrl with a representation such as mlp.",
        )
        bound = replace(self)
        object.__setattr__(bound, "model", models[self.index])
        return bound

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        if self.model is None or self.model.body is None:
            raise InputError(_UNBOUND)
        return Frozen(copy.deepcopy(nn.Sequential(self.model.inputs, self.model.body)))


OFFERS = {"pretrained": Pretrained}
