"""NumPy and IDX files. Nothing is unpickled."""

import gzip
import math
import struct
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from robust_transfer.errors import require
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.names import Array

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class Archive:
    """The arrays of an .npz file, each read when it is asked for."""

    def __init__(self, path: Path) -> None:
        limits.check_file(path)
        require(
            path.suffix.casefold() == ".npz" or zipfile.is_zipfile(path),
            f"{path} is not an .npz file. Give .npy and IDX files as data.x and data.y.",
        )
        self.path = path
        with limits.reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
            limits.check_zip(archive, path)
            self.keys = [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]

    def __getitem__(self, key: str) -> Array:
        where = f"{self.path}: the array {key!r}"
        with limits.reading(where, "an array"), zipfile.ZipFile(self.path) as archive:
            member = archive.getinfo(f"{key}.npy")
            with archive.open(member) as file:
                return _npy(file, member.file_size, where)


def read_array(path: Path, mapped: bool = False) -> Array:
    """An .npy file, of any size if it is `mapped`, or an IDX file with or without gzip."""
    limits.check_file(path, any_size=mapped)
    with limits.reading(path, "an array"), path.open("rb") as file:
        start = file.read(6)
        file.seek(0)
        if start == b"\x93NUMPY":
            return _npy(file, path.stat().st_size, str(path), path if mapped else None)
        if start.startswith(b"\x1f\x8b"):
            with gzip.open(file) as unpacked:
                return _idx(unpacked, limits.most_expanded(path), path)
        return _idx(file, min(path.stat().st_size, limits.MAX_BYTES), path)


def _npy(file: IO[bytes], size: int, where: str, mapped: Path | None = None) -> Array:
    version = np.lib.format.read_magic(file)
    first = version == (1, 0)
    header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, _, dtype = header(file)
    require(
        not dtype.hasobject,
        f"{where} holds Python objects, which would have to be unpickled. "
        "Save it with a numeric or string type, as in array.astype(str).",
    )
    require(math.prod(shape) * dtype.itemsize <= size, f"{where} is cut short.")
    if mapped and math.prod(shape):
        return np.asarray(np.load(mapped, mmap_mode="r"))
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _idx(file: IO[bytes] | gzip.GzipFile, most: int, path: Path) -> Array:
    start = file.read(4)
    require(
        len(start) == 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and start[3],
        f"{path} is not an .npy or IDX file.",
    )
    shape = struct.unpack(f">{start[3]}I", file.read(4 * start[3]))
    dtype = np.dtype(_IDX_TYPES[start[2]])
    size = math.prod(shape) * dtype.itemsize
    require(size <= most, f"{path} declares {size:,} bytes: it is cut short, or above the limit.")
    data = file.read(size + 1)
    require(len(data) == size, f"{path} does not hold the {size:,} bytes that it declares.")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))
