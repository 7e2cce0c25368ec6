"""Checking which parts of a run did not depend on the target's training rows, as bounds require."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.contracts import Condition, Quantity, Task
from robust_transfer.lazy.survey import digests_and_keys


def threat_is_fixed(evidence: Evidence) -> bool:
    """False when the threat's size was measured on the target's rows."""
    return not evidence.threat_saw_target


def choice_of_sources(evidence: Evidence, inputs: Mapping[str, Quantity]) -> dict[str, Condition]:
    """What keeping the best sources does to a bound with these inputs.

    The choice read every source's rows, and the training rows unless others were set aside.
    """
    by, conditions = evidence.outline.facts.get("sources_chosen_by"), dict[str, Condition]()
    if by and any("train" in (q.rows, *q.rows_read) for q in inputs.values()):
        unseen = by == "rows set aside"
        conditions["sources chosen without the training rows"] = "met" if unseen else "violated"
    if by and any(n.startswith("source/") or "source" in q.rows_read for n, q in inputs.items()):
        conditions["source tasks fixed in advance"] = "violated"
    return conditions


def repeated_rows(task: Task, earlier: Sequence[Task]) -> Tensor:
    """Which of the task's inputs also occur in the earlier tasks: (rows,) booleans.

    A guarantee counts them as errors. That is valid both for a copy, which must not count, and
    for a coincidence, which must not be dropped.
    """
    shared = {id(other.x): other for other in earlier if other.shape == task.shape}
    seen = torch.cat([torch.empty(0, dtype=torch.long), *map(row_keys, shared.values())])
    return torch.isin(row_keys(task), seen)


def row_keys(task: Task) -> Tensor:
    """64 bits for each row, which are equal for rows that a model cannot tell apart."""
    if not len(task):
        return torch.empty(0, dtype=torch.long)
    if task.lazy:
        return task.lazy.survey().keys
    return torch.cat([digests_and_keys(x)[:, 1] for _, x in task.batches()])
