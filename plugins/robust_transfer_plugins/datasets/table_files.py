"""CSV, TSV, Excel and Parquet files, and DataFrames, as columns of untyped cells."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np

from robust_transfer.errors import InputError, require
from robust_transfer.text import decode
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.names import Array, find, fold, listing, spell

Cells = Any
"""A pyarrow array. pyarrow is slow to import and has no annotations."""

SUFFIXES = (".csv", ".tsv", ".tab", ".data", ".xlsx", ".xlsm", ".parquet", ".pq")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
UNSAVED = "#UNSAVED_FORMULA!"
"""Stands in for a formula with no saved value, which is a fault only in a column that is used."""
_MISTAKEN = {
    b"\xd0\xcf\x11\xe0": "an old or locked Excel file. Save it as .xlsx.",
    b"\x93NUM": "an array. Use the dataset `arrays`.",
    **dict.fromkeys(
        (b"\x1f\x8b", b"BZh9", b"\xfd7zX", b"(\xb5/\xfd"),
        f"compressed. Unpack it, or end its name in the right one of {', '.join(COMPRESSED)}.",
    ),
}
_DELIMITERS = "\t;,|"
_VISIBLE = re.compile(r"\S")
_HEAD_ROWS, _HEAD_CHARACTERS = 200, 4_000_000


@runtime_checkable
class DataFrame(Protocol):
    """Recognises a pandas DataFrame in a config without importing pandas."""

    def itertuples(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class Sheet:
    origin: str
    headers: Sequence[str]
    columns: Sequence[Cells]
    numbers: Array
    """Each row's number, as a spreadsheet or an editor shows it."""
    delimiter: str | None = None
    typed: Mapping[int, Array] = field(default_factory=dict)
    """By a text column's place, which cells were numbers or dates. Python has spelt those."""
    index: Collection[str] = ()
    """The headers of a DataFrame's index."""
    has_padding: bool = True
    """Whether people laid the cells out, as in CSV and Excel, so that empty rows mean nothing."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How the file is written. Each setting is needed only where the file leaves it open."""

    delimiter: str | None = None
    """What separates the cells: one character, `tab`, or `space` for any run of blanks."""
    sheet: str | None = None
    """The sheet to read from an Excel file."""
    header: tuple[str, ...] | None = None
    """The names of the columns, for a text or Excel file that has none."""


def read_sheet(path: Path, dialect: Dialect, expected: Collection[str]) -> Sheet:
    """The table in a file. Its header is the first full row with one of the expected names."""
    limits.check_file(path)
    expected = {fold(name) for name in expected}
    if path.suffix.casefold() in COMPRESSED:
        return _delimited(path, dialect, expected)
    with limits.reading(path, "a table"), path.open("rb") as file:
        start = file.read(4)
    for mark, what in _MISTAKEN.items():
        require(not start.startswith(mark), f"{path} is {what}")
    if start == b"PAR1" or path.suffix.casefold() in (".parquet", ".pq"):
        return _parquet(path)
    if start == b"PK\3\4" or path.suffix.casefold() in (".xlsx", ".xlsm"):
        return _excel(path, dialect, expected)
    return _delimited(path, dialect, expected)


def from_frame(frame: Any, origin: str) -> Sheet:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.compute as pc

    require(isinstance(frame, pd.DataFrame), f"{origin} must be a pandas DataFrame.")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    columns, typed = [], {}
    for place, (_, series) in enumerate(frame.items()):
        try:
            column = pa.array(_ordinary(series), from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):  # a column of mixed types
            column = pa.array(series.astype("string"), from_pandas=True)
            typed[place] = _typed(series)
        if pa.types.is_boolean(column.type):  # spelt as pandas writes them to a CSV file
            column, typed[place] = pc.if_else(column, "True", "False"), series.notna().to_numpy()
        columns.append(column)
    headers = [str(name) for name in frame.columns]
    numbers = np.arange(len(frame))
    return Sheet(origin, headers, columns, numbers, None, typed, _spelt(named), has_padding=False)


def _ordinary(series: Any) -> Any:
    """Periods as their first moments, and intervals as categories. Arrow has neither type."""
    import pandas as pd

    if isinstance(series.dtype, pd.PeriodDtype):
        return series.dt.to_timestamp()
    kind = series.cat.categories.dtype if series.dtype == "category" else series.dtype
    if isinstance(kind, pd.IntervalDtype | pd.PeriodDtype):
        return series.astype("category").cat.rename_categories(str)
    return series


def _typed(values: Iterable[Any]) -> Array:
    return np.array([not isinstance(value, str | None) for value in values], dtype=bool)


