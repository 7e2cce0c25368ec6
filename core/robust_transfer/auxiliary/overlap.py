"""Rows that an earlier run trained on. They are not fresh for a model built on that run."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from robust_transfer.contracts import Task, Tasks


def digests(tasks: Iterable[Task]) -> Tensor:
    """64 bits for each distinct pool's rows, from the inputs alone."""
    found = bytearray()
    for task in {id(task.x): task for task in tasks}.values():
        for start in range(0, len(task), 256):
            for row in task.inputs(slice(start, start + 256)).float().contiguous().numpy():
                found += hashlib.sha256(row.data).digest()[:8]
    return torch.from_numpy(np.frombuffer(found, "<i8").copy())


def overlap_caveat(name: str, seen: Tensor, tasks: Tasks) -> str | None:
    counts = [
        f"{count:,} of the {len(task):,} {use} rows"
        for use, task in (("test", tasks.test), ("training", tasks.train))
        if (count := int(torch.isin(digests([task]), seen).sum()))
    ]
    if not counts:
        return None
    return (
        f"The auxiliary model ({name}) was trained on the inputs of {' and '.join(counts)}, "
        "so figures and bounds that rely on fresh rows may be too good."
    )
