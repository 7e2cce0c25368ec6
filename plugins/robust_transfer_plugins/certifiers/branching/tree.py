"""The parts of one row's set that are still open, and how they are split."""

import heapq
import itertools
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from robust_transfer.nn.cost import chunks
from robust_transfer_plugins.certifiers.branching.dual import (
    Meter,
    Pass,
    solve,
    step_work,
)
from robust_transfer_plugins.certifiers.branching.network import Layer, Network

BATCH_VALUES = 2**17  # in the domains that are bounded at one time, to stay near the cache
RANGE_STEPS, ROOT_STEPS, STEPS = 12, 30, 3  # of Adam: for a unit's range, the whole set and a part
LEAF_STEPS = 90  # for a part that cannot be split
TELLING = 100  # parts for each root, from which on the pace of a proof can be judged
FEW_INPUTS = 24  # beyond which no input is split
UNITS_PER_INPUT = 3  # with fewer open ReLUs than this, they are split instead
HELD_VALUES = 2**25  # in all open domains. Beyond it, those that are nearest to a proof go first


@dataclass(frozen=True, eq=False)
class Domains:
    """Parts of the set, one a row. Each is to be bounded for one of the network's outputs."""

    output: Tensor
    bound: Tensor
    lower: Tensor
    upper: Tensor
    """Ranges as in `Network`, rounded outwards to single precision."""
    dual: Tensor
    split: Tensor
    """The value to split next, or -1 if there is none."""
    minimiser: Tensor
    """The free inputs' changes at which the relaxation is least."""

    def __len__(self) -> int:
        return len(self.bound)

    def __getitem__(self, index: Tensor) -> Self:
        return type(self)(*(values.index_select(0, index) for values in vars(self).values()))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


