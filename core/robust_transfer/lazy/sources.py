"""Row sources for NumPy arrays, memory-mapped or not, and for torch Datasets."""

import mmap
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from robust_transfer.errors import InputError, cause_of, require
from robust_transfer.lazy.workers import ReadAhead
from robust_transfer.randomness import isolated, reseed

Array = np.ndarray[Any, Any]
_PROBED_ROWS = 32
_LABELS_AT_ONCE = 256
TOKENS = (
    "Tokens cannot be changed by a small amount, so they cannot be attacked or certified. "
    "Give their embeddings as the inputs instead."
)
RANDOM = (
    "Random transforms can hide copies of the test rows, so the rows could not be checked for "
    "them, and no bound is marked as guaranteed. data.augment has no such limit."
)


class ArrayRows:
    """The rows of an array. A memory map, or any view of one, pickles as its file's name."""

    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape[1:], _stored_type(array)

    def read(self, rows: Sequence[int], seed: int) -> Tensor:
        x = _as_tensor(self.array[rows])
        if (whole := self._shared_map()) is not None and hasattr(mmap, "MADV_DONTNEED"):
            whole.base.madvise(mmap.MADV_DONTNEED)  # or the pages read would count as our memory
        return x

    @property
    def is_mapped(self) -> bool:
        return self._shared_map() is not None

    def _shared_map(self) -> Any:
        whole = self.array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        mapped = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)
        return whole if mapped and whole.filename and whole.mode != "c" else None  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        array, whole = self.array, self._shared_map()
        if whole is None:
            return ArrayRows, (array,)
        offset = whole.offset + array.ctypes.data - whole.ctypes.data
        return _mapped_again, (whole.filename, array.shape, array.dtype, offset, array.strides)


def _mapped_again(file: str, shape: Any, dtype: Any, offset: int, strides: Any) -> ArrayRows:
    return ArrayRows(np.ndarray(shape, dtype, np.memmap(file, mode="r"), offset, strides))


