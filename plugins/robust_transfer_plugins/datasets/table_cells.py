"""Cells as numbers, names and times, however a spreadsheet's locale spelt them."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from robust_transfer.errors import InputError
from robust_transfer_plugins.datasets.names import Array, Names, fold, number, spell
from robust_transfer_plugins.datasets.table_files import Cells

MISSING = ("NA", "N/A", "#N/A", "NaN", "null", "?")
DECIMALS = {"auto": None, "point": ".", "comma": ",", ".": ".", ",": ","}
TRUTHS = {"true": "1", "false": "0"}
# Among numbers these can only mean "no value". Among names they may be names.
_MISSING_NUMBERS = ("none", "-", "--", "–", "—", ".", "<na>", "n.a.")
ERRORS = r"^(#[¡¿]?[\p{Lu}/0_]+[!?]|Err:\d{3}|#{4,})$"
"""What spreadsheets show for a failed formula, in any language, or for too narrow a column."""
_BLANKS = " \t\r\n\u00a0\u202f\u2009\u200b\ufeff"
_GLANCE = 100


def _pattern(decimal: str) -> str:
    point, other = re.escape(decimal), r"\." if decimal == "," else ","
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other}'’ \x{{a0}}\x{{202f}}\x{{2009}}]\d{{3}})+)"
    return rf"(?i)^[+\-−]?(({whole}({point}\d*)?|{point}\d+)(e[+\-−]?\d+)?|inf|infinity|∞)$"


@dataclass(frozen=True, eq=False)
class Numbers:
    values: Array
    """NaN where a cell is missing or is text."""
    text: Array
    """Whether each cell is text."""
    ambiguous: int | None = None
    """A row whose value depends on a decimal mark that nothing settles."""


def is_text(cells: Cells) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def as_text(cells: Cells) -> Cells:
    """Without surrounding blanks, or the marks that keep a spreadsheet from reading a number."""
    import pyarrow as pa
    import pyarrow.compute as pc

    text = pc.utf8_trim(cells.cast(pa.string()).fill_null(""), _BLANKS)
    if any(pc.any(pc.starts_with(text, mark)).as_py() for mark in "\"='"):
        text = pc.replace_substring_regex(
            text, r"""^=?"(.*)"$|^'(.*)'$|^'([\d+\-].*)$""", r"\1\2\3"
        )
    return text


def only(text: Cells, rows: Array) -> Cells:
    """With every cell but the marked ones emptied."""
    import pyarrow.compute as pc

    return text if rows.all() else pc.if_else(rows, text, None)


def _mask(cells: Cells) -> Array:
    return np.asarray(cells.to_numpy(zero_copy_only=False), dtype=bool)


def matching(text: Cells, pattern: str) -> Array:
    import pyarrow.compute as pc

    return _mask(pc.match_substring_regex(text, pattern))


def among(text: Cells, words: Collection[str]) -> Array:
    """Whether each cell is empty or one of the words, in any letter case."""
    import pyarrow as pa
    import pyarrow.compute as pc

    return _mask(pc.is_in(pc.utf8_lower(text), pa.array(["", *(word.lower() for word in words)])))


def truths_as_digits(cells: Cells) -> Cells:
    """TRUE and FALSE, in any letter case, become 1 and 0."""
    import pyarrow.compute as pc

    text = as_text(cells)
    for word, digit in TRUTHS.items():
        text = pc.replace_substring_regex(text, f"(?i)^{word}$", digit)
    return text


