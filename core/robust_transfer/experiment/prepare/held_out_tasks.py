"""Source tasks that pretraining never sees, and how each is split like the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robust_transfer.bounds.independence import row_keys
from robust_transfer.contracts import Dataset, HoldsOutTasks, Task, Tasks, Unavailable
from robust_transfer.randomness import isolated, stream

FEWEST_TEST_ROWS, MOST_TEST_ROWS = 20, 1000
_FEWEST_OF_A_CLASS = 4


@dataclass(frozen=True, eq=False)
class Episode:
    """A held-out task in the target's place."""

    train: Task
    validation: Task | None
    test: Task


def load_holding_out(dataset: Dataset, seed: int, count: int) -> Tasks:
    """The dataset's tasks, with `count` held-out tasks if it is a dataset that supplies them."""
    with isolated(seed, "data"):
        if count and isinstance(dataset, HoldsOutTasks):
            return dataset.load_holding_out(stream(seed, "data"), count)
        return dataset.load(stream(seed, "data"))


def hold_out(
    tasks: Tasks, seed: int, count: int, needed: Sequence[str] = (), labels: int | None = None
) -> Tasks:
    """Move `count` sources, drawn blindly, to `held_out_tasks`. With too few, none is moved.

    The sources that are named in `needed` stay. So do those that cannot give `labels` training
    rows, which are by default as many as the target has.
    """
    able = [task for task in candidates(tasks, labels) if task.name not in needed]
    if not count or tasks.held_out_tasks or len(able) < count or len(tasks.sources) == count:
        return tasks
    order = torch.randperm(len(able), generator=stream(seed, "held-out tasks"))
    held = [able[index] for index in order[:count].sort().values]
    kept = [task for task in tasks.sources if task not in held]
    note = (
        f"{count} of the {len(tasks.sources)} source tasks are held out of pretraining. They were "
        f"drawn from the {len(able)} that are of the target's kind and large enough."
    )
    # Inputs that both sides label are halved, so that pretraining sees none of the held-out ones.
    for pool in {id(task.x) for task in held} & {id(task.x) for task in kept}:
        rows = next(len(task) for task in held if id(task.x) == pool)
        halves = torch.randperm(rows, generator=stream(seed, "held-out inputs")).tensor_split(2)
        kept, held = _cut(kept, pool, halves[0]), _cut(held, pool, halves[1])
    names = {task.name for task in kept}
    return replace(
        tasks,
        sources=tuple(kept),
        source_tests=tuple(task for task in tasks.source_tests if task.name in names),
        held_out_tasks=tuple(held),
        notes=(*tasks.notes, note),
    )


def _cut(tasks: list[Task], pool: int, rows: Tensor) -> list[Task]:
    """Restrict the tasks that share one pool of inputs to these rows, which they still share."""
    x = next(task for task in tasks if id(task.x) == pool).select(rows).x
    return [replace(t, x=x, y=t.y[rows]) if id(t.x) == pool else t for t in tasks]


def candidates(tasks: Tasks, labels: int | None = None) -> list[Task]:
    """The sources that could stand in for the target."""
    return [
        task for task in tasks.sources if most_labels(task, tasks) >= (labels or len(tasks.train))
    ]


