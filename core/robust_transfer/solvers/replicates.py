"""Taking and replacing some of the replicates of a dataclass of tensors."""

from dataclasses import fields, replace
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def take(value: T, rows: Tensor) -> T:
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