def decimal_votes(text: Cells) -> dict[str, int]:
    """How many cells are numbers only under each decimal mark."""
    point, comma = (matching(text, _pattern(mark)) for mark in ".,")
    return {".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())}


def as_numbers(
    cells: Cells, decimal: str | None, missing: Collection[str], *, firm: bool, truths: bool = False
) -> Numbers:
    """`decimal` is the file's mark, if known. Unless it is `firm`, the column's own cells win.

    With `truths`, TRUE and FALSE are the numbers 1 and 0.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    codes = [code for code in map(number, missing) if np.isfinite(code)]

    def known(values: Array) -> Array:
        return np.where(np.isin(values, codes), np.nan, values) if codes else values

    values = _plain_numbers(cells, decimal)
    if values is None:
        text = truths_as_digits(cells) if truths else as_text(cells)
        absent = among(text, [*missing, *_MISSING_NUMBERS])
        values = _plain_numbers(pc.if_else(absent, "nan", text), decimal)
    if values is not None:
        return Numbers(known(values), np.zeros(len(values), bool))
    if not firm:
        votes = decimal_votes(text)
        decimal = max(votes, key=votes.__getitem__) if any(votes.values()) else decimal
    valid = matching(text, _pattern(decimal or ".")) & ~absent
    unsettled = valid & matching(text, "[.,]") if decimal is None else np.zeros(1, bool)
    digits = pc.if_else(valid, text, "nan")
    grouping = r"\." if decimal == "," else ","
    digits = pc.replace_substring_regex(
        digits, rf"[{grouping}'’ \x{{a0}}\x{{202f}}\x{{2009}}+]", ""
    )
    for old, new in ((",", "."), ("−", "-"), ("∞", "inf")):
        digits = pc.replace_substring(digits, old, new)
    values = known(digits.cast(pa.float64()).to_numpy(zero_copy_only=False))
    return Numbers(values, ~valid & ~absent, int(unsettled.argmax()) if unsettled.any() else None)


def _plain_numbers(cells: Cells, decimal: str | None) -> Array | None:
    """The quick way, for a column that holds nothing but ordinary numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = cells.type
    if is_text(cells):
        if decimal != "." and pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        if decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        return None
    try:
        cells[:_GLANCE].cast(pa.float64(), safe=False)  # Arrow is slow to refuse a long column
        return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None


def as_names(text: Cells, *, match_case: bool) -> tuple[Names, list[list[str]]]:
    """Names, each in its most common spelling, and the spellings that differed by case."""
    import pyarrow.compute as pc

    spellings = pc.unique(text)
    codes = pc.index_in(text, spellings).to_numpy(zero_copy_only=False)
    listed = [" ".join(spelling.split()) for spelling in spellings.to_pylist()]
    whole = all(re.fullmatch(r"-?\d+|", key(s)) and fold(s) not in TRUTHS for s in listed)
    variants: dict[str, list[str]] = {}
    for code in np.argsort(-np.bincount(codes, minlength=len(listed)), kind="stable"):
        variants.setdefault(key(listed[code], match_case), []).append(listed[code])
    shown = [key(s) if whole else variants[key(s, match_case)][0] for s in listed]
    merged = [sorted(set(group)) for group in variants.values()]
    cased = [
        group
        for group in merged
        if len(group) > len({key(s) for s in group}) and not re.fullmatch(r"-?\d+", key(group[0]))
    ]
    return Names.spelt(codes, shown), cased


def key(name: str, match_case: bool = False) -> str:
    """What two spellings of one name share. 5.0 is 5 and TRUE is 1, but the code 01 is not 1."""
    name = TRUTHS.get(name.casefold(), name)
    if re.fullmatch(r"[+-]?(0|[1-9]\d{0,14})([.,]0{1,2})?|[+-]?\d+\.\d+e[+-]\d+|-?\d+\.0+", name):
        value = number(name.replace(",", "."))
        return spell(value) if value.is_integer() else name
    return " ".join(name.split()) if match_case else fold(name).removesuffix(".")


def as_times(text: Cells, form: str | None) -> Array:
    """Seconds, and NaN for a cell that is no date. With no `form`, only ISO 8601 is a date."""
    import pandas as pd

    try:
        times = pd.to_datetime(
            text.to_pandas(), format=form or "ISO8601", errors="coerce", utc=True
        )
    except ValueError as error:
        raise InputError(f"data.time_format: {error}") from error
    return np.asarray((times - pd.Timestamp(0, tz="UTC")).dt.total_seconds())