class Tree:
    """Splits the set until every part has a bound above its output's goal, worst parts first."""

    def __init__(self, network: Network, goal: Tensor, meter: Meter) -> None:
        self.network, self.goal, self.meter = network, goal, meter
        self.batch = max(16, min(1024, BATCH_VALUES // len(network.lower) // 16 * 16))
        self.settled = torch.full_like(goal, torch.inf)
        """For each output, the least bound of the parts that are closed."""
        self.heap: list[tuple[float, int, Domains]] = []
        self.open = self.bounded = self.roots = 0
        """How many parts are open, have been bounded, and were open before the first split."""
        self.first_room = 0.0
        self.stuck = False
        """Whether a part that cannot be split has stopped short of its goal."""
        self._order = itertools.count()

    def plant(self, bound: Tensor) -> None:
        """Start from the whole set, whose outputs are known to be at least `bound`."""
        network, count = self.network, len(bound)
        lower, upper = _rounded_down(network.lower)[None], -_rounded_down(-network.upper)[None]
        each, call = step_work(network, network.layers)
        later = sum(len(layer.bias) for layer in network.layers[1:])
        affordable = self.meter.left / 2 / (each * later + call * len(network.layers) / 2) - 3
        if (steps := min(RANGE_STEPS, int(affordable))) > 1:
            self._tighten(lower, upper, network.layers[1:], steps)
        lower, upper = lower.repeat(count, 1), upper.repeat(count, 1)
        output = torch.arange(count, device=bound.device)
        lines = Pass(network, network.layers, lower.T[..., None], upper.T[..., None])
        dual = lines.allowed()[..., 0].T
        self._push(Domains(output, bound, lower, upper, dual, output, lower), ROOT_STEPS)
        self.roots, self.first_room = self.open, self.heap[0][0] if self.heap else 0.0

    def grow(self) -> None:
        """Split a batch of open parts in two, and bound the halves."""
        crowded, parts = self.open * len(self.network.lower) > HELD_VALUES, list[Domains]()
        if crowded:
            self.heap.sort()  # a sorted list is a heap
        while self.heap and 4 * sum(map(len, parts)) < 1.5 * self.batch:
            parts.append((self.heap.pop() if crowded else heapq.heappop(self.heap))[2])
        domains = Domains.joined(parts)
        self.open -= len(domains)
        ended = domains.split < 0
        if ended.any():
            self._finish(domains[ended.nonzero()[:, 0]])
        if not ended.all():
            self._push(self._halves(domains[(~ended).nonzero()[:, 0]]), STEPS)

    def within_reach(self) -> bool:
        """Whether the work that is left may be enough for a proof.

        The worst bound gains about the same each time that the tree doubles. It may treble.
        """
        each, _ = step_work(self.network, self.network.layers)
        affordable, room = self.meter.left / ((STEPS + 3) * each), self.heap[0][0]
        if self.bounded < TELLING * self.roots:
            return 2 * self.open < affordable
        pace = (room - self.first_room) / math.log(self.bounded / self.roots)
        promise = 3 * pace * math.log1p(affordable / self.bounded)
        return 2 * self.open < affordable and room + promise >= 0

    def worst(self, count: int) -> Domains:
        parts = [part for _, _, part in heapq.nsmallest(2, self.heap)]
        domains = Domains.joined(parts)
        return domains[(domains.bound - self.goal[domains.output]).argsort(stable=True)[:count]]

    def bounds(self) -> Tensor:
        least = self.settled.clone()
        for _, _, part in self.heap:
            least.scatter_reduce_(0, part.output, part.bound, "amin")
        return least

    def _finish(self, domains: Domains) -> None:
        """With nothing left to split, only a longer search for the dual can raise a bound."""
        before = domains.bound
        after = self._push(domains, LEAF_STEPS)
        short = self.goal[domains.output] - after
        self.stuck |= bool((short > 10 * (after - before)).any())

    def _halves(self, domains: Domains) -> Domains:
        inputs, count = self.network.inputs, len(domains)
        halves = Domains.joined([domains, domains])
        rows, at = torch.arange(count, device=domains.split.device), domains.split
        middle = ((domains.lower[rows, at] + domains.upper[rows, at]) / 2).where(at < inputs, 0.0)
        halves.upper[rows, at] = halves.lower[rows + count, at] = middle
        by_unit = halves.split >= inputs
        halves.dual[by_unit, halves.split[by_unit] - inputs] = 0
        if not by_unit.all():  # a smaller box narrows the range of every unit
            lower, upper = halves.lower[~by_unit], halves.upper[~by_unit]
            self._tighten(lower, upper, self.network.layers, 0)
            halves.lower[~by_unit], halves.upper[~by_unit] = lower, upper
            # A slope means nothing as the multiplier of a unit whose sign has become known.
            halves.dual[~by_unit] *= ((lower < 0) & (upper > 0))[:, inputs:]
        return halves

    def _tighten(self, lower: Tensor, upper: Tensor, layers: list[Layer], steps: int) -> None:
        """Narrow the ranges of the ReLUs whose sign is open, layer by layer, in place."""
        network = self.network
        for layer in layers:
            at = slice(network.inputs + layer.units.start, network.inputs + layer.units.stop)
            low, high = lower[:, at], upper[:, at]
            wanted = (low < 0) & (high > 0)
            counts, order = wanted.sum(dim=1), wanted.argsort(dim=1, descending=True, stable=True)
            queue = counts.argsort(descending=True, stable=True)[: int(counts.count_nonzero())]
            while len(queue):  # parts with like counts go together, so that little is padded
                most = int(counts[queue[0]])
                size = max(1, BATCH_VALUES // (2 * most * at.start))
                rows, queue = queue[:size], queue[size:]
                for some in chunks(most, 2 * at.start, BATCH_VALUES):
                    units = order[rows, :most][:, some]
                    sign = network.lower.new_tensor([1, -1]).repeat_interleave(units.shape[1])
                    problems = (units.repeat(1, 2), sign, lower[rows], upper[rows], None, steps)
                    found = solve(network, self.meter, layer, *problems)
                    least, negated = _rounded_down(found.bound).chunk(2, dim=1)
                    cells = (rows[:, None], units)
                    low[cells], high[cells] = low[cells].fmax(least), high[cells].fmin(-negated)

    def _push(self, domains: Domains, steps: int) -> Tensor:
        """Bound the domains, and keep those that stay open."""
        network, one = self.network, self.goal.new_ones(1)
        problems = (domains.output[:, None], one, domains.lower, domains.upper, domains.dual, steps)
        found = solve(network, self.meter, network.outputs, *problems)
        bound = domains.bound.maximum(found.bound[:, 0])
        domains = replace(
            domains,
            bound=bound,
            dual=found.dual[..., 0].T.float().contiguous(),
            split=self._choose(
                domains, found.slopes[network.inputs :, :, 0].T.float().contiguous()
            ),
            minimiser=found.primal[: network.inputs, :, 0].T.contiguous(),
        )
        room = bound - self.goal[domains.output]
        closed = room > 0
        self.settled.scatter_reduce_(0, domains.output[closed], bound[closed], "amin")
        order = room.argsort(stable=True)[: int((~closed).sum())]
        self.open, self.bounded = self.open + len(order), self.bounded + len(domains)
        for part in order.split(self.batch // 8) if len(order) else ():
            heapq.heappush(self.heap, (float(room[part[0]]), next(self._order), domains[part]))
        return bound

    def _choose(self, domains: Domains, slopes: Tensor) -> Tensor:
        """The ReLU whose upper line costs most (BaBSR), or the input behind such costs."""
        network, inputs, lower, upper = (
            self.network,
            self.network.inputs,
            domains.lower,
            domains.upper,
        )
        below, above = -lower[:, inputs:].clamp(max=0), upper[:, inputs:].clamp(min=0)
        chord = (above / (above + below)).nan_to_num_(0.0)
        height = chord * below
        cost = height * ((-slopes).relu() + 1e-4 * slopes.abs() + 1e-12)
        most, unit = cost.nan_to_num_(0.0).max(dim=1)
        split = (unit + inputs).where(most > 0, -1)
        if network.ball or inputs > FEW_INPUTS:
            return split
        many = height.count_nonzero(dim=1) > UNITS_PER_INPUT * inputs
        if not many.any():
            return split
        # Each unit's cost is shared among the inputs, by how much of its range they account for.
        values = lower.new_zeros(lower.shape[1], len(lower), inputs)
        values[:inputs] = torch.diag_embed((upper - lower)[:, :inputs]).transpose(0, 1)
        shares = torch.zeros_like(values[inputs:])
        for layer in network.layers:
            layer.forward.add_product(shares[layer.units], values[layer.reads])
            values[inputs:][layer.units] = shares[layer.units] * chord.T[layer.units, :, None]
        shares = shares.abs_() / shares.sum(dim=2, keepdim=True).clamp(min=1e-30)
        return (shares * cost.T[..., None]).sum(dim=0).argmax(dim=1).where(many, split)


def _rounded_down(values: Tensor) -> Tensor:
    rounded = values.float()
    return rounded.where(rounded <= values, rounded.nextafter(torch.full_like(rounded, -torch.inf)))
