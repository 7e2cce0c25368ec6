"""Limits on what is read. They lie well above real use, and stop a mistake from filling memory."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robust_transfer.errors import InputError, choices, require

MAX_TEXT_BYTES = 4 * 2**30
MAX_BYTES = 16 * 2**30
"""Of any other file, of an archive's contents, and of the inputs in memory."""
MAX_FEATURES = 100_000
MAX_CATEGORY_BYTES = 256 * 2**20
"""Of the indicators of columns with very many categories, unless the user sets their number."""
MAX_TASKS = 50_000
MAX_FILES = 5_000_000
MAX_PIXELS = 80_000_000
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256 * 2**20
"""Contents up to this size pass at any ratio, since blank images and sparse arrays pack tightly."""


def check_file(path: Path, any_size: bool = False) -> None:
    if not path.exists():
        with reading(path.parent, "a folder"):
            beside = [p.name for p in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = choices(path.name, beside)
        raise InputError(f"{path} does not exist. {hint if hint.startswith('Did') else ''}".strip())
    require(path.is_file(), f"{path} is not a file.")
    require(path.stat().st_size, f"{path} is empty.")
    check_size(0 if any_size else path.stat().st_size, str(path))


def check_size(size: int, what: str) -> None:
    require(
        size <= MAX_BYTES, f"{what} needs {size:,} bytes, above the limit of {MAX_BYTES:,} bytes."
    )


def most_expanded(path: Path, any_size: bool = False) -> int:
    most = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * path.stat().st_size)
    return most if any_size else min(MAX_BYTES, most)


def check_zip(archive: zipfile.ZipFile, path: Path, any_size: bool = False) -> None:
    """Judge by the declared sizes, past which `zipfile` does not read."""
    members = archive.infolist()
    require(len(members) <= MAX_FILES, f"{path} holds more than the limit of {MAX_FILES:,} files.")
    size, most = sum(member.file_size for member in members), most_expanded(path, any_size)
    require(
        size <= most,
        f"{path} expands to {size:,} bytes, above the limit of {most:,} for an "
        "archive of its size. If it is sound, unpack it or save it uncompressed.",
    )
    check_size(max((member.file_size for member in members), default=0), f"A file in {path}")


@contextmanager
def reading(where: object, what: str) -> Iterator[None]:
    """Blame the file for a decoder's failure. Decoders raise nearly every type of exception."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:160]
        raise InputError(
            f"{where} cannot be read as {what}; it may be damaged or cut short ({reason})."
        ) from error
