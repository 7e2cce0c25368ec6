"""Batching problems: stacking and indexing dataclasses of tensors along their first axis."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def outline(value: Any) -> Any:
    """All but the numbers in its tensors. Values with equal outlines can be stacked."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if getattr(value, "replicated", False):
        return type(value), *(outline(getattr(value, f.name)) for f in fields(value))
    return value


def stack(values: Sequence[T]) -> T:
    """Values of one replicate each, and of one outline, as a single value."""
    parts: Any = values
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts))  # type: ignore[return-value]
    if getattr(first, "replicated", False):
        names = [f.name for f in fields(first)]
        whole: T = replace(first, **{n: stack([getattr(p, n) for p in parts]) for n in names})
        return whole
    return values[0]


def take(value: T, rows: Tensor | slice) -> T:
    """The chosen replicates. A leading axis of size 1 is shared, and stays."""
    whole: Any = value
    if isinstance(whole, Tensor):
        return whole if len(whole) == 1 else whole[rows]  # type: ignore[return-value]
    if getattr(whole, "replicated", False):
        parts = {f.name: take(getattr(whole, f.name), rows) for f in fields(whole)}
        taken: T = replace(whole, **parts)
        return taken
    return value


def put(value: T, rows: Tensor, part: T) -> T:
    """A copy with the chosen replicates replaced."""
    whole: Any = value
    if whole is part:
        return value
    if isinstance(whole, Tensor):
        return whole.index_copy(0, rows, part)  # type: ignore[arg-type, return-value]
    names = [f.name for f in fields(whole)]
    result: T = replace(whole, **{n: put(getattr(whole, n), rows, getattr(part, n)) for n in names})
    return result
