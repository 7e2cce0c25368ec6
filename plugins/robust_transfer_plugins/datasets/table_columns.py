"""One or more sheets as a single table, whose messages name the file, row and column."""

import difflib
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal

import numpy as np

from robust_transfer.contracts.data import LabelType
from robust_transfer.errors import InputError, choices, require
from robust_transfer_plugins.datasets import table_cells as cells
from robust_transfer_plugins.datasets.names import Array, Names, fold, listing, number
from robust_transfer_plugins.datasets.table_files import UNSAVED, Cells, Sheet

_UNNAMED = re.compile(r"|unnamed: ?\d+(\.\d+)?|__index_level_\d+__|\.\.\.1")
_DURATION = r"^(-?\d+ days?,? )?\d+:\d\d:\d\d"
_SAMPLE = 500


class Page:
    """A sheet without its empty rows and columns, with columns found by name."""

    def __init__(self, sheet: Sheet, decimal: str | None, *, keep_empty_rows: bool = False) -> None:
        import pyarrow as pa

        self.origin, self._delimiter, self.firm = sheet.origin, sheet.delimiter, decimal is not None
        self._decimal = decimal
        self.has_padding = sheet.has_padding
        empty = np.arange(0 if keep_empty_rows else len(sheet.numbers))
        for column in sheet.columns:
            if len(empty) and not pa.types.is_nested(column.type):
                part = column if len(empty) == len(column) else column.take(empty)
                empty = empty[_blank(part)]
        kept = np.delete(np.arange(len(sheet.numbers)), empty)
        require(len(kept), f"{self.origin} has a header but no rows.")
        self.numbers = sheet.numbers[kept]
        self.headers: list[str] = []
        self._columns: dict[str, list[tuple[str, Cells]]] = {}
        self._typed: dict[str, Array] = {}
        self.has_index = False
        self.index = {fold(header) for header in sheet.index}
        for place, (header, column) in enumerate(zip(sheet.headers, sheet.columns, strict=True)):
            header = " ".join(header.replace("\ufeff", "").split())
            if not _UNNAMED.fullmatch(fold(header)):
                self.headers.append(header)
                entry = (header, _without(column, empty))
                self._columns.setdefault(fold(header), []).append(entry)
                if place in sheet.typed:
                    self._typed[header] = sheet.typed[place][kept]
            elif not (blank := _blank(column)).all():
                require(
                    not self.headers or header,
                    f"{self.origin}, row {sheet.numbers[blank.argmin()]}: column {place + 1} has "
                    "a value but no header. Name the column, or look for a stray delimiter.",
                )
                self.has_index = True

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._columns

    def column(self, name: str, key: str) -> tuple[str, Cells]:
        """The header as the file spells it, and the cells."""
        import pyarrow as pa

        if name not in self:
            hint = choices(name, self.headers)
            if all(np.isfinite(number(header)) for header in self.headers[:-1] or self.headers):
                hint += " If the file has no header, name its columns in data.header."
            elif len(self.headers) == 1 and self._delimiter:
                hint = f"Its only column is {self.headers[0][:60]!r}. Set data.delimiter."
            raise InputError(f"{key}: {self.origin} has no column {name!r}. {hint}")
        found = self._columns[fold(name)]
        found = [entry for entry in found if entry[0] == name] or found
        require(len(found) == 1, f"{self.origin} has more than one column {name!r}.")
        header, column = found[0]
        require(
            not (pa.types.is_nested(column.type) or "binary" in str(column.type)),
            f"{self.origin}: the column {name!r} holds {column.type}. List it in data.drop.",
        )
        return header, column

    def typed(self, name: str) -> Array:
        """Which cells are stored as numbers or dates, so that no locale or format applies."""
        header, column = self.column(name, "data")
        stored = not re.search("string|dictionary", str(column.type))
        return self._typed.get(header, np.full(len(column), stored))

    def values(self, name: str, missing: Collection[str], truths: bool) -> cells.Numbers:
        header, column = self.column(name, "data")
        written = cells.as_numbers(
            self._written(header, column), self.decimal, missing, firm=self.firm, truths=truths
        )
        if (typed := self._typed.get(header)) is None:
            return written
        stored = cells.as_numbers(cells.only(column, typed), ".", missing, firm=True, truths=truths)
        values = np.where(typed, stored.values, written.values)
        return cells.Numbers(values, stored.text | written.text, written.ambiguous)

    def _written(self, header: str, column: Cells) -> Cells:
        return cells.only(column, ~self._typed[header]) if header in self._typed else column

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark that the file's numbers show, or else that its delimiter implies."""
        import pyarrow as pa

        if self._decimal:
            return self._decimal
        columns = [self._written(*entry) for group in self._columns.values() for entry in group]
        step = -(-len(self.numbers) // _SAMPLE)
        rows = np.arange(0, len(self.numbers), step)
        sample = [cells.as_text(c.take(rows)) for c in columns[:200] if cells.is_text(c)]
        chunks = [chunk for text in sample for chunk in getattr(text, "chunks", [text])]
        # Programs write a point in 1.5e-05 whatever the locale of the other numbers.
        joined = pa.chunked_array(chunks, pa.string())
        votes = cells.decimal_votes(joined.filter(~cells.matching(joined, "[eE]")))
        commas, points = (
            any(
                cells.matching(text, rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$").any()
                for text in sample
            )
            for mark in ",."
        )
        if votes["."] and votes[","]:
            return None
        if votes[","]:
            # Outside the delimiters of decimal-comma locales, 1.234 is more likely a fraction.
            return None if points and self._delimiter not in (";", "\t") else ","
        return None if not votes["."] and (commas or self._delimiter == ";") else "."


def _blank(column: Cells) -> Array:
    if cells.is_text(column):
        return cells.among(cells.as_text(column), ())
    return np.asarray(column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))


def _without(column: Cells, rows: Array) -> Cells:
    """Slices cost no memory, so a few empty rows do not copy a large table."""
    import pyarrow as pa

    if not len(rows):
        return column
    if len(rows) > 100:
        return column.take(np.delete(np.arange(len(column)), rows))
    starts, ends = [0, *(rows + 1)], [*rows, len(column)]
    pieces = [column[start:end] for start, end in zip(starts, ends, strict=True)]
    return pa.chunked_array([c for p in pieces for c in getattr(p, "chunks", [p])], column.type)


def _is_misspelt(word: str, common: Sequence[str]) -> bool:
    """Whether a rare name is near a common one. Numbered names, such as ward 12, always are."""
    return not re.search(r"\d", word) and bool(difflib.get_close_matches(word, common, 1, 0.65))


class Columns:
    """The rows of all the pages, in order."""

    def __init__(self, pages: Sequence[Page], missing: Collection[str], match_case: bool) -> None:
        self.pages, self.missing, self.match_case = pages, missing, match_case
        self.sizes = [len(page.numbers) for page in pages]
        self.warnings: list[str] = []
        self.dropped: dict[Literal["duplicates", "missing"], float] = {}
        """By its cause, the share of the target's rows that dropping rows has affected."""

    def __len__(self) -> int:
        return sum(self.sizes)

    def shared_headers(self) -> list[str]:
        """The columns of plain cells that every page has, once."""
        usable = []
        for name in self.pages[0].headers:
            with suppress(InputError):
                usable.append(self.header(name, "data"))
        return usable

    def origins(self) -> dict[str, Array]:
        """Each row's file, and its number there."""
        files = np.array([page.origin for page in self.pages], dtype=object)
        numbers = np.concatenate([page.numbers for page in self.pages])
        return {"file": np.repeat(files, self.sizes), "file_row": numbers}

    def header(self, name: str, key: str) -> str:
        """The first page's spelling of a column that every page must have."""
        spellings = [page.column(name, key)[0] for page in self.pages]
        return spellings[0]

    def fault(self, row: int, name: str, problem: str) -> InputError:
        """An error about one cell. `{}` in the problem stands for what the cell holds."""
        starts = np.cumsum([0, *self.sizes])
        index = int(starts.searchsorted(row, side="right")) - 1
        page, row = self.pages[index], int(row - starts[index])
        cell = cells.as_text(page.column(name, "data")[1][row : row + 1])[0].as_py()
        problem = problem.replace("{}", repr(cell[:40]) if cell else "an empty cell")
        return InputError(f"{page.origin}, row {page.numbers[row]}, column {name!r}: {problem}")

    def refuse(self, rows: Array, name: str, problem: str) -> None:
        """Raise a fault about the first of the marked rows, if there is one."""
        if rows.any():
            raise self.fault(int(rows.argmax()), name, problem)

    def text(self, name: str) -> Cells:
        import pyarrow as pa

        texts = [cells.as_text(page.column(name, "data")[1]) for page in self.pages]
        return pa.chunked_array([c for t in texts for c in getattr(t, "chunks", [t])], pa.string())

    def _refuse_errors(self, name: str, text: Cells) -> None:
        errors = cells.matching(text, cells.ERRORS)
        if errors.any():
            self.refuse(
                cells.matching(text, UNSAVED),
                name,
                "the formula has no saved value. Open the file in a spreadsheet and save it.",
            )
            self.refuse(
                errors & ~cells.among(text, self.missing),
                name,
                "{} is a spreadsheet's error. Correct it, or list it in data.missing_values.",
            )

    def typed(self, name: str) -> Array:
        return np.concatenate([page.typed(name) for page in self.pages])

    def is_declared_categorical(self, name: str) -> bool:
        return any("dictionary" in str(page.column(name, "data")[1].type) for page in self.pages)

    def holds_truths(self, name: str) -> bool:
        """Whether the cells are TRUE and FALSE, perhaps with some written as 1 and 0."""
        text = self.text(name)
        plain = cells.among(text, [*self.missing, "0", "1", "0.0", "1.0"])
        return bool(not plain.all() and (plain | cells.among(text, cells.TRUTHS)).all())

    def label_type(self, name: str) -> LabelType:
        """The type that the column is stored in, or that pandas would give its text."""
        kinds = " ".join(str(page.column(name, "data")[1].type) for page in self.pages)
        written = any(page.has_padding for page in self.pages)
        if "string" in kinds and not written and not self.typed(name).any():
            return "text"
        if self.holds_truths(name):
            return "boolean"
        fractional = cells.matching(self.text(name), r"^-?\d+[.,]\d").any()
        return "float" if fractional or re.search("float|double", kinds) else "integer"

    def holds_durations(self, name: str) -> bool:
        """Whether the cells are stored as durations or times of day, whose unit is arbitrary."""
        kinds = [str(page.column(name, "data")[1].type) for page in self.pages]
        if any(re.match(r"duration|time\d", kind) for kind in kinds):
            return True
        if not any("string" in kind for kind in kinds) or not (typed := self.typed(name)).any():
            return False
        return bool((typed & cells.matching(self.text(name), _DURATION)).any())

    def numbers(
        self, name: str, advice: str, *, optional: bool = False, truths: bool = False
    ) -> Array | None:
        """NaN marks a missing value. With `truths`, TRUE and FALSE are 1 and 0.

        An `optional` column gives None if it is mostly text, or mixes TRUE and FALSE with 1 and 0.
        """
        parts = [page.values(name, self.missing, truths) for page in self.pages]
        values, text = (np.concatenate([getattr(p, a) for p in parts]) for a in ("values", "text"))
        if text.any():
            self._refuse_errors(name, self.text(name))
        if (
            optional
            and text.any()
            and (text.sum() > (~np.isnan(values)).sum() or self.holds_truths(name))
        ):
            return None
        self.refuse(text, name, f"{{}} is not a number. {advice}")
        for start, part in zip(np.cumsum([0, *self.sizes]), parts, strict=False):
            if part.ambiguous is not None:
                raise self.fault(
                    start + part.ambiguous,
                    name,
                    "{} could have a decimal mark or a thousands separator. "
                    "Set data.decimal to point or comma.",
                )
        too_large = np.abs(values) > np.finfo(np.float32).max
        self.refuse(too_large, name, "{} is infinite, or too large for a 32-bit float.")
        return np.asarray(values)

    def times(self, name: str, form: str | None) -> Array:
        """Numbers, or dates as seconds. NaN marks a missing value."""
        if not form and (values := self.numbers(name, "Correct it.", optional=True)) is not None:
            return values
        text = self.text(name)
        self._refuse_errors(name, text)
        times = cells.as_times(text, form)
        # A stored number such as 20240131 still needs the form to be a date.
        if form and (dates := self.typed(name) & cells.matching(text, r"^\d{4}-")).any():
            times = np.where(dates, cells.as_times(text, None), times)
        self.refuse(
            np.isnan(times) & ~cells.among(text, self.missing),
            name,
            f"{{}} is not a date like {form or '2024-01-31'}. "
            "Give the form in data.time_format, such as %d/%m/%Y.",
        )
        return times

    def names(self, name: str, *, only_empty_is_missing: bool = False) -> tuple[Names, Array]:
        """The names, and which rows have none."""
        import pyarrow.compute as pc

        text = self.text(name)
        self._refuse_errors(name, text)
        if any(page.has_padding for page in self.pages):
            self.refuse(
                cells.matching(text, r"\n.*[,;\t|].*(\n|$)"),
                name,
                "{} runs over several rows. Is a quotation mark left open?",
            )
        absent = cells.among(text, () if only_empty_is_missing else self.missing)
        names, merged = cells.as_names(pc.filter(text, ~absent), match_case=self.match_case)
        if merged:
            self.warnings.append(
                f"In the column {name!r}, names that differ only in letter case or a final point "
                "are read as one, "
                f"such as {listing(merged[0])}. data.match_case=true keeps them apart."
            )
        counts = np.bincount(names.codes, minlength=1)
        if counts.min() == 1 and np.median(counts) >= 10:
            common = [names.names[code] for code in np.flatnonzero(counts >= 10)]
            lone = [names.names[code] for code in np.flatnonzero(counts == 1)[:20]]
            if lone := [word for word in lone if _is_misspelt(word, common)]:
                self.warnings.append(
                    f"In the column {name!r}, only one row has {listing(lone)}. "
                    "Is it a misspelling?"
                )
        codes = np.full(len(self), -1)
        codes[~absent] = names.codes
        return Names(codes, names.names), absent
