"""Rules for activation functions."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robust_transfer.nn.box import Box
from robust_transfer.nn.relaxations import Lines, Step
from robust_transfer.nn.rules.elementwise import Curve, ElementwiseRule


class _Increasing(ElementwiseRule):
    def interval(self, layer: Any, box: Box) -> Box:
        clean = box.clean.clone() if getattr(layer, "inplace", False) else box.clean
        return Box.between(layer(clean), layer(box.lower), layer(box.upper))


class ReLU(_Increasing):
    module = nn.ReLU
    calls = ("relu",)

    def curve(self, layer: Any) -> Curve:
        return Curve(slope=1.0, curvature=0.0, breaks=(0.0,))

    def relax(self, layer: Any, box: Box) -> list[Step]:
        """The chord above, and below whichever of 0 and the identity leaves less area."""
        lower, upper, clean = box.lower, box.upper, box.clean
        free, active = ~((lower >= 0) | (upper <= 0)), (lower >= 0).to(clean.dtype)
        chord = (upper / (upper - lower)).where(free, active)
        slope = (upper > -lower).to(clean.dtype).where(free, active)
        above = chord * (clean - lower.where(free, 0.0)) - clean.relu()
        return [Lines(slope, slope * clean - clean.relu(), chord, above, clean, free, box=box)]

    def looseness(self, lower: Tensor, upper: Tensor) -> Tensor:
        """A unit of known sign is exact already."""
        return (-lower).relu() * upper.relu() / (upper - lower)


class Tanh(_Increasing):
    module: ClassVar[type[nn.Module]] = nn.Tanh
    calls = ("tanh",)
    stretch = 1.0

    def curve(self, layer: Any) -> Curve:
        return Curve(slope=self.stretch**-2, breaks=())

    def relax(self, layer: Any, box: Box) -> list[Step]:
        """Two parallel lines with the chord's slope.

        The curve is furthest from such a line at an end, or where it has that slope itself.
        """
        lower, upper, clean, stretch = box.lower, box.upper, box.clean, self.stretch
        chord = ((layer(upper) - layer(lower)) / (upper - lower)).where(upper > lower, 0.0)
        slope = chord.clamp(0, stretch**-2)
        # tanh' = 1 / cosh². Unlike 1 − tanh², this stays accurate for tiny slopes.
        turn = stretch * (slope * stretch**2).rsqrt().acosh()
        points = torch.stack([lower, upper, turn.clamp(lower, upper), (-turn).clamp(lower, upper)])
        gaps = layer(points) - layer(clean) - slope * (points - clean)
        return [Lines(slope, gaps.amin(dim=0), slope, gaps.amax(dim=0), clean)]


class Sigmoid(Tanh):
    module = nn.Sigmoid
    calls = ("sigmoid",)
    stretch = 2.0  # sigmoid(z) = (1 + tanh(z / 2)) / 2


class LeakyReLU(ElementwiseRule):
    module = nn.LeakyReLU
    arguments = ("negative_slope",)
    calls = ("leaky_relu",)

    def curve(self, layer: Any) -> Curve:
        return Curve(slope=max(1.0, abs(layer.negative_slope)), curvature=0.0, breaks=(0.0,))


class Hardtanh(_Increasing):
    """Also a clamp between two numbers, either of which may be missing."""

    module: ClassVar[type[nn.Module]] = nn.Hardtanh
    arguments: ClassVar[tuple[str, ...]] = ("min_val", "max_val")
    calls: ClassVar[tuple[str, ...]] = ("hardtanh", "clamp", "clamp_min", "clamp_max")

    def curve(self, layer: Any) -> Curve:
        return Curve(slope=1.0, curvature=0.0, breaks=(layer.min_val, layer.max_val))

    def from_call(self, name: str, arguments: dict[str, Any]) -> nn.Module | None:
        far = torch.finfo(torch.float32).max
        low = arguments.get("min_val", arguments.get("min", -far))
        high = arguments.get("max_val", arguments.get("max", far))
        if isinstance(low, Tensor) or isinstance(high, Tensor) or not low < high:
            return None
        return nn.ReLU() if (low, high) == (0, far) else nn.Hardtanh(max(low, -far), min(high, far))


class ReLU6(Hardtanh):
    module = nn.ReLU6
    arguments = ()
    calls = ()

    def accepts(self, layer: Any) -> bool:
        return (layer.min_val, layer.max_val) == (0, 6)


class ELU(ElementwiseRule):
    module = nn.ELU
    arguments = ("alpha",)
    calls = ("elu",)

    def curve(self, layer: Any) -> Curve:
        return Curve(slope=max(1.0, abs(layer.alpha)), curvature=abs(layer.alpha), breaks=(0.0,))


class Softplus(_Increasing):
    module = nn.Softplus
    arguments = ("beta", "threshold")
    calls = ("softplus",)

    def accepts(self, layer: Any) -> bool:
        """It jumps to the identity at the threshold: from 20 on, by less than float32 shows."""
        return bool(layer.threshold >= 20 and 0 < layer.beta < math.inf)

    def curve(self, layer: Any) -> Curve:
        return Curve(slope=1.0, curvature=layer.beta / 4, breaks=())


class GELU(ElementwiseRule):
    module = nn.GELU
    arguments = ("approximate",)
    calls = ("gelu",)

    def curve(self, layer: Any) -> Curve:
        lowest = -0.7517915247 if layer.approximate == "none" else -0.7524614221
        return Curve(slope=1.13, curvature=0.8, breaks=(lowest,))


class SiLU(ElementwiseRule):
    module = nn.SiLU
    calls = ("silu",)

    def curve(self, layer: Any) -> Curve:
        return Curve(slope=1.1, curvature=0.5, breaks=(-1.2784645428,))


RULES = (ReLU, Tanh, Sigmoid, LeakyReLU, Hardtanh, ReLU6, ELU, Softplus, GELU, SiLU)