def _parquet(path: Path) -> Sheet:
    from pyarrow import parquet

    with limits.reading(path, "Parquet"), parquet.ParquetFile(path) as file:
        facts = file.metadata
        stored = sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups))
        limits.check_size(max(stored, 8 * facts.num_rows * facts.num_columns), str(path))
        table = file.read()
        table.validate(full=True)
        frame = table.schema.pandas_metadata or {}
        kinds = {c.get("field_name"): str(c.get("numpy_type")) for c in frame.get("columns", ())}
        columns = [
            _periods(column, kinds[name]) if kinds.get(name, "").startswith("period[") else column
            for name, column in zip(table.column_names, table.columns, strict=True)
        ]
        index = [name for name in frame.get("index_columns", ()) if isinstance(name, str)]
    numbers = np.arange(len(table)) + 1
    return Sheet(str(path), table.column_names, columns, numbers, index=index, has_padding=False)


def _periods(column: Cells, kind: str) -> Cells:
    """Parquet holds periods as whole numbers, and only pandas' own notes say otherwise."""
    import pandas as pd
    import pyarrow as pa

    periods = pd.Series(pd.api.types.pandas_dtype(kind).__from_arrow__(column))
    return pa.array(_ordinary(periods), from_pandas=True)


def _excel(path: Path, dialect: Dialect, expected: Collection[str]) -> Sheet:
    import openpyxl
    import pyarrow as pa

    with limits.reading(path, "Excel"), path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and other things that are not cells
        archive = zipfile.ZipFile(file)
        require(
            "[Content_Types].xml" in archive.namelist(),
            f"{path} is a zip, but no Excel file. Unpack it, or save the table as .xlsx or .csv.",
        )
        limits.check_zip(archive, path)
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        titles = [sheet.title for sheet in sheets]
        if dialect.sheet is not None:
            sheets = [sheets[find(dialect.sheet, titles, "data.sheet", "sheet")]]
        heads = [(s, list(map(_spelt, islice(_values(s), _HEAD_ROWS)))) for s in sheets]
        scored = [(_header(head, expected), sheet) for sheet, head in heads if any(head)]
        require(scored, f"{path} is empty.")
        scored = [entry for entry in scored if entry[0][0]] or scored[:1]
        require(
            len(scored) == 1,
            f"{path} has tables in the sheets {listing([sheet.title for _, sheet in scored])}. "
            "Choose one with data.sheet.",
        )
        (_, _, start), sheet = scored[0]
        rows, size = [], 0
        for row in _values(sheet, file):
            rows.append(row)
            size += len(row) + 1
            limits.check_size(64 * size, str(path))
    headers, start = (
        (list(dialect.header), 0) if dialect.header else (_spelt(rows[start]), start + 1)
    )
    rows = rows[start:]
    width = max([len(headers), *map(len, rows)])
    limits.check_size(8 * width * len(rows), str(path))
    columns, typed = [], {}
    for place in range(width):
        values = [row[place] if place < len(row) else "" for row in rows]
        columns.append(pa.array(_spelt(values), pa.string()))
        typed[place] = _typed(values)
    headers = headers + [""] * (width - len(headers))
    return Sheet(str(path), headers, columns, np.arange(len(rows)) + start + 1, typed=typed)


def _values(sheet: Any, file: IO[bytes] | None = None) -> Iterable[list[Any]]:
    """The rows. Given the workbook's file, formulas with no saved value are marked."""
    from openpyxl.cell.read_only import EMPTY_CELL

    formulas = None
    sheet.reset_dimensions()  # some programs write the wrong ones
    for cells in sheet.iter_rows():
        row = ["" if cell.value is None else cell.value for cell in cells]
        for place, cell in enumerate(cells):
            # Only a second reading tells a formula with no value from a styled empty cell.
            if file and cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n":
                formulas = _formulas(file, sheet.title) if formulas is None else formulas
                row[place] = UNSAVED if (cell.row, cell.column) in formulas else ""
        yield _trimmed(row)


def _formulas(file: IO[bytes], title: str) -> set[tuple[int, int]]:
    import openpyxl

    sheet = openpyxl.load_workbook(file, read_only=True)[title]
    sheet.reset_dimensions()
    return {(c.row, c.column) for row in sheet.iter_rows() for c in row if c.data_type == "f"}


def _spelt(values: Iterable[Any]) -> list[str]:
    return [spell(value) for value in values]


def _text(path: Path) -> str:
    """The file's text, unpacked if its name says that it is compressed."""
    from pandas.io.common import get_handle

    most = min(limits.MAX_TEXT_BYTES, limits.most_expanded(path))
    raw = bytearray()
    with (
        limits.reading(path, "a table"),
        get_handle(path, "rb", compression="infer", is_text=False) as file,
    ):
        while chunk := file.handle.read(2**24):
            raw += chunk
            require(len(raw) <= most, f"{path} holds more than the limit of {most:,} bytes.")
    return decode(raw, str(path))


