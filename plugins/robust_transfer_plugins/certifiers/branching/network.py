"""One row's network, reduced to the units that are not linear on the row's set.

Every other unit is folded into the weights. What is left is the same for all architectures: a list
of values, first the changes of the free inputs and then the units' outputs, in which each unit's
input is an affine function of the values before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from robust_transfer.contracts import Supported
from robust_transfer.nn.box import flat
from robust_transfer.nn.cost import chunks
from robust_transfer.nn.crown import PASS_VALUES, Relaxation
from robust_transfer.nn.relaxations import Branches, Choices, Lines, Rows, Step, back

SPARSE = 0.25  # the share of nonzero weights below which a sparse product is quicker
HELD_WEIGHTS = 2**25
WEIGHT_WORK = 100  # multiply-adds that take as long as gathering and copying one weight
LARGE = 2**14  # weights in a matrix that is worth making sparse


class Matrix:
    """Products in double precision for proofs, and quicker ones in single for the search."""

    def __init__(self, exact: Tensor) -> None:
        self.exact, self.quick = exact, exact.float()
        self.work = exact.numel()
        self.sparse: tuple[Tensor, Tensor, Tensor] | None = None
        if self.work >= LARGE and int(exact.count_nonzero()) < SPARSE * self.work:
            rows, columns = exact.nonzero(as_tuple=True)
            starts = torch.searchsorted(rows.contiguous(), torch.arange(len(exact)).to(rows))
            self.sparse = (columns.contiguous(), starts, self.quick[rows, columns])
            self.work = 3 * len(rows)

    def add_product(self, total: Tensor, values: Tensor) -> None:
        total, values = total.view(len(total), -1), values.flatten(1)
        if values.dtype == torch.float64:
            total.addmm_(self.exact, values)
        elif self.sparse is None:
            total.addmm_(self.quick, values)
        else:  # a weighted sum of embeddings is torch's quickest sparse product
            columns, starts, weights = self.sparse
            total += functional.embedding_bag(
                columns, values, starts, mode="sum", per_sample_weights=weights
            )


@dataclass(frozen=True, eq=False)
class Layer:
    """Affine functions of the values `reads`. Those of a hidden layer feed the units `units`."""

    units: slice
    reads: slice
    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, units: slice, weight: Tensor, bias: Tensor) -> Self:
        used = (weight != 0).any(dim=0).nonzero()[:, 0]
        reads = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 1)
        return cls(units, reads, weight[:, reads].contiguous(), bias)

    @cached_property
    def forward(self) -> Matrix:
        return Matrix(self.weight)

    @cached_property
    def backward(self) -> Matrix:
        return Matrix(self.weight.T)


@dataclass(frozen=True, eq=False)
class Network:
    """Tensors are doubles with one entry a unit, unless they say otherwise."""

    relaxation: Relaxation
    free: Tensor
    """The inputs that may change, as indices into the flat row."""
    layers: list[Layer]
    outputs: Layer
    lower: Tensor
    upper: Tensor
    """The range of each free input's change, and then of each ReLU's input."""
    relu: Tensor
    """Any other unit keeps the lines that its rule gave: `lines` (3, units) holds the lower slope,
    the upper slope and the upper offset. Its output is shifted so that the lower offset is 0."""
    lines: Tensor

    @classmethod
    def of(cls, relaxation: Relaxation, directions: Tensor) -> Self:
        """From the relaxation of one row, for the outputs `directions` (J, K) · output."""
        start = relaxation.start
        free = (flat(start.radius)[0] > 0).nonzero()[:, 0]
        taps: list[tuple[_Tap, list[Step]]] = []
        path = _tapped(relaxation.path, [], taps)
        taps = [(tap, before) for tap, before in taps if len(tap.kept)]
        clean = torch.cat([start.clean.new_zeros(len(free)), *(tap.output for tap, _ in taps)])

        def weights(path: list[Step], slopes: Tensor) -> Tensor:
            for tap, _ in taps:
                tap.seen = slopes.new_zeros(len(slopes), len(tap.kept))
            first = back(path, slopes[None], {})[0][0].reshape(len(slopes), -1)
            return torch.cat([first[:, free], *(tap.seen for tap, _ in taps)], dim=1)

        layers, count = [], 0
        for tap, before in taps:
            weight = torch.cat([weights(before, ones) for ones in tap.units(relaxation.widest)])
            units, count = slice(count, count + len(weight)), count + len(weight)
            layers.append(Layer.of(units, weight, tap.of(tap.lines.clean) - weight @ clean))
        outputs = relaxation.box.clean
        weight = weights(path, directions.reshape(-1, *outputs.shape[1:]))
        last = Layer.of(slice(count, None), weight, directions @ outputs.flatten() - weight @ clean)
        changes = flat(torch.cat([start.lower, start.upper]) - start.clean)[:, free]
        lower, upper = torch.cat([changes, *(tap.ends for tap, _ in taps)], dim=1)
        table = torch.cat([clean.new_zeros(4, 0), *(tap.table for tap, _ in taps)], dim=1)
        return cls(relaxation, free, layers, last, lower, upper, table[0] > 0, table[1:])

    @property
    def inputs(self) -> int:
        return len(self.free)

    @cached_property
    def ball(self) -> Supported | None:
        """The threat, if its set is smaller than its box and it can say by how much."""
        threat = self.relaxation.threat
        return threat if self.relaxation.start.ball and isinstance(threat, Supported) else None

    def spread(self, changes: Tensor) -> Tensor:
        """(free inputs, ...) as flat rows of doubles, with zeros for the fixed inputs."""
        clean = self.relaxation.start.clean
        rows = clean.new_zeros(changes[0].numel(), clean.numel())
        return rows.index_copy_(1, self.free, changes.flatten(1).T.double())

    def points(self, changes: Tensor) -> Tensor:
        clean = self.relaxation.start.clean
        return clean + self.spread(changes).view(-1, *clean.shape[1:])


def reduction_work(relaxation: Relaxation, share: float = 1.0) -> float:
    """The multiply-adds of `Network.of`, if this share of the nonlinear units were left.

    It is zero if there is nothing to split, and infinite if the network would take too much memory.
    """
    inputs = int(relaxation.start.radius.count_nonzero())
    units = share * sum(int(_kept(lines).sum()) for lines in _all_lines(relaxation.path))
    weights = units * (units + inputs)
    if weights > HELD_WEIGHTS:
        return torch.inf
    return units * relaxation.work + WEIGHT_WORK * weights if inputs else 0.0


def _all_lines(path: list[Step]) -> Iterator[Lines]:
    for step in path:
        if isinstance(step, Branches):
            yield from (lines for branch in step.paths for lines in _all_lines(branch))
        elif isinstance(step, Lines):
            yield step


def _kept(lines: Lines) -> Tensor:
    exact = (lines.lower_offset == 0) & (lines.upper_offset == 0)
    return ~(exact & (lines.lower_slope == lines.upper_slope))


class _Tap:
    """Stands for `Lines` in a backward pass. It keeps the slopes that reach a nonlinear unit."""

    def __init__(self, lines: Lines) -> None:
        self.lines, kept = lines, _kept(lines)
        self.kept = kept.flatten().nonzero()[:, 0]
        self.slope = lines.upper_slope.where(~kept, 0.0)
        self.seen = self.slope[:0]
        clean, below, above = map(self.of, (lines.clean, lines.lower_slope, lines.upper_slope))
        if lines.box is None:
            self.output = below * clean - self.of(lines.lower_offset)
            self.ends = clean.new_zeros(2, len(clean))
        else:
            self.output = clean.relu()
            self.ends = torch.stack([self.of(lines.box.lower), self.of(lines.box.upper)])
        offset = self.output + self.of(lines.upper_offset) - above * clean
        relu = torch.full_like(clean, lines.box is not None)
        self.table = torch.stack([relu, below, above, offset])

    def of(self, values: Tensor) -> Tensor:
        return values.expand_as(self.lines.clean).flatten()[self.kept]

    def units(self, widest: int) -> Iterator[Tensor]:
        """Slopes that pick out each kept unit's input, a few at a time."""
        clean = self.lines.clean
        for part in chunks(len(self.kept), widest, PASS_VALUES):
            index = self.kept[part, None]
            ones = clean.new_zeros(len(index), clean.numel()).scatter_(1, index, 1.0)
            yield ones.view(-1, *clean.shape[1:])

    def select(self, rows: Rows) -> Self:
        return self

    def backward(self, slopes: Tensor, choices: Choices) -> tuple[Tensor, float]:
        if len(self.kept):
            self.seen = self.seen + slopes.reshape(slopes.shape[1], -1)[:, self.kept]
        return slopes * self.slope[:, None], 0.0


def _tapped(
    path: list[Step], before: list[Step], taps: list[tuple[_Tap, list[Step]]]
) -> list[Step]:
    """The path with taps for its lines. `taps` gets each, with all the steps that lead to it."""
    result: list[Step] = []
    for step in path:
        if isinstance(step, Branches):
            paths = [_tapped(branch, before + result, taps) for branch in step.paths]
            result.append(replace(step, paths=paths))
        elif isinstance(step, Lines):
            taps.append((_Tap(step), before + result))
            result.append(taps[-1][0])
        else:
            result.append(step)
    return result
