"""`LazyRows`, which stands in for a task's tensor of inputs."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from robust_transfer.errors import InputError, require
from robust_transfer.lazy.survey import Survey, digests_and_keys
from robust_transfer.lazy.workers import ReadAhead

T = TypeVar("T")
BATCH_VALUES = 2**22
"""About how many numbers a batch holds when nothing else sets its size."""
MOST_VALUES = 2**28
"""The most numbers that are read at once: 1 GiB of floats."""
STREAMED_BYTES = 2**30
"""Inputs above this size are streamed, unless the user says otherwise."""
_FEWEST_BATCHES = 4  # fewer are read before workers could start
_GLANCED_ROWS = (4, 64)


class NotInMemory(InputError):
    """Code asked for a whole tensor of inputs that are streamed."""


class RowSource(Protocol):
    """Stored inputs that can be read in any order and in any process.

    It must pickle without its contents. It may also have a string `identity`, such as a hash of
    its files' names, and a method `name(row)` for messages.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row."""

    @property
    def dtype(self) -> torch.dtype:
        """float32, or uint8 for pixels."""

    def read(self, rows: Sequence[int], seed: int) -> Tensor:
        """The rows, stacked. Any randomness must depend only on the seed and the row."""


@dataclass(eq=False, repr=False)
class LazyRows:
    """Some rows of a source. It has a tensor's `shape` and `dtype`, and indexing reads rows."""

    source: RowSource
    rows: Tensor
    """Indices into the source."""
    seed: int = 0
    """That of the one fixed draw, which everything but training reads."""
    random: bool = False
    """Whether another seed gives other values."""
    workers: int = 0
    cast: torch.dtype | None = None
    held: Tensor | None = None
    """The fixed draw, if it is in memory as the task's `x`."""
    surveyed: Survey | None = field(default=None, init=False)

    device = torch.device("cpu")

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        return True  # also with no rows

    def __repr__(self) -> str:
        return f"LazyRows(shape={tuple(self.shape)}, dtype={self.dtype})"

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.rows), *self.source.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.cast or self.source.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, dtype: torch.dtype) -> "LazyRows":
        if not isinstance(dtype, torch.dtype):
            self._refuse(".to(device)")
        return self if dtype == self.dtype else replace(self, cast=dtype, held=None)

    def float(self) -> "LazyRows":
        return self.to(torch.float32)

    def select(self, rows: Tensor | slice) -> "LazyRows":
        return replace(self, rows=self.rows[rows], held=None)

    def __getitem__(self, rows: Any) -> Tensor:
        if isinstance(rows, tuple):
            first = self[rows[0]] if rows[0] is not ... else self._refuse("x[..., ]")
            return first[(*[slice(None)] * (first.ndim == self.ndim), *rows[1:])]
        chosen = self.rows[rows]
        if chosen.numel() * math.prod(self.source.shape) > MOST_VALUES:
            self._refuse(f"reading {chosen.numel():,} rows at once")
        return self._read(chosen.flatten(), self.seed).view(*chosen.shape, *self.source.shape)

    def draw(self, rows: Tensor, seed: int) -> Tensor:
        """The rows under another draw of their random transforms."""
        return self._read(self.rows[rows], seed)

    def _read(self, rows: Tensor, seed: int) -> Tensor:
        if not len(rows):
            return torch.empty((0, *self.source.shape), dtype=self.dtype)
        x = self.source.read(rows.tolist(), seed)
        wanted = ((len(rows), *self.source.shape), self.source.dtype)
        require(
            (tuple(x.shape), x.dtype) == wanted,
            f"{type(self.source).__name__}.read returned {x.dtype} of shape {tuple(x.shape)}, "
            f"not {wanted[1]} of shape {wanted[0]}.",
        )
        if x.is_floating_point() and not torch.stack(x.aminmax()).isfinite().all():
            row = int(rows[~x.isfinite().flatten(1).all(dim=1)][0])
            name = getattr(self.source, "name", "Row {} of the data".format)(row)
            raise InputError(f"{name} holds NaN or infinite inputs.")
        return x.to(self.dtype).contiguous()

    def ahead(self, read: Callable[[Tensor], T], batches: Sequence[Tensor]) -> Iterator[T]:
        """`read(rows)` for each batch of rows, done by the workers while the caller works."""
        if len(batches) < _FEWEST_BATCHES or not self.workers:
            return map(read, batches)
        return iter(ReadAhead(_Numbered(read, batches), range(len(batches)), self.workers))

    def survey(self) -> Survey:
        """Read every row, once in this object's life."""
        if self.surveyed is None:
            size = max(1, BATCH_VALUES // math.prod(self.source.shape))
            batches = torch.arange(len(self)).split(size)
            self.surveyed = Survey.of(self.ahead(self._with_digests, batches))
        return self.surveyed

    def _with_digests(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return (x := self[rows]), digests_and_keys(x)

    @cached_property
    def glance(self) -> Survey:
        """The survey of a few evenly spaced rows, for what must be known before training."""
        fewest, most = _GLANCED_ROWS
        count = min(len(self), max(fewest, min(most, len(self) // most)))
        rows = (torch.arange(count) * len(self)) // count
        return replace(self.select(rows), workers=0).survey()

    @cached_property
    def outline(self) -> bytes:
        """A hash of which rows these are, and of the values of a few.

        Replacing a file that could not be read does not change the hash, so the run can resume.
        """
        identity = getattr(self.source, "identity", "")
        parts = (identity.encode(), self.rows.numpy().tobytes(), self.glance.sha256)
        return hashlib.sha256(b"/".join(parts)).digest()

    def _refuse(self, use: str = "arithmetic") -> NoReturn:
        raise NotInMemory(
            f"The inputs ({len(self):,} rows of shape {self.source.shape}) are streamed, but some "
            f"code needs them as one tensor, for {use}. Hold them in memory with "
            "data.stream=false, with fewer rows if need be. Or, in a plugin, read a batch at a "
            "time with task.batches() or task.inputs(rows)."
        )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            self._refuse(f"x.{name}")
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [each for group in given if isinstance(group, list | tuple) for each in group]
        next(each for each in given if isinstance(each, cls))._refuse(f"{function.__name__}()")

    def _operator(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse()

    __array__ = __neg__ = __abs__ = __pow__ = __matmul__ = __setitem__ = _operator
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _operator
    __lt__ = __le__ = __gt__ = __ge__ = __rtruediv__ = _operator

    def __eq__(self, other: object) -> bool:
        """`x == 0` asks about the values, so it must not quietly be False."""
        if isinstance(other, Real | Tensor):
            self._refuse()
        return self is other

    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class _Numbered:
    read: Callable[[Tensor], Any]
    batches: Sequence[Tensor]

    def __call__(self, number: int) -> Any:
        return self.read(self.batches[number])
