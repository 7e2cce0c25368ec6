"""Checks on any dataset's rows, for whatever would make a guarantee mislead.

They only warn, so test rows steer nothing here. Copies are counted over every row; the other
checks read a bounded sample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from robust_transfer.contracts import Task, Tasks
from robust_transfer.contracts.data import names_a_time
from robust_transfer.experiment.prepare.screening_copies import copies
from robust_transfer.experiment.prepare.screening_order import serial_correlation
from robust_transfer.experiment.prepare.screening_patterns import (
    Array,
    Sample,
    clustered_share,
    leaking_feature,
)
from robust_transfer.theory.negligible import could_shift_bracket

FEWEST_TEST_ROWS = 100
_MOST_ROWS = 2000
_MOST_VALUES = 1_000_000


def screen(tasks: Tasks) -> Tasks:
    """The tasks with more warnings. Those that concern the bounds are caveats or cautions too."""
    if tasks.test_only:
        alone = screen(replace(tasks, train=tasks.train.select(slice(0)), test_only=False))
        return replace(alone, train=tasks.train, test_only=True)
    target = _target_sample(tasks)
    copied = list(copies(tasks) if tasks.test else _copies_in_a_fold(tasks))
    caveats = [*tasks.caveats, *(finding for finding, share in copied if share is None)]
    cautions = (*tasks.cautions, *_leaks(tasks, target), *_coverage(tasks))
    notes = [*tasks.notes, *(finding for finding, share in copied if share)]
    if foreign := foreign_classes(tasks):
        notes.append(_lacking(foreign, "row in the target at all, so the model never predicts {}"))
        caveats += _unseen_classes(tasks)
    # A dataset's own caveats, as for a split by time, take the place of these statistical tests,
    # unless its advice shows that its split is still a random one.
    if not tasks.caveats or "dependence" in tasks.advice:
        caveats += _dependence(tasks, target)
        if target.sorted_by_class and len(tasks.test.shape) == 1:
            notes.append(
                "The target's rows are ordered by class. That is harmless if they were sorted "
                "after they were collected, but not if each class comes from its own period."
            )
    return replace(
        tasks,
        warnings=tuple(dict.fromkeys([*tasks.warnings, *caveats, *cautions])),
        caveats=tuple(dict.fromkeys(caveats)),
        cautions=tuple(dict.fromkeys(cautions)),
        notes=tuple(dict.fromkeys(notes)),
        doubtful_share=tasks.doubtful_share + sum(share or 0.0 for _, share in copied),
    )


def _copies_in_a_fold(tasks: Tasks) -> Iterator[tuple[str, float | None]]:
    """With no test rows, copies among the training rows would flatter cross-validation."""
    held = torch.arange(len(tasks.train)) % 5 == 4
    if held.any():
        train, test = (tasks.train.select(mask.nonzero()[:, 0]) for mask in (~held, held))
        for finding, share in copies(replace(tasks, train=train, test=test)):
            if share is None:
                yield f"In a fold of cross-validation, {finding}", None


def _leaks(tasks: Tasks, target: Sample) -> Iterator[str]:
    inputs = tasks.described_inputs
    if len(inputs.shape) != 1:
        return
    samples = {"the target": target}
    sources = [task for task in tasks.sources if task.shape == inputs.shape]
    if sources:
        alike = [task for task in sources if task.classes == sources[0].classes]
        # Tasks that label the same inputs in different ways cannot be pooled.
        samples["the sources"] = _sample(list({id(task.x): task for task in alike}.values()))
    reported = set()
    for whose, sample in samples.items():
        feature, evidence = leaking_feature(sample, inputs.fixed) or (None, "")
        if feature is not None and feature not in reported:
            reported.add(feature)
            yield (
                f"The feature {_feature_name(tasks, feature)} all but equals the label in {whose} "
                f"({evidence}). Unless it is known at the time of prediction, drop it."
            )


def _dependence(tasks: Tasks, target: Sample) -> Iterator[str]:
    advice = "A random split then promises too much for later or unrelated rows. " + (
        tasks.advice.get("dependence", "If the data have times or groups, split by them.")
    )
    times = [i for i, name in enumerate(tasks.described_inputs.names or ()) if names_a_time(name)]
    if ordered := serial_correlation(target, pooled=len(tasks.test.shape) > 1, times=times):
        what, correlation = ordered
        name = what if isinstance(what, str) else f"the feature {_feature_name(tasks, what)}"
        yield (
            "The target's rows look ordered or clustered rather than independent: neighbouring "
            f"rows have a correlation of {correlation:.2f} in {name}. {advice}"
        )
    elif share := clustered_share(target):
        yield (
            "The target's rows look clustered rather than independent: "
            f"{share:.1%} of those examined lie in small, tight clusters. {advice}"
        )


def _coverage(tasks: Tasks) -> Iterator[str]:
    taught = {name for task in tasks.sources for name in task.classes or ()}
    untrained = _absent(tasks.train)
    alone = [name for name in untrained if name not in taught]
    shared = [name for name in untrained if name in taught]
    for names, lack in (
        (alone, "training example, so the model cannot learn {}"),
        (shared, "training example in the target, so only the sources can teach {}"),
        (_absent(tasks.test), "test example, so the test figures say nothing about {}"),
    ):
        if names:
            yield _lacking(names, lack)
    if 0 < (rows := len(tasks.test)) < FEWEST_TEST_ROWS:
        yield (
            f"The test set is too small to say much: with {rows} rows, even no mistake at all "
            f"leaves a true error of up to {1 - 0.025 ** (1 / rows):.1%} at 95% confidence."
        )


def foreign_classes(tasks: Tasks) -> list[str]:
    """The classes that the target lacks, from other tasks that seem to have the same label."""
    own = set(tasks.train.classes or ())
    others = (set(task.classes or ()) for task in (*tasks.sources, *tasks.held_out_tasks))
    return sorted({name for classes in others if len(classes & own) > 1 for name in classes - own})


def _unseen_classes(tasks: Tasks) -> Iterator[str]:
    """The model has only the classes of the rows that judge it, so those cannot show such errors.

    Good and Turing estimate the share of unseen classes by that of the classes seen once.
    """
    y = torch.cat([task.y for task in (tasks.train, tasks.validation, tasks.test) if task])
    once = int((y.bincount() == 1).sum())
    if tasks.sampling != "shots" and could_shift_bracket(once / len(y), len(y)):
        yield (
            f"The target's {len(y):,} rows are too few to show all the classes: {once} of them "
            "stand alone in their class. New rows will often be of a class that the model lacks, "
            "and no figure here counts those errors. Label more rows, or merge rare classes with "
            "data.classes."
        )


def _absent(task: Task) -> list[str]:
    if not len(task):
        return []
    present = set(task.y.unique().tolist()) if task.classes else set()
    return [name for index, name in enumerate(task.classes or ()) if index not in present]


def _lacking(classes: Sequence[str], lack: str) -> str:
    """A sentence on what the classes lack. `{}` in `lack` stands for "it" or "them"."""
    names = ", ".join(map(repr, classes[:8])) + (", ..." if len(classes) > 8 else "")
    if len(classes) == 1:
        return f"The class {names} has no {lack.format('it')}."
    return f"{len(classes)} classes ({names}) have no {lack.format('them')}."


def _target_sample(tasks: Tasks) -> Sample:
    """The target's rows in the order of the data, where the dataset gives it."""
    parts = {"train": tasks.train, "validation": tasks.validation, "test": tasks.test}
    present = {use: task for use, task in parts.items() if task}
    if not all(use in tasks.positions for use in present):
        return _sample(list(present.values()))
    positions = torch.cat([tasks.positions[use] for use in present])
    return _sample(list(present.values()), positions.argsort().numpy())


