"""Rows that an earlier run trained on. They are not fresh for a model built on that run."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Inputs, Task, Tasks
from robust_transfer.lazy.survey import row_digests
from robust_transfer.nn.storage import read_description, read_digests, save_digests

_ATTRIBUTE = "_robust_transfer_seen_rows"
_LAYOUTS = "rows.json"


@dataclass(frozen=True)
class Layout:
    """How a run wrote a row as numbers, which decides the row's digest."""

    names: Sequence[str]
    fills: Mapping[str, Mapping[str, float]]
    """For each column that was imputed, the value that each of its features then got."""

    @classmethod
    def of(cls, names: Sequence[str] | None, encoding: Mapping[str, Any]) -> "Layout":
        fills = {}
        for column in encoding.get("columns", ()):
            if isinstance(column, Mapping) and (fill := column.get("fill")) is not None:
                name, categories = _key(column["name"]), column["categories"]
                one_hot = {
                    _key(f"{name}={c}"): float(i == fill) for i, c in enumerate(categories or ())
                }
                fills[name] = one_hot or {name: fill}
        return cls([_key(name) for name in names or ()], fills)


@dataclass(frozen=True, eq=False)
class SeenRows:
    """The rows that a model, and every model that it was built on, is known to have learnt from."""

    digests: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    layouts: tuple[Layout, ...] = ()
    """Those of the runs that the digests come from, the model's own first."""

    def __add__(self, other: "SeenRows") -> "SeenRows":
        new = [layout for layout in other.layouts if layout not in self.layouts]
        return SeenRows(torch.cat([self.digests, other.digests]), (*self.layouts, *new))

    @classmethod
    def of(cls, tasks: Tasks, trained: bool = True) -> "SeenRows":
        """The rows that a run on these tasks learns from, or chooses a checkpoint by."""
        used = [*tasks.sources, tasks.train, *filter(None, [tasks.validation, tasks.unlabelled])]
        inputs = tasks.described_inputs
        return cls(digests(used if trained else ()), (Layout.of(inputs.names, inputs.encoding),))

    @classmethod
    def read(cls, folder: Path) -> "SeenRows":
        inputs, path = read_description(folder).get("inputs", {}), folder / _LAYOUTS
        own = Layout.of(inputs.get("names"), inputs.get("encoding", {}))
        earlier = json.loads(path.read_bytes()) if path.exists() else []
        return cls(read_digests(folder), (own, *(Layout(**layout) for layout in earlier)))

    def save(self, folder: Path) -> None:
        """The model's own layout is in its description already."""
        save_digests(folder, self.digests)
        if earlier := [asdict(layout) for layout in self.layouts[1:]]:
            (folder / _LAYOUTS).write_text(json.dumps(earlier), encoding="utf-8")

    def attach(self, model: nn.Module) -> nn.Module:
        """Let the model carry them, for when it comes back as a live auxiliary model."""
        setattr(model, _ATTRIBUTE, self)
        return model

    @classmethod
    def carried_by(cls, model: nn.Module) -> "SeenRows":
        return sum((vars(part).get(_ATTRIBUTE, cls()) for part in model.modules()), cls())

    def count(self, task: Task, inputs: Inputs) -> int:
        """How many of the task's rows are among them, whatever the order of the columns."""
        found = torch.isin(digests([task]), self.digests)
        ours = Layout.of(inputs.names, inputs.encoding)
        for theirs in self.layouts:
            if ours.names and theirs.names and ours != theirs:
                for x in _rewritten(task.inputs().flatten(1), ours, theirs):
                    found |= torch.isin(digests([Task(task.name, x, task.y, None)]), self.digests)
        return int(found.sum())


def digests(tasks: Iterable[Task]) -> Tensor:
    """64 bits for each distinct pool's rows, from the inputs alone."""
    pools = {id(task.x): task for task in tasks}.values()
    found = (task.lazy.survey().digests if task.lazy else row_digests(task.x) for task in pools)
    return torch.cat([torch.empty(0, dtype=torch.long), *found])


def overlap_caveat(name: str, seen: SeenRows, tasks: Tasks) -> str | None:
    counts = [
        f"{count:,} of the {len(task):,} {use} rows"
        for use, task in (("test", tasks.test), ("training", tasks.train))[: 2 - tasks.test_only]
        if task and len(seen.digests) and (count := seen.count(task, tasks.described_inputs))
    ]
    if not counts:
        return None
    return (
        f"The auxiliary model ({name}) was trained on the inputs of {' and '.join(counts)}, "
        "so figures and bounds that rely on fresh rows may be too good."
    )


def reordered_features(model: nn.Module, inputs: Inputs) -> tuple[str, ...] | None:
    """The features of a model that came from `load`, if they are the target's in another order."""
    layouts = vars(model).get(_ATTRIBUTE, SeenRows()).layouts
    ours, theirs = [_key(name) for name in inputs.names or ()], layouts[0].names if layouts else []
    return tuple(theirs) if ours != theirs and sorted(ours) == sorted(theirs) else None


def _rewritten(x: Tensor, ours: Layout, theirs: Layout) -> Iterator[Tensor]:
    """The rows as the other run would have written them.

    A value that equals our fill may be a real one or an imputed one, so both readings are given.
    """
    own = {name: index for index, name in enumerate(ours.names)}
    other = {name: index for index, name in enumerate(theirs.names)}
    padded = nn.functional.pad(x, (0, 1))  # a category that we lack is 0 in every row
    reordered = padded[:, [own.get(name, -1) for name in theirs.names]]
    yield reordered
    refilled = reordered.clone()
    for column in ours.fills.keys() & theirs.fills.keys():
        our_fill, their_fill = ours.fills[column], theirs.fills[column]
        filled = x[:, [own[name] for name in our_fill]] == x.new_tensor([*our_fill.values()])
        for name, value in their_fill.items():
            refilled[filled.all(dim=1), other[name]] = value
    yield refilled


def _key(name: str) -> str:
    return name.strip().casefold()
