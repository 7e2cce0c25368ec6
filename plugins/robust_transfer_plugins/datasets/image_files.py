"""Finding image files in a folder or a zip, and decoding them. A zip is never extracted."""

import hashlib
import io
import os
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from robust_transfer.errors import require
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.names import Array

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = tuple(".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .pbm .pgm .ppm".split())  # noqa: SIM905
PEAK = "share of the range"
"""The key in a deep image's `info` for its brightest pixel, from 0 to 1."""
_UTF8_FLAG = 0x800
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir")


class ImageFiles:
    """The images under a path, by their names relative to it, in sorted order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zip: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._zipped, self._opened_by = False, 0
        self._root = path
        if path.is_dir():
            found = list(_walk(path))
        else:
            limits.check_file(path, any_size=True)
            if path.suffix.casefold() in SUFFIXES:
                self._root, found = path.parent, [path.name]
            else:
                require(
                    path.suffix.casefold() == ".zip" or zipfile.is_zipfile(path),
                    f"{path} is not a folder, a zip or an image file.",
                )
                self._zipped = True
                self._archive()
                found = list(self._members)
        found = [name for name in found if not any(map(_is_clutter, parts(name)))]
        found.sort(key=lambda name: "\0".join(parts(name)))
        self.names = [name for name in found if name.casefold().endswith(SUFFIXES)]
        self.others = [name for name in found if not name.casefold().endswith(SUFFIXES)]
        require(self.names, f"{path} holds no image files ({', '.join(SUFFIXES)}).")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._zip:
            self._zip.close()
        self._zip = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_zip": None, "_members": {}, "_opened_by": 0}

    def __call__(self, row: int) -> "Image":
        return self.image(self.names[row])

    @property
    def identity(self) -> str:
        """A hash of the names, which does not change when the folder is moved."""
        return hashlib.sha256("\0".join(self.names).encode(errors="replace")).hexdigest()

    def _archive(self) -> zipfile.ZipFile:
        if self._zip is None:
            with limits.reading(self.path, "a zip"):
                self._zip = zipfile.ZipFile(self.path)
                limits.check_zip(self._zip, self.path, any_size=True)
            members = [member for member in self._zip.infolist() if not member.is_dir()]
            self._members = {_name(member): member for member in members}
            require(len(self._members) == len(members), f"{self.path} holds two files of one name.")
        elif self._opened_by != os.getpid():  # forked workers would share a position in the file
            self._zip.fp = self.path.open("rb")
        self._opened_by = os.getpid()
        return self._zip

    def image(self, name: str) -> "Image":
        """Upright and opaque, in the mode L or RGB."""
        from PIL import Image, ImageOps

        where = f"{self._root}{os.sep}{name}"
        with limits.reading(where, "an image"), warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            archive = self._archive() if self._zipped else None
            source = io.BytesIO(archive.read(self._members[name])) if archive else where
            with Image.open(source, formats=_FORMATS) as image:
                require(
                    image.width * image.height <= limits.MAX_PIXELS,
                    f"{where} has {image.width:,}×{image.height:,} pixels, above the limit of "
                    f"{limits.MAX_PIXELS:,}.",
                )
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
                return _plain(image, where)


def parts(name: str) -> list[str]:
    """A path's parts, whichever system wrote it."""
    pieces = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [piece for piece in pieces if piece not in ("", ".", "..")]


def pixels(image: "Image", shape: tuple[int, ...], crop: int | None) -> Array:
    """Bytes of shape (channels, height, width): the central crop, stretched to that size."""
    from PIL import Image

    channels, height, width = shape
    if crop is not None:
        across, down = min(crop, image.width), min(crop, image.height)
        left, top = (image.width - across) // 2, (image.height - down) // 2
        image = image.crop((left, top, left + across, top + down))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def has_colour(image: "Image") -> bool:
    return image.mode == "RGB" and bool(np.ptp(np.asarray(image), axis=2).any())


def _plain(image: "Image", where: str) -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep images instead of scaling them.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        require(
            values.min() >= 0 and values.max() <= top,
            f"{where} has values outside [0, {top}]. Use the dataset `arrays` for such images.",
        )
        scaled = Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
        scaled.info[PEAK] = float(values.max() / top)
        return scaled
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def _name(member: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 names without the flag that says so."""
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _is_clutter(part: str) -> bool:
    return part.startswith(".") or part.casefold() in _CLUTTER


def _walk(root: Path) -> Iterator[str]:
    """Follows links, except one that leads back to a folder above it."""
    pending: list[tuple[str, tuple[Path, ...]]] = [("", (root.resolve(),))]
    count = 0
    while pending:
        prefix, trail = pending.pop()
        with limits.reading(trail[-1], "a folder"), os.scandir(trail[-1]) as entries:
            for entry in entries:
                count += 1
                require(
                    count <= limits.MAX_FILES,
                    f"{root} holds more than the limit of {limits.MAX_FILES:,} files.",
                )
                if not entry.is_dir():
                    yield prefix + entry.name
                elif not _is_clutter(entry.name) and (at := Path(entry).resolve()) not in trail:
                    pending.append((f"{prefix}{entry.name}/", (*trail, at)))