def _sample(tasks: Sequence[Task], order: Array | None = None) -> Sample:
    """Short runs of consecutive rows, spread evenly over the tasks' rows."""
    y = torch.cat([task.y.detach().cpu() for task in tasks]).numpy()
    order = np.arange(len(y)) if order is None else order
    width = max(1, torch.Size(tasks[0].shape).numel())
    most, run = min(_MOST_ROWS, max(200, _MOST_VALUES // width)), 10
    places = np.arange(len(y))
    if len(y) > most:
        starts = np.linspace(0, len(y) - run, most // run).astype(np.int64)
        places = np.unique(starts[:, None] + np.arange(run))
    rows = order[places]
    stride = -(-width * len(rows) // _MOST_VALUES) if len(tasks[0].shape) > 1 else 1
    x = np.empty((len(rows), -(-width // stride)), np.float32)
    offset = 0
    for task in tasks:
        inside = (rows >= offset) & (rows < offset + len(task))
        chosen, into = task.select(torch.from_numpy(rows[inside] - offset)), inside.nonzero()[0]
        for batch, values in chosen.batches():
            x[into[batch.numpy()]] = values.detach().cpu().float().reshape(-1, width)[:, ::stride]
        offset += len(task)
    classes = tasks[0].classes
    changes = np.count_nonzero(np.diff(y[order]))
    # Each of the parts may have been sorted on its own.
    in_blocks = classes is not None and 0 < changes < min(len(classes) * len(tasks), len(y) / 8)
    lopsided = classes is not None and len(y) - np.bincount(y).max() < 10
    neighbours = np.flatnonzero(np.diff(places) == 1)
    return Sample(x, y[rows], classes is not None, neighbours, bool(in_blocks and not lopsided))


def _feature_name(tasks: Tasks, index: int) -> str:
    names = tasks.described_inputs.names
    return repr(names[index]) if names else str(index)
