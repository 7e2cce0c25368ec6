"""Which files a table's `path` stands for."""

from collections.abc import Sequence
from pathlib import Path

from robust_transfer.errors import require
from robust_transfer_plugins.datasets.names import listing
from robust_transfer_plugins.datasets.table_files import COMPRESSED, SUFFIXES

_PROSE_SUFFIXES = (".names", ".md", ".rst", ".pdf", ".doc", ".docx")
_PROSE_STEMS = ("readme", "license", "licence")


def task_files(
    path: Path | Sequence[Path], notes: list[str], warnings: list[str]
) -> dict[str, Path]:
    """Each file under the task that it stands for, or under "" if it is the only one."""
    if isinstance(path, Path):
        if not path.is_dir():
            return {"": path}
        path = _tables(path, notes, warnings)
    files = {_unpacked(file).stem: file for file in path}
    require(files, "data.path names no files.")
    require(
        len(files) == len(path),
        "data.path: two files have the same name. Name each task, as in {north: a.csv, ...}.",
    )
    return files


def _tables(folder: Path, notes: list[str], warnings: list[str]) -> list[Path]:
    found = [p for p in sorted(folder.iterdir()) if not p.name.startswith((".", "~$"))]
    tables = [p for p in found if _unpacked(p).suffix.casefold() in SUFFIXES]
    tables = [p for p in tables if p == _unpacked(p) or _unpacked(p) not in tables]  # no backups
    require(
        tables or not any(folder.glob("*=*/**/*.parquet")),
        f"data.path: {folder} is a partitioned Parquet table. Save it as one file, as in "
        "pandas.read_parquet(FOLDER).to_parquet(FILE).",
    )
    others = [p for p in found if p not in tables]
    only = f", only {listing([p.name for p in others])}" if others else ""
    require(tables, f"data.path: {folder} holds no tables ({', '.join(SUFFIXES)}){only}.")
    if prose := [p.name for p in others if _is_prose(p)]:
        notes.append(f"Descriptions beside the tables are not read: {listing(prose)}.")
    if skipped := [p.name for p in others if not _is_prose(p)]:
        warnings.append(
            f"In {folder}, these are not read as tasks: {listing(skipped, 30)}. To use one, save "
            "it as .csv or .xlsx, or list the files in data.path."
        )
    return tables


def _unpacked(path: Path) -> Path:
    """north.csv.gz stands for north.csv."""
    return path.with_suffix("") if path.suffix.casefold() in COMPRESSED else path


def _is_prose(path: Path) -> bool:
    return path.suffix.casefold() in _PROSE_SUFFIXES or path.stem.casefold() in _PROSE_STEMS
