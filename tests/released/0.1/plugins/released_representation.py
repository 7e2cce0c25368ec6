"""A robust-transfer representation. Its fields are its config keys."""

import math
from dataclasses import dataclass

from torch import nn

from robust_transfer import hookimpl


@dataclass(frozen=True)
class ReleasedRepresentationRepresentation:
    """One layer of tanh units."""

    features: int = 32
    normalize: bool = True

    def build(self, shape: tuple[int, ...]) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), self.features), nn.Tanh())


@hookimpl
def register_representations():
    return {"released_representation": ReleasedRepresentationRepresentation}
