"""Tracking which earlier values each entry of a tensor comes from, while a model is captured.

Every entry that depends on the input has a number, kept in a shadow of the tensor's memory. A view
reads the shadow through its own strides, and an operation that only copies entries is run on the
numbers. So reshaping, indexing, joining and writing in place need no rules of their own.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from robust_transfer.nn.graph import UnknownLayer, leaves
from robust_transfer.nn.layers import Gather, Normalize, Reshape, Sum

Layers = tuple[nn.Module, ...]
MIXES_ROWS = "a row's output depends on the other rows of its batch"


class Unconfirmed(UnknownLayer):
    """The model may not be one fixed function of each row, so no certifier applies to it."""


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input, as the layers that compute one of its rows."""

    layers: Layers
    shape: tuple[int, ...]
    """Of the layers' output for one row. Empty: whatever the last layer makes of it."""
    axis: int = 0
    """The tensor's axis that runs over the rows."""

    def then(self, *layers: nn.Module) -> "Value":
        return replace(self, layers=(*self.layers, *layers))

    def through(self, layer: nn.Module) -> "Value":
        """`then`, for a layer that decides its output's shape."""
        return replace(self.then(layer), shape=())

    def reshaped(self, shape: Sequence[int]) -> "Value":
        if tuple(shape) == self.shape:
            return self
        layer = nn.Flatten() if len(shape) == 1 else Reshape(shape)
        return replace(self.then(layer), shape=tuple(shape))


