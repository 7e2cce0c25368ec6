"""A rule for the Mish activation (Misra, 2019), and a network that uses it.

robust-transfer run quickstart --plugin examples/mish_layer.py representation=mish_mlp
"""

import math
from dataclasses import dataclass

from torch import nn

from robust_transfer import hookimpl
from robust_transfer.nn import Curve, ElementwiseRule


class MishRule(ElementwiseRule):
    module = nn.Mish
    function = nn.functional.mish

    def curve(self, layer):
        """Mish is smooth. It falls until its one minimum, and rises from there."""
        return Curve(slope=1.09, curvature=0.65, breaks=(-1.1924312145,))


@dataclass(frozen=True)
class MishMLP:
    """One hidden layer of Mish units."""

    features: int = 64

    def build(self, shape):
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), self.features), nn.Mish())


@hookimpl
def register_layers():
    return {"mish": MishRule}


@hookimpl
def register_representations():
    return {"mish_mlp": MishMLP}
