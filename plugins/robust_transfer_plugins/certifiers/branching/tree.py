"""The parts of one row's set that are still open, and how they are split."""

import heapq
import itertools
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from robust_transfer.nn.cost import chunks
from robust_transfer_plugins.certifiers.branching.dual import (
    Meter,
    Pass,
    Solution,
    solve,
    step_work,
)
from robust_transfer_plugins.certifiers.branching.network import Network

BATCH_VALUES = 2**17  # in the domains that are bounded at one time, to stay near the cache
RANGE_STEPS, ROOT_STEPS, STEPS = 12, 30, 6  # of Adam: for a unit's range, the whole set and a part
FEW_INPUTS = 10  # beyond which no input is split
UNITS_PER_INPUT = 2  # with fewer open ReLUs than this, they are split instead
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
        self.open = 0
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
            self._tighten(lower, upper, steps)
        lower, upper = lower.repeat(count, 1), upper.repeat(count, 1)
        output = torch.arange(count, device=bound.device)
        dual = Pass(network, network.layers, lower.T, upper.T).first_dual().T
        self._push(Domains(output, bound, lower, upper, dual, output, lower), ROOT_STEPS)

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
        """Whether the work that is left would pay for splitting each open part once."""
        each, _ = step_work(self.network, self.network.layers)
        return 2 * self.open * (STEPS + 3) * each < self.meter.left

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
        after = self._push(domains, 20 * STEPS)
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
            self._tighten(lower, upper, 0)
            halves.lower[~by_unit], halves.upper[~by_unit] = lower, upper
            # A slope means nothing as the multiplier of a unit whose sign has become known.
            halves.dual[~by_unit] *= ((lower < 0) & (upper > 0))[:, inputs:]
        return halves

    def _tighten(self, lower: Tensor, upper: Tensor, steps: int) -> None:
        """Narrow the ranges of the ReLUs whose sign is open, layer by layer, in place."""
        network, across = self.network, (lower.T, upper.T)
        for layer in network.layers[bool(steps) and len(lower) == 1 :]:
            at = slice(network.inputs + layer.units.start, network.inputs + layer.units.stop)
            low, high = lower[:, at], upper[:, at]
            rows, units = ((low < 0) & (high > 0)).nonzero(as_tuple=True)
            for part in chunks(len(units), 2 * at.start, BATCH_VALUES):
                row, unit = rows[part], units[part]
                sign = network.lower.new_tensor([1, -1]).repeat_interleave(len(unit))
                ends = [end[: at.start] for end in across]
                if len(lower) > 1:
                    ends = [end.gather(1, row.repeat(2).expand(at.start, -1)) for end in ends]
                else:
                    ends = [end.repeat(1, len(sign)) for end in ends]
                found = solve(network, self.meter, layer, unit.repeat(2), sign, *ends, None, steps)
                least, most = _rounded_down(found.bound).chunk(2)
                low[row, unit] = low[row, unit].maximum(least)
                high[row, unit] = high[row, unit].minimum(-most)

    def _push(self, domains: Domains, steps: int) -> Tensor:
        """Bound the domains, and keep those that stay open."""
        network, sign = self.network, torch.ones_like(domains.bound)
        lower, upper, dual = (
            v.T.contiguous() for v in (domains.lower, domains.upper, domains.dual)
        )
        found = solve(
            network, self.meter, network.outputs, domains.output, sign, lower, upper, dual, steps
        )
        bound = domains.bound.maximum(found.bound)
        domains = replace(
            domains,
            bound=bound,
            dual=found.dual.T,
            split=self._choose(lower, upper, found),
            minimiser=found.primal[: network.inputs].T,
        )
        room = bound - self.goal[domains.output]
        closed = room > 0
        self.settled.scatter_reduce_(0, domains.output[closed], bound[closed], "amin")
        order = room.argsort(stable=True)[: int((~closed).sum())]
        self.open += len(order)
        for part in order.split(self.batch // 8) if len(order) else ():
            heapq.heappush(self.heap, (float(room[part[0]]), next(self._order), domains[part]))
        return bound

    def _choose(self, lower: Tensor, upper: Tensor, found: Solution) -> Tensor:
        """The ReLU whose upper line costs most (BaBSR), or the input behind such costs."""
        network, inputs = self.network, self.network.inputs
        below, above = -lower[inputs:].clamp(max=0), upper[inputs:].clamp(min=0)
        chord = (above / (above + below)).nan_to_num_(0.0)
        height, slopes = chord * below, found.slopes[inputs:]
        cost = height * ((-slopes).relu() + 1e-4 * slopes.abs() + 1e-12)
        most, unit = cost.nan_to_num_(0.0).max(dim=0)
        split = (unit + inputs).where(most > 0, -1)
        if network.ball or inputs > FEW_INPUTS:
            return split
        many = (height > 0).sum(dim=0) > UNITS_PER_INPUT * inputs
        if not many.any():
            return split
        # Each unit's cost is shared among the inputs, by how much of its range they account for.
        width = upper[:inputs] - lower[:inputs]
        values = lower.new_zeros(len(lower), inputs, lower.shape[1])
        values[:inputs] = torch.diag_embed(width.T).permute(1, 2, 0)
        shares = torch.zeros_like(values[inputs:])
        for layer in network.layers:
            own = shares[layer.units]
            layer.forward.add_product(own.flatten(1), values[layer.reads].flatten(1))
            values[inputs:][layer.units] = own * chord[layer.units, None]
        shares = shares.abs_() / shares.sum(dim=1, keepdim=True).clamp(min=1e-30)
        blame = (shares * cost[:, None]).sum(dim=0)
        return blame.argmax(dim=0).where(many, split)


def _rounded_down(values: Tensor) -> Tensor:
    rounded = values.float()
    return rounded.where(rounded <= values, rounded.nextafter(torch.full_like(rounded, -torch.inf)))
