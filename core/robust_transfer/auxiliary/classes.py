"""Pairing a model's outputs with the target's."""

import math

import torch
from torch import Tensor

from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.contracts import Task
from robust_transfer.errors import choices, require

_AMBIGUOUS = "names several of the model's classes. Give their numbers in `outputs`."


class Mismatch(Exception):
    """The outputs do not answer the target's question, though the features may still serve."""


def output_map(
    entry: AuxiliaryConfig,
    width: int,
    classes: tuple[str, ...] | None,
    regression: bool | None,
    target: Task,
) -> Tensor:
    """The matrix (target's outputs, width) from the model's outputs to the target's."""
    if target.classes is None:
        if regression is False or width != 1:
            what = "classifies" if regression is False else f"has {width} outputs"
            raise Mismatch(f"it {what}, but the target is a regression with one output.")
        return torch.ones(1, 1)
    if regression:
        raise Mismatch("it is a regression, but the target has classes.")
    # One logit stands for two classes, of which the first has the logit zero.
    logits = torch.tensor([[0.0], [1.0]]) if width == 1 else torch.eye(width)
    names = entry.classes or classes
    require(
        names is None or len(names) == len(logits),
        f"classes has {len(names or ())} names, but the model's outputs stand for {len(logits)}.",
    )
    groups = _groups(entry, names, len(logits), target.classes)
    matrix = torch.stack([logits[group].mean(dim=0) for group in groups])
    return matrix[1:] - matrix[:1] if len(matrix) == 2 else matrix


def _groups(
    entry: AuxiliaryConfig, names: tuple[str, ...] | None, count: int, wanted: tuple[str, ...]
) -> list[list[int]]:
    """For each of the target's classes, the model's classes that stand for it."""
    known = names or tuple(map(str, range(count)))
    if entry.outputs is not None:
        # Where no name is a number, a number is a position.
        numbers = () if any(map(str.isdecimal, known)) else map(str, range(count))
        index_of = {own: int(own) for own in numbers} | {own: known.index(own) for own in known}
        for name in entry.outputs:
            require(name in wanted, f"outputs: no target class {name!r}. {choices(name, wanted)}")
        for name in wanted:
            require(entry.outputs.get(name), f"outputs gives nothing for the class {name!r}.")
            for own in entry.outputs[name]:
                problem = f"outputs.{name}: the model has no class {own!r}."
                require(known.count(own) < 2, f"outputs.{name}: {own!r} {_AMBIGUOUS}")
                require(own in index_of, f"{problem} {choices(own, known)}")
        return [[index_of[own] for own in entry.outputs[name]] for name in wanted]
    remedy = "Pair them with `outputs: {TARGET_CLASS: [MODEL_CLASS, ...], ...}`"
    if entry.match == "names" and names:
        if shared := [name for name in wanted if names.count(name) > 1]:
            raise Mismatch(f"{shared[0]!r} {_AMBIGUOUS}")
        for spell in (str, str.casefold):
            places = {spell(name): index for index, name in enumerate(names)}
            if all(spell(name) in places for name in wanted):
                return [[places[spell(name)]] for name in wanted]
        also = ", or in order with `match: position`" * (count == len(wanted))
        raise Mismatch(
            f"its classes are {_some(names)}, but the target's are {_some(wanted)}. {remedy}{also}."
        )
    if count != len(wanted):
        also = ", counting the model's from 0, or name them all with `classes`" * (not names)
        raise Mismatch(
            f"it has {count} classes, but the target has {len(wanted)}: {_some(wanted)}. "
            f"{remedy}{also}."
        )
    return [[index] for index in range(count)]


def guessed_order(
    entry: AuxiliaryConfig, classes: tuple[str, ...] | None, target: Task
) -> str | None:
    """A doubt, where nameless outputs were paired with classes whose order is only a convention."""
    told = classes or entry.classes or entry.outputs or entry.match == "position"
    if told or target.classes in (None, tuple(map(str, range(len(target.classes or ()))))):
        return None
    return (
        f"has no names for its classes, so they are taken to be {_some(target.classes or ())}, "
        "in that order. State them with `classes`."
    )


def narrowing(name: str, matrix: Tensor) -> str | None:
    """What to bear in mind if a matrix from `output_map` drops or merges some of the classes."""
    outputs, width = matrix.shape
    if width <= outputs + (outputs == 1):
        return None
    return (
        f"The figures are not those of {name} as it stands: its {width:,} classes are reduced to "
        "the data's, so that it cannot err by choosing another."
    )


def misordered(outputs: Tensor, task: Task) -> list[str]:
    """A warning, if another pairing of outputs and classes would be right far more often."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    if task.classes is None:
        return []
    count, rows = len(task.classes), len(task)
    predicted = outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()
    confusion = (predicted.cpu() * count + task.y).bincount(minlength=count**2).view(count, count)
    order = linear_sum_assignment(confusion.numpy(), maximize=True)[1]
    right, best = int(confusion.trace()), int(confusion[range(count), order].sum())
    if best - right < 2 * math.sqrt(rows) + count or best <= task.y.bincount().max():
        return []
    moved = [f"{task.classes[i]!r} as {task.classes[j]!r}" for i, j in enumerate(order) if i != j]
    return [
        f"The model's classes seem to be in another order: it is right on {right / rows:.1%} of "
        f"the rows, but would be on {best / rows:.1%} if one read {', '.join(moved[:10])}. "
        "Name them in the order of its outputs with `classes`."
    ]


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
