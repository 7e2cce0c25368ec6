"""Lower bounds on many parts of a row's set at once: β-CROWN (Wang et al., 2021).

Tensors are (values or units, parts, problems). In each problem a unit has one dual variable: the
slope α of its lower line if its sign is open, and otherwise the multiplier β of the constraint on
its sign. Any such values give a valid bound. They are sought in single precision, and the bound
that they give is then computed in double.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer_plugins.certifiers.branching.network import Layer, Network

SLOPE_RATE, MULTIPLIER_RATE = 0.2, 0.4
LAST_RATE = 0.2  # the share of those rates at the end of a run, or after 30 steps of a longer one
VALUE_WORK = 300  # multiply-adds that take as long as all that one step does to one value
LAYER_WORK = 1.5e6  # and as long as calling the operations of one layer
BALL_WORK = 10  # a ball's extreme point costs this many times a step's other work on the inputs


@dataclass
class Meter:
    """The work that a row has left, in multiply-adds."""

    left: float


@dataclass(frozen=True, eq=False)
class Solution:
    dual: Tensor
    bound: Tensor
    slopes: Tensor
    """The bound's slope on each value."""
    primal: Tensor
    """The free inputs' changes and the units' inputs at the relaxation's minimum, roughly."""


class Pass:
    """The lines that hold for `lower` ≤ values ≤ `upper`, in the precision of these ends.

    The ends are (values, parts, 1), and all the problems on a part share its lines.
    """

    def __init__(self, network: Network, layers: list[Layer], lower: Tensor, upper: Tensor) -> None:
        self.network, self.layers, inputs = network, layers, network.inputs
        self.bias = torch.cat([network.lower[:0], *(layer.bias for layer in layers)]).to(lower)
        self.centre = (upper[:inputs] + lower[:inputs]) / 2
        self.radius = (upper[:inputs] - lower[:inputs]) / 2
        below, above = -lower[inputs:].clamp(max=0), upper[inputs:].clamp(min=0)
        self.chord = (above / (above + below)).nan_to_num_(0.0)
        self.offset = self.chord * below
        self.open = below.sign() * above.sign()
        self.signed = 1 - self.open
        active, far = self.signed * self.chord, torch.finfo(torch.float32).max
        self.least, self.most = -far * active, self.open + far * (self.signed - active)
        """The values of the duals for which a bound holds."""
        if len(others := (~network.relu[: len(below)]).nonzero()[:, 0]):
            slope, self.chord[others], self.offset[others] = network.lines[
                :, others, None, None
            ].to(lower)
            self.open[others], self.signed[others] = 1.0, 0.0
            self.least[others] = self.most[others] = slope

    def allowed(self, dual: Tensor | None = None) -> Tensor:
        """The nearest valid duals. Without any, CROWN's choice of slopes and no multipliers."""
        dual = self.chord.round() * self.open if dual is None else dual.to(self.chord)
        return dual.clamp(self.least, self.most)

    def backward(self, objective: Tensor, dual: Tensor) -> "Slopes":
        values = objective.clone()
        outputs = values[self.network.inputs :]
        inputs, lines, lower = outputs.new_empty(3, *outputs.shape)
        multipliers = dual * self.signed
        for layer in reversed(self.layers):
            at = layer.units
            torch.gt(outputs[at], 0, out=lower[at]).mul_(self.open[at])
            torch.lerp(self.chord[at], dual[at], lower[at], out=lines[at])
            torch.addcmul(multipliers[at], outputs[at], lines[at], out=inputs[at])
            layer.backward.add_product(values[layer.reads], inputs[at])
        return Slopes(values, inputs, lines, lower)

    def bound(self, slopes: "Slopes") -> Tensor:
        network = self.network
        first, outputs = slopes.values[: network.inputs], slopes.values[network.inputs :]
        if network.ball:
            x = network.relaxation.start.clean
            least = -network.ball.support(x, -network.spread(first)[None]).view_as(first[0])
        else:
            least = (first * self.centre - first.abs() * self.radius).sum(dim=0)
        offsets = outputs.clamp(max=0).mul_(self.offset).sum(dim=0)
        return least + offsets + (self.bias @ slopes.inputs.flatten(1)).view_as(least)

    def forward(self, slopes: "Slopes") -> Tensor:
        """The free inputs' changes and the units' inputs at which a backward pass is least."""
        network, inputs = self.network, self.network.inputs
        first, values = slopes.values[:inputs], torch.empty_like(slopes.values)
        if network.ball:
            x = network.relaxation.start.clean
            rows = x.expand(first[0].numel(), *x.shape[1:])
            far = network.ball.extreme(rows, -network.spread(first).view_as(rows))
            values[:inputs] = (far - x).flatten(1)[:, network.free].T.reshape(first.shape)
        else:
            torch.addcmul(self.centre, self.radius, first.sign(), value=-1, out=values[:inputs])
        primal = torch.empty_like(values)
        primal[:inputs], primal[inputs:] = values[:inputs], self.bias[:, None, None]
        units, outputs = primal[inputs:], values[inputs:]
        torch.addcmul(self.offset, self.offset, slopes.lower, value=-1, out=outputs)
        for layer in self.layers:
            layer.forward.add_product(units[layer.units], values[layer.reads])
            outputs[layer.units].addcmul_(units[layer.units], slopes.lines[layer.units])
        return primal


