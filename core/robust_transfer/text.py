"""Users' text: read whichever editor saved it, and written so that it stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import chardet

from robust_transfer.errors import InputError, require

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def csv_safe(text: str) -> str:
    """A CSV cell that no spreadsheet runs as a formula. Plain numbers, such as -1, are kept."""
    formula = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{text}" if formula and not _NUMBER.fullmatch(text) else text


def csv_text(rows: Iterable[Mapping[str, object]]) -> str:
    """A column for every key that any row has. None, like a missing key, is an empty cell."""
    rows, text = list(rows), io.StringIO()
    columns = list({key: None for row in rows for key in row})
    table = [[row.get(key) for key in columns] for row in rows]
    writer = csv.writer(text)
    writer.writerow(map(csv_safe, columns))
    writer.writerows(["" if c is None else csv_safe(str(c)) for c in cells] for cells in table)
    return text.getvalue()


def read_text(path: Path, *, max_bytes: int) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return decode(raw, str(path))


def decode(raw: bytes | bytearray, origin: str) -> str:
    """The text of a file's bytes. `origin` names the file in the error."""
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    problem = f"{origin} is not text in UTF-8, UTF-16 or Windows-1252, or it is cut short."
    try:
        text = raw.decode(encoding or "")
    except (UnicodeDecodeError, LookupError) as error:
        raise InputError(problem) from error
    require("\0" not in text, problem)
    return text