def _delimited(path: Path, dialect: Dialect, expected: Collection[str]) -> Sheet:
    text = _text(path).rstrip("\x1a")
    require(text and not text.isspace(), f"{path} is empty.")
    delimiters = {"tab": "\t", "\\t": "\t", "space": "\t", None: _DELIMITERS}.get(
        dialect.delimiter, dialect.delimiter or ""
    )
    if dialect.delimiter == "space":
        lines = (re.findall(r'"[^"]*"|\S+', line) for line in text.splitlines())
        text = "\n".join("\t".join(line) for line in lines)
    with limits.reading(path, "a table"):
        heads = {delimiter: _head(text, delimiter) for delimiter in delimiters}
    delimiter = max(heads, key=lambda candidate: _header(heads[candidate], expected)[:2])
    head, ends = heads[delimiter], _ends(text, delimiter)
    start = _header(head, expected)[2]
    headers, start = (list(dialect.header), 0) if dialect.header else (head[start], start + 1)
    require(
        len(headers) <= limits.MAX_FEATURES,
        f"{path} has more than the limit of {limits.MAX_FEATURES:,} columns.",
    )
    body = [row for row in head[start:] if any(row)]
    if _lacks_index_header(headers, body):
        headers = ["", *headers]
    headers = _trimmed(headers)
    # Every row may end in a delimiter, and the parser is fastest when it knows.
    usual = Counter(map(len, body)).most_common(1)[0][0] if body else 0
    require(_VISIBLE.search(text, ends[start]), f"{path} has a header but no rows.")
    data = memoryview(text.encode())[len(text[: ends[start]].encode()) :]
    del text
    columns, numbers = _parse(data, delimiter, len(headers), max(usual, len(headers)), path, start)
    headers = headers + [""] * (len(columns) - len(headers))
    return Sheet(str(path), headers, columns, numbers, delimiter)


def _reader(lines: Iterable[str], delimiter: str) -> Iterable[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _head(text: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        for row in islice(_reader(io.StringIO(text[:_HEAD_CHARACTERS], ""), delimiter), _HEAD_ROWS):
            rows.append([cell.strip() for cell in row])
    except csv.Error:  # under the wrong delimiter, a wide row is one enormous cell
        return rows or [[""]]
    return rows


def _ends(text: str, delimiter: str) -> Sequence[int]:
    """Where the text continues after 0, 1, 2, ... rows."""
    stream, ends = io.StringIO(text[:_HEAD_CHARACTERS], ""), [0]
    try:
        for _ in islice(_reader(stream, delimiter), _HEAD_ROWS):
            ends.append(stream.tell())
    except csv.Error:
        ends.append(stream.tell())
    return ends


def _header(rows: Sequence[list[str]], expected: Collection[str]) -> tuple[bool, int, int]:
    """Whether a row has an expected name, the usual width of a row, and the header's position."""
    filled = [sum(map(bool, row)) for row in rows]
    widths = sorted(count for count in filled if count > 1)
    usual = widths[len(widths) // 2] if widths else 1
    named = [i for i, row in enumerate(rows) if any(fold(cell) in expected for cell in row)]
    full = [i for i, count in enumerate(filled) if count >= max(0.6 * usual, min(usual, 2))]
    # The header can be the only row that names a column with no cells.
    start = next((i for i in named if i in full), full[0] if full else 0)
    consistent = sum(len(row) == len(rows[start]) for row in rows[start:]) > len(rows[start:]) / 2
    return start in named, usual if consistent else 0, start


def _lacks_index_header(headers: Sequence[str], body: Sequence[list[str]]) -> bool:
    """R writes row names, and no header cell for them."""
    return (
        len(body) > 1
        and all(len(row) == len(headers) + 1 and row[0].isdigit() for row in body)
        and any(row[-1] for row in body)
        and [int(row[0]) for row in body] == list(range(1, len(body) + 1))
    )


def _trimmed(cells: list[Any]) -> list[Any]:
    end = len(cells)
    while end and not str(cells[end - 1]).strip():
        end -= 1
    return cells[:end]


def _parse(
    data: memoryview, delimiter: str, named: int, width: int, path: Path, above: int
) -> tuple[list[Cells], Array]:
    """Text columns and row numbers. Rows differ in length only by empty cells at their ends."""
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    odd: dict[int, list[str]] = {}
    faults = []

    def handle(row: Any) -> str:
        try:
            cells = next(iter(_reader([row.text], delimiter)))
        except csv.Error:
            return "error"
        used = len(_trimmed(cells))
        if used and (len(cells) < named or used > width):
            faults.append(
                f"{path}, row {above + row.number}: {len(cells)} cells under a header of {named}, "
                f"starting {row.text[:30]!r}. Is the row cut short, or is a {delimiter!r} or a "
                "quotation mark out of place?"
            )
            return "error"
        odd[row.number] = (cells + [""] * width)[:width]
        return "skip"

    names = [str(index) for index in range(width)]
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(data),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException as error:
        fault = f"{path} cannot be read as a table. Is a quotation mark left open?"
        raise InputError(faults[0] if faults else fault) from error
    numbers = np.arange(len(table) + len(odd)) + 1
    if odd:
        extra = pa.table(list(map(list, zip(*odd.values(), strict=True))), names=names)
        found = np.concatenate([np.setdiff1d(numbers, list(odd)), list(odd)])
        table = pa.concat_tables([table, extra]).take(found.argsort())
    return table.columns, numbers + above