@dataclass(frozen=True, eq=False)
class Slopes:
    """What a backward pass leaves."""

    values: Tensor
    inputs: Tensor
    """The slopes on the units' inputs."""
    lines: Tensor
    lower: Tensor
    """The slope of the line that each unit took, and 1 where that is the lower of two."""


def step_work(network: Network, layers: list[Layer]) -> tuple[float, float]:
    """The work of one step: for each problem, and for the call."""
    inputs = network.inputs * (BALL_WORK if network.ball else 0.3)
    values = inputs + (layers[-1].units.stop if layers else 0)
    products = sum(layer.forward.work + layer.backward.work for layer in layers)
    return products + VALUE_WORK * values, LAYER_WORK * (len(layers) + (12 if network.ball else 2))


def solve(
    network: Network,
    meter: Meter,
    layer: Layer,
    index: Tensor,
    sign: Tensor,
    lower: Tensor,
    upper: Tensor,
    dual: Tensor | None,
    steps: int,
) -> Solution:
    """Bound `sign` times a layer's functions `index` (parts, problems) on each part of the set.

    The ends and the duals to start from are (parts, values) and (parts, units).
    """
    layers = [one for one in network.layers if one.units.stop <= layer.units.start]
    size, (each, call) = network.inputs + layer.units.start, step_work(network, layers)
    meter.left -= each * ((steps + 1) * index.numel() + 2 * len(index)) + (steps + 2) * call
    objective = layer.weight.new_zeros(size, *index.shape)
    objective[layer.reads] = layer.weight[index].permute(2, 0, 1) * sign
    lower, upper = (end[:, :size].T.contiguous()[..., None] for end in (lower, upper))
    dual, primal = None if dual is None else dual.T.contiguous()[..., None], lower
    if steps:
        quick = Pass(network, layers, lower, upper)
        dual, primal = _ascend(quick, objective.float(), quick.allowed(dual), steps)
    exact = Pass(network, layers, lower.double(), upper.double())
    dual = exact.allowed(dual)
    slopes = exact.backward(objective, dual)
    bound = exact.bound(slopes) + sign * layer.bias[index]
    return Solution(dual, bound.where(bound.isfinite(), -torch.inf), slopes.values, primal)


def _ascend(lines: Pass, objective: Tensor, dual: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Adam. Returns the duals, and the average of the minimisers on the way.

    A unit's input at the minimiser is its dual's gradient, up to a factor that Adam cancels.
    """
    inputs = lines.network.inputs
    dual = dual.expand_as(objective[inputs:]).contiguous()
    for step in range(steps):
        slopes = lines.backward(objective, dual)
        primal = lines.forward(slopes)
        gradient = primal[inputs:] * (slopes.lower + lines.signed)
        if step == 0:
            size = slopes.values[inputs:].abs()  # which sets the scale of a multiplier
            for layer in lines.layers:
                size[layer.units] += size[layer.units].mean(dim=0)
            rate = torch.addcmul(SLOPE_RATE * lines.open, size, lines.signed, value=MULTIPLIER_RATE)
            average, mean, square = primal, gradient.clone(), gradient.square()
        else:
            average.lerp_(primal, max(0.25, 1 / (step + 1)))
            mean.lerp_(gradient, 0.5)
            square.lerp_(gradient.square_(), max(0.2, 1 / (step + 1)))
        change = square.add_(1e-30).rsqrt().mul_(mean)
        dual.addcmul_(change, rate, value=LAST_RATE ** (step / min(steps, 30)))
        dual.clamp_(lines.least, lines.most)
    return dual.nan_to_num_(0.0), average
