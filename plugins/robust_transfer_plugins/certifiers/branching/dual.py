"""Lower bounds on many parts of a row's set at once: β-CROWN (Wang et al., 2021).

Each column of a tensor is one problem. A unit has one dual variable in it: the slope α of its lower
line if its sign is open, and otherwise the multiplier β of the constraint on its sign. Any such
values give a valid bound. They are sought in single precision, and the bound that they give is
then computed in double.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from robust_transfer_plugins.certifiers.branching.network import Layer, Network

SLOPE_RATE, MULTIPLIER_RATE, LAST_RATE = 0.2, 0.25, 0.2  # the last is a share of the first two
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
    """The lines that hold for `lower` ≤ values ≤ `upper`, in the precision of these ends."""

    def __init__(self, network: Network, layers: list[Layer], lower: Tensor, upper: Tensor) -> None:
        self.network, self.layers, inputs = network, layers, network.inputs
        self.centre = (upper[:inputs] + lower[:inputs]) / 2
        self.radius = (upper[:inputs] - lower[:inputs]) / 2
        below, above = -lower[inputs:].clamp(max=0), upper[inputs:].clamp(min=0)
        self.chord = (above / (above + below)).nan_to_num_(0.0)
        self.offset = self.chord * below
        self.open = below.sign() * above.sign()
        self.signed = 1 - self.open
        self.others = (~network.relu[: len(below)]).nonzero()[:, 0]
        if len(self.others):
            lines = network.lines[:, self.others, None].to(lower)
            self.chord[self.others], self.offset[self.others] = lines[1], lines[2]
            self.open[self.others], self.signed[self.others] = 1.0, 0.0
        self.slope, self.rising = torch.empty_like(below), torch.empty_like(below)

    def first_dual(self) -> Tensor:
        """CROWN's choice of slopes, and no multipliers."""
        return self.allowed(self.chord.round() * self.open)

    def limits(self) -> tuple[Tensor, Tensor]:
        active, far = self.signed * self.chord, torch.finfo(torch.float32).max
        least, most = -far * active, self.open + far * (self.signed - active)
        if len(self.others):
            slopes = self.network.lines[0, self.others, None].to(least)
            least[self.others] = most[self.others] = slopes
        return least, most

    def allowed(self, dual: Tensor) -> Tensor:
        return dual.to(self.chord).clamp(*self.limits())

    def backward(self, objective: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes on all values, and the bound less the inputs' and the upper lines' terms."""
        slopes, inputs = objective.clone(), self.network.inputs
        outputs, multipliers = slopes[inputs:], dual * self.signed
        for layer in reversed(self.layers):
            at = layer.units
            own, rising = outputs[at], self.rising[at]
            torch.gt(own, 0, out=rising).mul_(self.open[at])
            slope = torch.lerp(self.chord[at], dual[at], rising, out=self.slope[at])
            before = multipliers[at].addcmul_(own, slope)
            layer.backward.add_product(slopes[layer.reads], before)
        return slopes, multipliers

    def bound(self, slopes: Tensor, before: Tensor, bias: Tensor) -> Tensor:
        network = self.network
        first, outputs = slopes[: network.inputs], slopes[network.inputs :]
        least = (first * self.centre).sum(dim=0) - (first.abs() * self.radius).sum(dim=0)
        if network.ball:
            x = network.relaxation.start.clean
            least = -network.ball.support(x, -network.spread(first)[None])[0].to(least)
        return least + (outputs.clamp(max=0) * self.offset).sum(dim=0) + bias.to(before) @ before

    def forward(self, slopes: Tensor, bias: Tensor) -> Tensor:
        """Where the last backward pass is least. A unit's input is also its dual's gradient."""
        network, inputs = self.network, self.network.inputs
        values, primal = torch.empty_like(slopes), torch.empty_like(slopes)
        if network.ball:
            x = network.relaxation.start.clean
            rows = x.expand(slopes.shape[1], *x.shape[1:])
            far = network.ball.extreme(rows, -network.spread(slopes[:inputs]).view_as(rows))
            values[:inputs] = (far - x).flatten(1)[:, network.free].T
        else:
            torch.addcmul(
                self.centre, self.radius, slopes[:inputs].sign(), value=-1, out=values[:inputs]
            )
        primal[:inputs], primal[inputs:] = values[:inputs], bias[:, None]
        units, outputs = primal[inputs:], values[inputs:]
        torch.addcmul(self.offset, self.offset, self.rising, value=-1, out=outputs)
        for layer in self.layers:
            own = units[layer.units]
            layer.forward.add_product(own, values[layer.reads])
            outputs[layer.units].addcmul_(own, self.slope[layer.units])
        return primal


def step_work(network: Network, layers: list[Layer]) -> tuple[float, float]:
    """The work of one step: for each column, and for the call."""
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
    exact: bool = True,
) -> Solution:
    """Bound `sign` times the functions `index` of a layer, each on its column's part of the set."""
    layers = [one for one in network.layers if one.units.stop <= layer.units.start]
    inputs, size = network.inputs, network.inputs + layer.units.start
    each, call = step_work(network, layers)
    meter.left -= (steps + 3) * (each * len(index) + call)
    objective = layer.weight.new_zeros(size, len(index))
    objective[layer.reads] = layer.weight[index].T * sign
    bias = torch.cat([layer.bias[:0], *(one.bias for one in layers)])
    lower, upper = lower[:size], upper[:size]
    primal = lower
    if steps or not exact:
        quick, rough = Pass(network, layers, lower, upper), objective.float()
        dual = quick.first_dual() if dual is None else quick.allowed(dual[: size - inputs])
    if steps:
        dual, primal = _ascend(quick, rough, bias.float(), dual, steps)
    last = Pass(network, layers, lower.double(), upper.double()) if exact else quick
    dual = last.first_dual() if dual is None else last.allowed(dual)
    slopes, before = last.backward(objective.to(dual), dual)
    bound = last.bound(slopes, before, bias) + sign * layer.bias[index]
    return Solution(dual.float(), bound.where(bound.isfinite(), -torch.inf), slopes.float(), primal)


def _ascend(
    lines: Pass, objective: Tensor, bias: Tensor, dual: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Adam. A multiplier's steps are in proportion to the slopes that reach its layer."""
    inputs, limits = lines.network.inputs, lines.limits()
    for step in range(steps):
        slopes, _ = lines.backward(objective, dual)
        primal = lines.forward(slopes, bias)
        gradient = primal[inputs:] * (lines.rising + lines.signed)
        if step == 0:
            size = slopes[inputs:].abs()
            for layer in lines.layers:
                size[layer.units] += size[layer.units].mean(dim=0)
            rate = (SLOPE_RATE * lines.open).addcmul_(size, lines.signed, value=MULTIPLIER_RATE)
            average, mean, square = primal, gradient.clone(), gradient.square()
        else:
            average.lerp_(primal, max(0.25, 1 / (step + 1)))
            mean.lerp_(gradient, 0.5)
            square.lerp_(gradient.square_(), max(0.2, 1 / (step + 1)))
        change = square.add_(1e-30).rsqrt().mul_(mean)
        dual.addcmul_(change, rate, value=LAST_RATE ** (step / steps)).clamp_(*limits)
    return dual.nan_to_num_(0.0), average
