"""The student's rows, and what the auxiliary models make of them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Auxiliary, Fit, SolverStage, Task
from robust_transfer.errors import require
from robust_transfer.lazy import LazyRows

_BATCH_VALUES, _MOST_ROWS = 2**19, 4096
_known: WeakKeyDictionary[Auxiliary, dict[int, tuple[Tensor, Tensor]]] = WeakKeyDictionary()
"""The inputs that each model saw last, with their features, for a run's folds and baselines."""


def joined(labelled: Task, others: Sequence[Task], labels: Tensor) -> Task:
    """The labelled task, followed by the others' inputs under these labels."""
    parts, y = (labelled, *others), torch.cat([labelled.y, labels.to(labelled.y)])
    streamed = [part.lazy for part in parts if part.lazy]
    source = _Joined(parts)
    if not streamed:
        return replace(labelled, x=source.read(range(len(y)), 0), y=y)
    x = LazyRows(source, torch.arange(len(y)), workers=streamed[0].workers)
    return replace(labelled, x=cast(Tensor, x), y=y)


@dataclass(frozen=True, eq=False)
class _Joined:
    """A `RowSource` of several tasks' inputs, end to end."""

    parts: Sequence[Task]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def dtype(self) -> torch.dtype:
        floats = [part.x.dtype for part in self.parts if part.x.is_floating_point()]
        return floats[0] if floats else torch.uint8

    def read(self, rows: Sequence[int], seed: int) -> Tensor:
        x, places = torch.empty(len(rows), *self.shape, dtype=self.dtype), torch.tensor(rows)
        for part in self.parts:
            inside = (places >= 0) & (places < len(part))
            own = places[inside]
            x[inside] = part.inputs(own).to(x.dtype) if x.is_floating_point() else part.x[own]
            places = places - len(part)
        return x


def features_by(
    model: Auxiliary, tasks: Sequence[Task], name: str, student: nn.Module, fit: Fit
) -> Tensor:
    """The model's features of the tasks' clean inputs, (rows, k)."""
    earlier = _known.get(model, {})
    known = {id(task.x): earlier[id(task.x)] for task in tasks if id(task.x) in earlier}
    if new := [task for task in tasks if id(task.x) not in known]:
        parts = _computed(model, new, name, student, fit).split(list(map(len, new)))
        known |= {id(task.x): (task.x, part) for task, part in zip(new, parts, strict=True)}
    _known[model] = known
    return torch.cat([known[id(task.x)][1] for task in tasks])


def _computed(
    model: Auxiliary, tasks: Sequence[Task], name: str, student: nn.Module, fit: Fit
) -> Tensor:
    """This is often most of a run, so it is a stage, which shows its progress and is timed."""
    assert model.body is not None
    network = copy.deepcopy(nn.Sequential(model.inputs, model.body)).to(fit.device).eval()
    width = model.inputs(tasks[0].inputs(slice(1)).float()).numel()
    size = min(max(_BATCH_VALUES // width, 8), _MOST_ROWS)
    batches = (x for task in tasks for _, x in task.batches(size))
    steps, found = sum(-(-len(task) // size) for task in tasks), list[Tensor]()

    @torch.no_grad()
    def step() -> tuple[float, bool]:
        """The figure that it reports is the share of the rows that are left."""
        # A copy, since a view of a transformer's first token would keep all of its tokens.
        found.append(network(next(batches).to(fit.device, torch.float32, copy=True)).cpu().clone())
        return 1 - len(found) / steps, len(found) == steps

    fit(SolverStage(name, student, tasks[:1], step, steps))
    features = torch.cat(found).flatten(1).float()
    require(
        features.isfinite().all(), f"{model.name} returns NaN or infinite values for some rows."
    )
    return features
