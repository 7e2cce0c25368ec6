"""Columns of names, such as labels, tasks and categories, held as integer codes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from robust_transfer.errors import choices, require

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Names:
    """Row i is called `names[codes[i]]`. The names are in natural order: 2 before 10."""

    codes: Array
    names: tuple[str, ...]

    @classmethod
    def of(cls, values: Array | Sequence[str]) -> Self:
        distinct, codes = np.unique(np.asarray(values), return_inverse=True)
        return cls.spelt(codes, [spell(value) for value in distinct])

    @classmethod
    def spelt(cls, codes: Array, spellings: Sequence[str]) -> Self:
        """Codes into any list of spellings. Equal spellings become one name."""
        names = natural_order(set(spellings))
        index = {name: code for code, name in enumerate(names)}
        return cls(np.array([index[s] for s in spellings], dtype=np.int64)[codes], tuple(names))

    def rows_by_name(self) -> dict[str, Array]:
        order = np.argsort(self.codes, kind="stable")
        ends = np.cumsum(np.bincount(self.codes, minlength=len(self.names)))
        parts = zip(self.names, np.split(order, ends[:-1]), strict=True)
        return {name: rows for name, rows in parts if len(rows)}


def spell(value: Any) -> str:
    """The name of a value. A whole number has no decimal point, however it was stored."""
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def fold(name: str) -> str:
    """A name without its letter case and spare spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def number(name: str) -> float:
    """The number that a name spells, or NaN."""
    try:
        return float(name)
    except ValueError:
        return np.nan


def natural_order(names: Iterable[str]) -> list[str]:
    listed = list(names)
    if all(np.isfinite(number(name)) for name in listed):
        return sorted(listed, key=lambda name: (number(name), name))
    return sorted(listed, key=lambda n: (re.sub(r"\d+", lambda m: m[0].zfill(20), fold(n)), n))


def find(wanted: str, known: Sequence[str], key: str, what: str) -> int:
    """The position of a name: as spelt, or else in any letter case, or else as the same number."""
    wanted = str(wanted)
    for form in (str, fold, number):
        matches = [index for index, name in enumerate(known) if form(name) == form(wanted)]
        if matches:
            break
    require(matches, f"{key}: there is no {what} {wanted!r}. {choices(wanted, known)}")
    options = " or ".join(repr(known[index]) for index in matches)
    require(len(matches) == 1, f"{key}: the {what} {wanted!r} could be {options}.")
    return matches[0]


def listing(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + more
