"""Matching the classes of different tasks by their names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robust_transfer.contracts import Task


def share_labels(sources: Sequence[Task], target: Task) -> bool:
    """Whether all are regressions, or else the sources have most of the target's classes."""
    if not sources or any((task.classes is None) != (target.classes is None) for task in sources):
        return False
    known = {name for task in sources for name in task.classes or ()}
    return target.classes is None or 2 * len(known & {*target.classes}) > len(target.classes)


def pooled_task(tasks: Sequence[Task]) -> tuple[Task, Tensor]:
    """One task with the rows and the classes of all, and the index of each row's own task."""
    names = tuple(dict.fromkeys(name for task in tasks for name in task.classes or ()))
    codes = {name: code for code, name in enumerate(names)}
    y = [torch.tensor([codes[c] for c in t.classes])[t.y] if t.classes else t.y for t in tasks]
    x = torch.cat([task.inputs() for task in tasks])
    index = torch.repeat_interleave(torch.tensor([len(task) for task in tasks]))
    return Task("all tasks pooled", x, torch.cat(y), names or None), index


def relabelled_head(
    head: Tensor, classes: tuple[str, ...] | None, wanted: tuple[str, ...] | None
) -> Tensor:
    """A head (outputs, features + 1) for other classes. A new class starts as an average one."""
    if classes is None or wanted is None:
        return head
    logits = torch.cat([-head, head]) / 2 if len(classes) == 2 else head
    rows = dict(zip(classes, logits, strict=True))
    chosen = torch.stack([rows.get(name, logits.mean(dim=0)) for name in wanted])
    return chosen.diff(dim=0) if len(wanted) == 2 else chosen
