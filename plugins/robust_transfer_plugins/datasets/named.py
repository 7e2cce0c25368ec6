"""MNIST, Fashion-MNIST, USPS and CIFAR, read from the files that their makers publish."""

import bz2
import io
import pickletools
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from robust_transfer.errors import require
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.array_files import Archive, read_array
from robust_transfer_plugins.datasets.assembly import Rows
from robust_transfer_plugins.datasets.downloads import locate, obtain
from robust_transfer_plugins.datasets.names import Array, Names
from robust_transfer_plugins.datasets.pictures import Album, Pictures, from_array
from robust_transfer_plugins.datasets.splitting import TEST, TRAIN, Layout

Portions = dict[int, tuple[Array, Array]]
"""For TRAIN and TEST, where present: images as bytes, channels last, and class numbers."""
DIGITS = tuple("0123456789")


@dataclass(frozen=True, kw_only=True)
class NamedSet(Pictures):
    path: Path | None = None
    """The folder of the set's files. With null, torchvision downloads them into a cache."""

    title: ClassVar[str]
    files: ClassVar[str]
    torchvision_class: ClassVar[str]
    downloads: ClassVar[tuple[dict[str, Any], ...]] = ({},)

    def find(self, root: Path) -> tuple[Portions, Sequence[str]] | None:
        """The images under a folder and the names of their classes, or None if they are absent."""
        raise NotImplementedError

    @contextmanager
    def album(self) -> Iterator[Album]:
        portions, classes = obtain(
            self.path, self.find, self.files, self.torchvision_class, self.downloads
        )
        require(
            all(y.shape == x.shape[:1] for x, y in portions.values())
            and len({x.shape[1:] for x, _ in portions.values()}) == 1
            and all(np.isin(y, range(len(classes))).all() for _, y in portions.values()),
            f"The images and labels of {self.title} do not match. The files may be damaged.",
        )
        x, y = (np.concatenate(part) for part in zip(*portions.values(), strict=True))
        uses = np.repeat(list(portions), [len(labels) for _, labels in portions.values()])
        alone = "training" if TRAIN in portions else "test"
        note = f"Only the {len(x):,} {alone} images of {self.title} are present."
        rows = Rows(
            Names(y.astype(np.int64), tuple(classes)),
            Names(np.zeros(len(y), np.int64), (self.title,)),
            Layout(uses=uses if len(portions) > 1 else None),
            notes=() if len(portions) > 1 else (note,),
        )
        yield rows, from_array(x)


@dataclass(frozen=True, kw_only=True)
class Mnist(NamedSet):
    """28×28 handwritten digits (LeCun, Cortes and Burges)."""

    title = "mnist"
    torchvision_class = "MNIST"
    files = "{train,t10k}-images-idx3-ubyte.gz and {train,t10k}-labels-idx1-ubyte.gz"
    names: ClassVar[tuple[str, ...]] = DIGITS

    def find(self, root: Path) -> tuple[Portions, Sequence[str]] | None:
        # The two sets name their files alike, so only the folder tells them apart.
        if (root / self.torchvision_class).is_dir():
            root = root / self.torchvision_class
        portions = {}
        for use, prefix in ((TRAIN, "train"), (TEST, "t10k")):
            images, labels = (
                self._file(root, f"{prefix}-{kind}", rank)
                for kind, rank in (("images", 3), ("labels", 1))
            )
            if images or labels:
                require(images and labels, f"{images or labels} needs its images and labels.")
            if images and labels:
                x = read_array(images)
                require(x.ndim == 3 and x.dtype == np.uint8, f"{images} does not hold images.")
                portions[use] = (x, read_array(labels))
        return (portions, self.names) if portions else None

    def _file(self, root: Path, stem: str, rank: int) -> Path | None:
        names = [f"{stem}{dash}idx{rank}-ubyte{end}" for dash in "-." for end in ("", ".gz")]
        candidates = (folder / name for folder in (root, root / "raw") for name in names)
        return next((path for path in candidates if path.is_file()), None)


@dataclass(frozen=True, kw_only=True)
class FashionMnist(Mnist):
    """28×28 pictures of clothes (Zalando)."""

    title = "fashion_mnist"
    torchvision_class = "FashionMNIST"
    names = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )


@dataclass(frozen=True, kw_only=True)
class Usps(NamedSet):
    """16×16 digits from envelopes (Hull, 1994)."""

    title = "usps"
    torchvision_class = "USPS"
    files = "usps.bz2 and usps.t.bz2 (or usps.npz)"
    downloads = ({"train": True}, {"train": False})

    def find(self, root: Path) -> tuple[Portions, Sequence[str]] | None:
        named = root.suffix == ".npz" and root.is_file()
        if packed := root if named else locate(root, "usps.npz"):
            archive = Archive(packed)
            return {
                use: (_usps_bytes(archive[f"{key}_data"], packed), archive[f"{key}_target"])
                for use, key in ((TRAIN, "train"), (TEST, "test"))
            }, DIGITS
        train, test = locate(root, "usps.bz2"), locate(root, "usps.t.bz2")
        return ({TRAIN: _libsvm(train), TEST: _libsvm(test)}, DIGITS) if train and test else None


def _usps_bytes(x: Array, path: Path) -> Array:
    require(
        x.size and x[0].size == 256 and x.min() >= 0 and x.max() <= 1,
        f"{path} must hold 16×16 images in [0, 1].",
    )
    return np.rint(255.0 * x).astype(np.uint8).reshape(-1, 16, 16)


