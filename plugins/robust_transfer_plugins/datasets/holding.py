"""Deciding which inputs are held in memory, and which are streamed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from robust_transfer.contracts import Task, Tasks
from robust_transfer.lazy import LazyRows, RowSource
from robust_transfer.lazy.rows import BATCH_VALUES, STREAMED_BYTES
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.assembly import Assembly, Splits
from robust_transfer_plugins.datasets.names import Array


@dataclass(frozen=True, kw_only=True)
class Streamable(Assembly):
    stream: bool | None = None
    """With true, inputs are read when they are needed. With false, they are held in memory. With
    null, they are streamed if they take over 1 GiB, except for a part of the target of up to 64
    MiB."""

    def streams(self, rows: int, shape: Sequence[int], itemsize: int) -> bool:
        if self.stream is not None:
            return self.stream
        return rows * math.prod(shape) * itemsize > STREAMED_BYTES

    def lazy_reader(
        self, plan: Splits, source: RowSource, seed: int = 0, random: Array | None = None
    ) -> Callable[[Array], Tensor]:
        """What `build` reads with. A small part of the target is held, unless it is `random`."""
        row_bytes = math.prod(source.shape) * source.dtype.itemsize

        def read(rows: Array) -> Tensor:
            varies = random is not None and bool(random[rows].any())
            x = LazyRows(source, torch.tensor(rows), seed, varies)
            small = len(rows) * row_bytes <= STREAMED_BYTES // 16
            in_target = any(rows is part.rows for part in plan.target.values())
            held = small and in_target and not (self.stream or varies)
            return x[:] if held else cast(Tensor, x)

        return read

    def with_unlabelled(
        self, tasks: Tasks, source: RowSource, rows: Array | int, generator: torch.Generator
    ) -> Tasks:
        """The tasks with unlabelled rows from the source. `rows` is indices, or a count of all."""
        rows = self.some_unlabelled(np.arange(rows) if isinstance(rows, int) else rows, generator)
        lazy = LazyRows(source, torch.tensor(rows), generator.initial_seed())
        unlabelled = Task.without_labels(cast(Tensor, lazy))
        if not self.streams(len(rows), source.shape, source.dtype.itemsize):
            limits.check_size(lazy.numel() * source.dtype.itemsize, "data.unlabelled: holding it")
            x = torch.empty(lazy.shape, dtype=source.dtype)
            for batch in torch.arange(len(x)).split(max(1, BATCH_VALUES // x[0].numel())):
                x[batch] = lazy[batch]
            unlabelled = Task.without_labels(x)
        return replace(tasks, unlabelled=unlabelled)


def rows_in(plan: Splits) -> int:
    return sum(
        len(part.rows) for part in (*plan.sources, *plan.source_tests, *plan.target.values())
    )
