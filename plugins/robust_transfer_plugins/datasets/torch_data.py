"""A torch Dataset, DataLoader or LightningDataModule as the inputs of the dataset `arrays`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from robust_transfer.contracts import Task, Tasks
from robust_transfer.errors import InputError
from robust_transfer.lazy import DatasetRows, LazyRows
from robust_transfer.lazy.loaders import dataset_behind, loaders_of
from robust_transfer.lazy.sources import TOKENS, generator_states
from robust_transfer_plugins.datasets.assembly import Splits
from robust_transfer_plugins.datasets.names import Array


@dataclass(frozen=True, eq=False)
class TorchData:
    source: DatasetRows
    split: Array | None
    """Each row's use, if a data module gave several loaders."""
    random: Array
    """For each row, whether it is drawn afresh at each read."""
    warnings: tuple[str, ...]
    drawn_once: bool
    """Whether the rows are one draw of random transforms that will not run again."""

    @classmethod
    def of(cls, given: Any, frozen: bool) -> "TorchData":
        """`frozen` says that only one draw of any random transforms will be used."""
        warnings: list[str] = []
        is_module = hasattr(given, "train_dataloader")
        parts = loaders_of(given, warnings) if is_module else {"train": given}
        before = generator_states()
        datasets = [dataset_behind(part, "data.dataset", warnings) for part in parts.values()]
        drawn_once = generator_states() != before  # an IterableDataset has been read by now
        source = DatasetRows(datasets)
        x = source.first[0]
        if x.ndim == 1 and x.dtype in (np.int32, np.int64):
            raise InputError(
                f"data.dataset yields rows of integers, as for tokens. {TOKENS} If they are "
                "quantities, such as counts, yield them as floats."
            )
        random, repeats = source.randomness()
        if frozen and random.any():
            drawn_once = True
            warnings.append(
                "data.dataset has random transforms, but with data.stream=false every epoch sees "
                "the same draw of them."
            )
        if not repeats:
            warnings.append(
                "data.dataset gives other values each time an item is read, even when torch, "
                "numpy.random and random are seeded. The run cannot be repeated or resumed."
            )
        split = np.repeat(list(parts), list(map(len, datasets))) if len(parts) > 1 else None
        return cls(source, split, random, tuple(dict.fromkeys(warnings)), drawn_once)

    def redrawing(self, tasks: Tasks, plan: Splits, seed: int) -> Tasks:
        """Tasks that are in memory, each told where fresh draws of its rows come from."""

        def linked(task: Task, rows: Array) -> Task:
            if not self.random[rows].any():
                return task
            again = LazyRows(self.source, torch.tensor(rows), seed, random=True, held=task.x)
            return replace(task, redrawn=again)

        target: dict[str, Any] = {
            use: linked(getattr(tasks, use), part.rows) for use, part in plan.target.items()
        }
        pairs = zip(tasks.sources, plan.sources, strict=True)
        return replace(tasks, sources=tuple(linked(t, part.rows) for t, part in pairs), **target)