def _libsvm(path: Path) -> tuple[Array, Array]:
    """LIBSVM's copy has pixels in [-1, 1], and counts the digits from 1."""
    from sklearn.datasets import load_svmlight_file

    with limits.reading(path, "LIBSVM data"), bz2.open(path) as file:
        text = file.read(limits.FREE_EXPANSION_BYTES)
        require(not file.read(1), f"{path} expands to far more than USPS does.")
        x, y = load_svmlight_file(io.BytesIO(text), n_features=256, zero_based=False)
    return _usps_bytes((x.toarray() + 1) / 2, path), y - 1


@dataclass(frozen=True, kw_only=True)
class Cifar10(NamedSet):
    """32×32 colour pictures in 10 classes (Krizhevsky, 2009)."""

    title = "cifar10"
    torchvision_class = "CIFAR10"
    files = "cifar-10-python.tar.gz or cifar-10-binary.tar.gz, packed or unpacked"
    archive: ClassVar[str] = "cifar-10"
    batches: ClassVar[tuple[str, ...]] = (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch")
    """The last is the test set."""
    name_files: ClassVar[tuple[str, str]] = ("batches.meta", "batches.meta.txt")
    label_keys: ClassVar[tuple[str, str]] = ("labels", "label_names")
    label_bytes: ClassVar[int] = 1

    def find(self, root: Path) -> tuple[Portions, Sequence[str]] | None:
        pickled = [*self.batches, self.name_files[0]]
        binary = [*(f"{batch}.bin" for batch in self.batches), self.name_files[1]]
        with limits.reading(root, self.title):
            contents = self._contents(root, pickled, binary)
            if contents.keys() >= set(binary):
                width = self.label_bytes
                tables = [np.frombuffer(contents[n], np.uint8) for n in binary[:-1]]
                tables = [table.reshape(-1, width + 3072) for table in tables]
                batches = [(table[:, width:], table[:, width - 1]) for table in tables]
                classes = contents[binary[-1]].decode().split()
            elif contents.keys() >= set(pickled):
                batches = [_pickled_batch(contents[n], self.label_keys[0]) for n in pickled[:-1]]
                classes = _list_after(_literals(contents[pickled[-1]]), self.label_keys[1])
            else:
                return None
            portions = {}
            for use, chosen in ((TRAIN, batches[:-1]), (TEST, batches[-1:])):
                x, y = (np.concatenate(part) for part in zip(*chosen, strict=True))
                portions[use] = (x.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), y)
        return portions, classes

    def _contents(self, root: Path, *versions: list[str]) -> dict[str, bytes]:
        for names in versions:
            found = locate(root, names[-1])
            if found and all((found.parent / name).is_file() for name in names):
                return {name: (found.parent / name).read_bytes() for name in names}
        packed = locate(root, *(f"{self.archive}-{form}.tar.gz" for form in ("python", "binary")))
        if packed is None:
            return {}
        contents, room = {}, limits.most_expanded(packed)
        with tarfile.open(packed) as archive:
            for member in archive:
                room -= member.size + tarfile.BLOCKSIZE
                require(room >= 0, f"{packed} expands to far more than {self.title} does.")
                if member.isfile() and (file := archive.extractfile(member)):
                    contents[Path(member.name).name] = file.read()
        return contents


@dataclass(frozen=True, kw_only=True)
class Cifar100(Cifar10):
    """32×32 colour pictures in 100 classes (Krizhevsky, 2009)."""

    title = "cifar100"
    torchvision_class = "CIFAR100"
    files = "cifar-100-python.tar.gz or cifar-100-binary.tar.gz, packed or unpacked"
    archive = "cifar-100"
    batches = ("train", "test")
    name_files = ("meta", "fine_label_names.txt")
    label_keys = ("fine_labels", "fine_label_names")
    label_bytes = 2


def _literals(pickle: bytes) -> list[Any]:
    """A pickle's integers and strings in order, with None where a list is filled.

    The opcodes are only listed, never run, so the file cannot execute anything.
    """
    values: list[Any] = []
    for opcode, value, _ in pickletools.genops(pickle):
        if opcode.name in ("APPEND", "APPENDS"):
            values.append(None)
        elif isinstance(value, bytes | bytearray):
            values.append(value.decode("latin-1"))
        elif isinstance(value, str) or "INT" in opcode.name:
            values.append(value)
    return values


def _list_after(values: list[Any], key: str) -> list[Any]:
    """The list under a key of the pickled dict. A long one is filled in several steps."""
    rest = values[values.index(key) + 1 :]
    if isinstance(rest[0], str):
        return rest[: rest.index(None)]
    end = next((place for place, value in enumerate(rest) if isinstance(value, str)), None)
    return [value for value in rest[:end] if value is not None]


def _pickled_batch(pickle: bytes, key: str) -> tuple[Array, Array]:
    values = _literals(pickle)
    data = max((value for value in values if isinstance(value, str)), key=len)
    x = np.frombuffer(data.encode("latin-1"), np.uint8).reshape(-1, 3072)
    return x, np.array(_list_after(values, key))


OFFERS = {cls.title: cls for cls in (Mnist, FashionMnist, Usps, Cifar10, Cifar100)}