class DatasetRows:
    """The inputs of torch Datasets of (x, y) or (x, y, task), end to end.

    torch's, NumPy's and Python's global generators are seeded for each item, from the seed and
    the row alone. So a row is the same whichever worker or rank reads it.
    """

    def __init__(self, datasets: Sequence[Any], what: str = "data.dataset") -> None:
        require(all(map(len, datasets)), f"{what} cannot be empty.")
        self.items, self.what = ConcatDataset[Any](datasets), what
        self.arrange: Callable[[Array], Array] = np.asarray
        """Reorders the axes of a batch."""
        self.labels: Array | None = None
        """If set, each item's label is checked against these when it is read."""
        with isolated(0):
            self.first = self._item(0, 0)
        require(
            self.first[0].dtype.kind in "biuf",
            f"{what} must hold real numbers, not {self.first[0].dtype}.",
        )

    def __len__(self) -> int:
        return len(self.items)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.arrange(np.atleast_1d(self.first[0])[None]).shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return _stored_type(self.first[0])

    def name(self, row: int) -> str:
        return f"Item {row} of {self.what}"

    def read(self, rows: Sequence[int], seed: int) -> Tensor:
        x, y, *_ = self.columns(rows, seed)
        if self.labels is not None:
            same = (y == self.labels[rows]).reshape(len(rows), -1).all(axis=1)
            require(
                same.all(),
                f"{self.name(rows[same.argmin()])} has another label than before. Transforms may "
                "change inputs, but not labels. data.stream=false trains on one fixed draw.",
            )
        return _as_tensor(self.arrange(x[:, None] if x.ndim == 1 else x))

    def columns(self, rows: Sequence[int], seed: int) -> list[Array]:
        """The rows' inputs, labels and perhaps tasks, as the items give them."""
        with isolated(seed):
            items = [self._item(row, seed) for row in rows]
        for row, item in zip(rows, items, strict=True):
            require(len(item) == len(self.first), f"{self.name(row)} has another length.")
            for role, ours, first in zip(("x", "y", "task"), item, self.first, strict=False):
                require(
                    ours.shape == first.shape,
                    f"{self.what}: {role} has shape {first.shape} in item 0, "
                    f"but {ours.shape} in item {row}.",
                )
            require(
                (item[0].dtype == np.uint8) == (self.first[0].dtype == np.uint8),
                f"{self.what}: x is {self.first[0].dtype} in item 0, "
                f"but {item[0].dtype} in item {row}.",
            )
        return [np.stack(column) for column in zip(*items, strict=True)]

    def _item(self, row: int, seed: int) -> list[Array]:
        reseed(seed, row)
        try:
            item = self.items[row]
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"{self.name(row)} cannot be read: {cause_of(error)}") from error
        if hasattr(item, "keys") and "input_ids" in item:
            raise InputError(f"{self.what} yields integer tokens (input_ids). {TOKENS}")
        require(
            isinstance(item, tuple | list) and len(item) in (2, 3),
            f"{self.what} must yield (x, y) or (x, y, task).",
        )
        # A copy, since a dataset may hand out one buffer again and again.
        return [np.array(plain(value)) for value in item]

    def other_columns(self, seed: int, workers: int) -> list[Array]:
        """The labels and perhaps tasks. Unless the datasets list labels, every item is read."""
        listed = [found for each in self.items.datasets if (found := _targets(each)) is not None]
        if len(self.first) == 2 and listed:
            labels, rows = np.concatenate(listed), spread(0, len(self))
            if len(labels) == len(self) and np.array_equal(
                labels[rows], self.columns(rows, seed)[1]
            ):
                return [labels]
        size = max(1, min(_LABELS_AT_ONCE, 2**22 // self.first[0].size))

        def read(start: int) -> list[Array]:
            return self.columns(range(start, min(start + size, len(self))), seed)[1:]

        batches = ReadAhead(read, range(0, len(self), size), workers)
        return [np.concatenate(column) for column in zip(*batches, strict=True)]

    def randomness(self) -> tuple[Array, bool]:
        """For each row, whether its dataset draws random numbers; and whether the draws repeat."""
        varies, repeats, start = np.zeros(len(self), bool), True, 0
        with isolated(0):
            for end in self.items.cumulative_sizes:
                for row in spread(start, end):
                    reseed(0, row)
                    untouched = _next_draws()
                    first, drew = self._item(row, 0)[0], _next_draws() != untouched
                    same = np.array_equal(first, self._item(row, 0)[0], equal_nan=True)
                    repeats &= same
                    varies[start:end] |= drew or not same
                start = end
        return varies, repeats


def generator_states() -> bytes:
    """A value that changes whenever torch, `numpy.random` or `random` draws a number."""
    states = (torch.get_rng_state().numpy(), np.random.get_state(), random.getstate())
    return pickle.dumps(states)


def _next_draws() -> tuple[float, ...]:
    return float(torch.rand(())), np.random.random(), random.random()


def spread(start: int, end: int) -> list[int]:
    return list(range(start, end, -(-(end - start) // _PROBED_ROWS)))


def _targets(dataset: Any) -> Array | None:
    """torchvision's datasets list their labels as `targets`."""
    if type(dataset) is Subset:
        whole = _targets(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    targets = getattr(dataset, "targets", None)
    return np.asarray(plain(targets)) if isinstance(targets, list | np.ndarray | Tensor) else None


def plain(value: Any) -> Any:
    """A tensor as a NumPy array. Anything else stays as it is."""
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()


def _stored_type(x: Array) -> torch.dtype:
    return torch.uint8 if x.dtype == np.uint8 else torch.float32


def _as_tensor(x: Array) -> Tensor:
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.ascontiguousarray(x, x.dtype if x.dtype == np.uint8 else "f4"))
