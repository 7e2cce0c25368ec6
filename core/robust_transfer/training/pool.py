"""The distinct inputs of a stage's tasks under one numbering, so that batches can index them."""

import math
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from robust_transfer.contracts import Task
from robust_transfer.lazy.rows import BATCH_VALUES


def as_floats(x: Tensor) -> Tensor:
    return x / 255 if x.dtype == torch.uint8 else x


def read_rows(task: Task, rows: Tensor, seed: int | None) -> Tensor:
    """A fresh draw of any random transforms. Without a seed, the fixed draw."""
    return task.x[rows] if task.stored is None or seed is None else task.stored.draw(rows, seed)


class Pool:
    def __init__(self, tasks: Sequence[Task]) -> None:
        """The tasks do not share inputs."""
        self.stored = next((task.stored for task in tasks if task.stored), None)
        """One of the tasks' streamed or redrawn rows, if there are any."""
        self.workers = self.stored.workers if self.stored else 0
        self._same_type = len({task.x.dtype for task in tasks}) == 1
        if len(tasks) > 1 and not self.stored:
            x = torch.cat([task.x if self._same_type else task.inputs() for task in tasks])
            tasks = [Task("pool", x, torch.empty(0), None)]
        self._tasks = tasks
        self._lazy = next((task.lazy for task in tasks if task.lazy), None)
        self._starts = torch.tensor([0, *(len(task.x) for task in tasks)]).cumsum(0)

    def read(self, rows: Tensor, seed: int | None = None) -> Tensor:
        """The rows as they are stored, or as floats if the tasks' types differ."""
        if len(self._tasks) == 1:
            return read_rows(self._tasks[0], rows, seed)
        owners = torch.bucketize(rows, self._starts, right=True) - 1
        parts = [
            read_rows(self._tasks[owner], rows[owners == owner] - self._starts[owner], seed)
            for owner in owners.unique().tolist()
        ]
        x = torch.cat(parts if self._same_type else list(map(as_floats, parts)))
        return x[owners.argsort(stable=True).argsort()]

    def ahead(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """The fixed draw of each batch of rows."""
        return self._lazy.ahead(self.read, batches) if self._lazy else map(self.read, batches)

    def most_rows(self, fewest: int) -> int:
        """How many rows a batch may have, if it is to take little memory."""
        if self._lazy is None:
            return sys.maxsize
        return max(fewest, BATCH_VALUES // math.prod(self._tasks[0].shape))
