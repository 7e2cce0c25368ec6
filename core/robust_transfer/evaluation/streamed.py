"""Arguments of `evaluate` that are streamed: a Dataset, a DataLoader or a large memory map."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from robust_transfer.errors import require
from robust_transfer.lazy import ArrayRows, DatasetRows, LazyRows
from robust_transfer.lazy.loaders import dataset_behind
from robust_transfer.lazy.rows import STREAMED_BYTES
from robust_transfer.lazy.workers import default_workers


def streamed(x: Any, y: Any, seed: int) -> tuple[Any, Any, list[str]]:
    """The inputs, as `LazyRows` if they are to be streamed; the labels; and warnings."""
    warnings: list[str] = []
    workers = x.num_workers if isinstance(x, DataLoader) else default_workers()
    if isinstance(x, Dataset | DataLoader):
        source = DatasetRows([dataset_behind(x, "x", warnings)], "x")
        if y is None:
            source.labels = y = source.other_columns(seed, workers)[0]
        if random := bool(source.randomness()[0].any()):
            warnings.append("x has random transforms. Each row was evaluated on one fixed draw.")
        return LazyRows(source, torch.arange(len(source)), seed, random, workers), y, warnings
    require(y is not None, "y is required, unless x is a Dataset or a DataLoader.")
    # Rounding float64 to float32 may matter, which is only judged for inputs in memory.
    if isinstance(x, np.memmap) and x.nbytes > STREAMED_BYTES and x.dtype.itemsize <= 4:
        return LazyRows(ArrayRows(x), torch.arange(len(x)), workers=workers), y, warnings
    return x, y, warnings