class Entries:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._shadows = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]
        self._origins: list[Value | UnknownLayer] = []
        self._starts = [1]  # each origin's first number. A constant has the number 0

    def numbers(self, tensor: Tensor) -> Tensor:
        """A view of the shadow, shaped like the tensor. Doubles, which every operation takes."""
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        dtype, shadow = self._shadows.get(storage) or (tensor.dtype, None)
        if dtype != tensor.dtype:
            raise Unconfirmed("it reads a tensor's bits as another type")
        if shadow is None or len(shadow) < size:
            shadow = torch.zeros(size, dtype=torch.float64, device=tensor.device)
            self._shadows[storage] = (dtype, shadow)
        view: Tensor = shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view

    def tracked(self, tensor: object) -> bool:
        strided = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        return strided and tensor.untyped_storage() in self._shadows  # type: ignore[attr-defined]

    def varies(self, tensor: object) -> bool:
        """Whether it is anything but a constant."""
        return (
            isinstance(tensor, Tensor) and self.tracked(tensor) and bool(self.numbers(tensor).any())
        )

    def write(self, tensor: Tensor, value: Value) -> None:
        numbers = (
            self.numbers(tensor).movedim(value.axis, 0) if tensor.ndim else self.numbers(tensor)
        )
        start = self._add(value, tensor.numel())
        numbers.copy_(torch.arange(start, start + tensor.numel()).view(numbers.shape))

    def spoil(self, tensor: Tensor, problem: UnknownLayer) -> None:
        """No layers compute this tensor. That matters only if the output turns out to need it."""
        if tensor.layout == torch.strided:
            self.numbers(tensor).fill_(self._add(problem, 1))

    def problem(self, *tensors: Tensor) -> UnknownLayer | None:
        """The gravest reason why these tensors cannot be read."""
        origins = [origin for tensor in tensors for origin in self._origins_of(tensor)]
        problems = [origin for origin in origins if isinstance(origin, UnknownLayer)]
        return max(problems, key=lambda p: isinstance(p, Unconfirmed), default=None)

    def is_input(self, tensor: Tensor) -> bool:
        """Whether some entries are the input's, with no arithmetic done on them."""
        origins = self._origins_of(tensor)
        return any(isinstance(origin, Value) and not origin.layers for origin in origins)

    def read(self, tensor: Tensor, axis: int | None = None) -> Value:
        """The layers that compute the tensor. `axis` says where its rows must lie."""
        if problem := self.problem(tensor):
            raise problem
        tensor = torch.atleast_1d(tensor)
        if not axis and (whole := self._whole(tensor)):  # the usual case, which is quicker
            return replace(whole.reshaped(self.row_shape(tensor.shape, 0)), axis=0)
        which, starts = self._which(tensor), torch.tensor(self._starts, device=tensor.device)
        offset, varying = self.numbers(tensor).long() - starts[which], which >= 0
        width = (starts.diff() // self.rows).clamp_min(1)[which]
        axis = self._row_axis((offset // width).where(varying, -1), axis)
        position = self.one_row((offset % width + 1) * varying, axis)
        which = self.one_row(which, axis)
        parts = []
        for index in self._used(which):
            origin = self._origins[index]
            assert isinstance(origin, Value)
            parts.append((1.0, _gathered(origin, position * (which == index))))
        value = replace(self.total(parts), axis=axis)
        return scaled(value, shift=self.one_row(tensor.where(~varying, 0), axis))

    def one_row(self, tensor: Tensor, axis: int) -> Tensor:
        """The part of a tensor that belongs to one row. It must be the same for all of them."""
        rows = tensor.movedim(axis, 0).reshape(self.rows, *self.row_shape(tensor.shape, axis))
        if not ((rows == rows[0]) | rows.isnan()).all():
            raise UnknownLayer("it treats each row by its place in the batch")
        return rows[0]

    def row_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...]:
        """An axis may hold a block for each row, as it does inside a linear layer on sequences."""
        block = shape[axis] // self.rows if shape else 1
        rest = (*shape[:axis], *shape[axis + 1 :])
        return rest if block == 1 and rest else (block, *rest)

    def total(self, parts: Sequence[tuple[float, Value]]) -> Value:
        """The layers that all parts have in common, then a `Sum` of what is left of each."""
        weights, values = zip(*parts, strict=True)
        first: Value = values[0]
        if len(values) == 1:
            return scaled(first, factor=weights[0])
        steps = list(zip(*(value.layers for value in values), strict=False))
        shared = next((i for i, step in enumerate(steps) if len(set(step)) > 1), len(steps))
        total = Sum(*(nn.Sequential(*value.layers[shared:]) for value in values))
        total.weights.data = torch.tensor(weights, dtype=torch.float64)
        # Paths that cross are written out twice, which can double the graph at every layer.
        if sum(1 for _ in leaves(total)) > 20 * (len(self._origins) + len(values)):
            raise UnknownLayer("its skip connections cross too often")
        return replace(first, layers=(*first.layers[:shared], total))

    def _add(self, origin: Value | UnknownLayer, count: int) -> int:
        self._origins.append(origin)
        self._starts.append(self._starts[-1] + count)
        return self._starts[-2]

    def _origins_of(self, tensor: Tensor) -> list[Value | UnknownLayer]:
        ends = self.numbers(tensor).aminmax() if tensor.numel() else ()
        found = {bisect_right(self._starts, float(end)) - 1 for end in ends}
        used = found - {-1} if len(found) < 2 else self._used(self._which(tensor))
        return [self._origins[index] for index in used]

    def _whole(self, tensor: Tensor) -> Value | None:
        """The origin, if the tensor is all of one, in order and with the rows first."""
        numbers = self.numbers(tensor).flatten()
        index = bisect_right(self._starts, float(numbers[0])) - 1
        if index < 0 or len(tensor) % self.rows:
            return None
        origin, own = (
            self._origins[index],
            torch.arange(*self._starts[index : index + 2]).to(numbers),
        )
        return origin if isinstance(origin, Value) and torch.equal(numbers, own) else None

    def _which(self, tensor: Tensor) -> Tensor:
        """Each entry's origin, or −1 for a constant."""
        starts = torch.tensor(self._starts, dtype=torch.float64, device=tensor.device)
        return torch.bucketize(self.numbers(tensor).contiguous(), starts, right=True) - 1

    @staticmethod
    def _used(which: Tensor) -> list[int]:
        return (which.flatten() + 1).bincount()[1:].nonzero()[:, 0].tolist()

    def _row_axis(self, row: Tensor, wanted: int | None) -> int:
        for axis in range(row.ndim) if wanted is None else [wanted]:
            if row.shape[axis] and row.shape[axis] % self.rows == 0:
                by_row = row.movedim(axis, 0).reshape(self.rows, -1)
                own = torch.arange(self.rows, device=row.device)[:, None]
                if ((by_row == own) | (by_row < 0)).all():
                    return axis
        raise UnknownLayer("it does not keep the rows of a batch in order along one axis")


def _gathered(origin: Value, index: Tensor) -> Value:
    in_order = torch.arange(1, math.prod(origin.shape) + 1, device=index.device)
    if torch.equal(index.flatten(), in_order):
        return origin.reshaped(index.shape)
    layer = Gather(index.shape)
    layer.index = index.clone()
    return replace(origin.then(layer), shape=tuple(index.shape))


def scaled(value: Value, factor: Tensor | float = 1.0, shift: Tensor | float = 0.0) -> Value:
    """value · factor, and then + shift, for constants that broadcast against one row."""
    for name, constant, neutral in (("deviation", factor, 1), ("mean", shift, 0)):
        numbers = torch.as_tensor(constant, dtype=torch.float64)
        if (numbers != neutral).any():
            value = value.then(normalize(name, 1 / numbers if neutral else -numbers))
    return value


def normalize(name: str, statistic: Tensor) -> Normalize:
    """A layer with this `mean` or `deviation`, kept once along each axis where it is constant."""
    for axis in range(statistic.ndim):
        if (statistic == (first := statistic.narrow(axis, 0, 1))).all():
            statistic = first
    layer = Normalize(statistic.shape if statistic.numel() > 1 else ()).double()
    getattr(layer, name).copy_(statistic.reshape(layer.shape))
    return layer