def requirement(tasks: Tasks) -> str:
    """What `candidates` asks of a task, as in "the tasks that ..."."""
    labels = len(tasks.train) + len(tasks.validation or ())
    if tasks.sampling == "shots":
        rows = -(-labels // _ways(tasks)) + _FEWEST_OF_A_CLASS
        return f"have {_ways(tasks)} classes of at least {rows:,} rows"
    return f"are of the target's kind and have at least {labels + FEWEST_TEST_ROWS:,} rows"


def most_labels(task: Task, tasks: Tasks) -> int:
    """How many training rows the task can give in the target's place, and still be tested."""
    validation = len(tasks.validation or ())
    if tasks.sampling == "shots":
        ways, counts = _ways(tasks), task.y.bincount().tolist() if task.classes else []
        rows = min(sorted([*counts, *[0] * ways], reverse=True)[:ways])
        return (rows - _FEWEST_OF_A_CLASS - validation // ways) * ways
    alike = _with_classes_of(tasks.train, task).kind == tasks.train.kind
    return len(task) - validation - FEWEST_TEST_ROWS if alike else 0


def _ways(tasks: Tasks) -> int:
    return len(tasks.train.classes or ())


def _with_classes_of(target: Task, task: Task) -> Task:
    """A task that lacks some of the target's classes, and has no others, gets the target's list."""
    if not (task.classes and target.classes and set(task.classes) < set(target.classes)):
        return task
    places = torch.tensor([target.classes.index(name) for name in task.classes])
    return replace(task, y=places[task.y], classes=target.classes)


def share_inputs(tasks: Sequence[Task]) -> bool:
    return len({id(task.x) for task in tasks}) < len(tasks)


def episode(task: Task, tasks: Tasks, labels: int, most: int, draw: torch.Generator) -> Episode:
    """Split a held-out task at random, as the target is split.

    The test rows are the same for any number of `labels` up to `most`, and a larger training set
    contains a smaller one.
    """
    order, validation = torch.randperm(len(task), generator=draw), len(tasks.validation or ())
    if tasks.sampling != "shots":
        task = _with_classes_of(tasks.train, task)
        rows = (order[:labels], order[most : most + validation], order[most + validation :])
        return _episode(task, tasks, *rows)
    ways, counts, names = _ways(tasks), task.y.bincount(), task.classes or ()
    end = (most + validation) // ways
    able = (counts >= end + _FEWEST_OF_A_CLASS).nonzero()[:, 0]
    chosen = able[torch.randperm(len(able), generator=draw)[:ways]].sort().values
    order = order[torch.isin(task.y[order], chosen)]
    y = torch.searchsorted(chosen, task.y)
    place = torch.nn.functional.one_hot(y[order]).cumsum(0).gather(1, y[order, None])[:, 0] - 1
    uses = (place < labels // ways, (place >= most // ways) & (place < end), place >= end)
    task = replace(task, y=y, classes=tuple(names[index] for index in chosen))
    return _episode(task, tasks, *(order[use] for use in uses))


def _episode(task: Task, tasks: Tasks, train: Tensor, validation: Tensor, test: Tensor) -> Episode:
    plain = replace(task, augment=None)
    return Episode(
        replace(task.select(train), augment=tasks.train.augment),
        plain.select(validation) if len(validation) else None,
        plain.select(test[:MOST_TEST_ROWS]),
    )


def exchangeable_episodes(tasks: Tasks, seed: int) -> list[Episode]:
    """One episode for each held-out task, such that the target's rows are not the odd ones out.

    Tasks on the same inputs either all train on the target's own inputs, or each on inputs that no
    other uses. Any other overlap would make them more like each other than like the target.
    """
    labels, held = len(tasks.train), tasks.held_out_tasks
    if not share_inputs(held):
        draws = (stream(seed, "episode", index) for index in range(len(held)))
        return [episode(t, tasks, labels, labels, d) for t, d in zip(held, draws, strict=True)]
    if len({id(task.x) for task in held}) > 1 or tasks.sampling == "shots":
        raise Unavailable("the held-out tasks share inputs in a way that the run cannot divide")
    keys = row_keys(held[0])
    own = torch.cat([row_keys(task) for task in (tasks.train, tasks.validation) if task])
    order = torch.randperm(len(keys), generator=stream(seed, "episode"))
    places = {key: place for place, key in enumerate(keys.tolist())}
    if all(key in places for key in own.tolist()):
        blocks = torch.tensor([places[key] for key in own.tolist()]).expand(len(held), -1)
    else:
        blocks = order[: len(own) * len(held)]
    test = order[~torch.isin(order, blocks)]
    if len(test) < FEWEST_TEST_ROWS:
        raise Unavailable(
            f"the held-out tasks label the same {len(keys):,} inputs. That is too few to give each "
            f"{len(own):,} of its own to learn from and {FEWEST_TEST_ROWS} to be tested on"
        )
    return [
        _episode(_with_classes_of(tasks.train, task), tasks, rows[:labels], rows[labels:], test)
        for task, rows in zip(held, blocks.reshape(len(held), -1), strict=True)
    ]
