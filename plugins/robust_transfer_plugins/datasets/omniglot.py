"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015): an alphabet is a task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from robust_transfer.contracts.data import Inputs, NewRows, Task, Tasks
from robust_transfer.errors import require
from robust_transfer.randomness import derive
from robust_transfer_plugins.datasets.augmentation import Augmentation
from robust_transfer_plugins.datasets.downloads import locate, obtain
from robust_transfer_plugins.datasets.image_files import ImageFiles, parts
from robust_transfer_plugins.datasets.names import Array, Names, find
from robust_transfer_plugins.datasets.pictures import Pictures, stack
from robust_transfer_plugins.datasets.splitting import shuffled

_HALVES = ("images_background", "images_evaluation")
_DOWNLOADS = ({"background": True}, {"background": False})


@dataclass(frozen=True, kw_only=True)
class Omniglot:
    """Handwritten characters. The background alphabets are the sources.

    The target is an episode: a few characters of one other alphabet. Ink is 1 and paper is 0.
    """

    path: Path | None = None
    """The folder of `images_background` and `images_evaluation`, zipped or not. With null,
    torchvision downloads them."""
    ways: int | None = 5
    """The number of characters in the episode. With null, it is the whole alphabet."""
    shots: int = 5
    """The number of training drawings of each character."""
    validation_shots: int = 0
    """The number of validation drawings of each character."""
    queries: int | None = None
    """The number of test drawings of each character. With null, it is all that are left of the
    20."""
    episode: int = 0
    """Which episode to draw: its alphabet, characters and drawings. The sources do not change."""
    alphabet: str | None = None
    """The target's alphabet. With null, each episode takes the next, in an order that the seed
    sets."""
    sources: int | None = None
    """How many background alphabets to use, drawn with the seed. With null, all are used."""
    rotations: bool = False
    """Add each source turned by 90, 180 and 270 degrees, as three more tasks."""
    held_out: int = 0
    """How many background alphabets to keep out of the sources. They are the same for every
    seed."""
    targets: Literal["evaluation", "held_out"] = "evaluation"
    """Where episodes come from. Tune on `held_out`, and report on `evaluation`."""
    size: int = 28
    """The side, in pixels, that the images are resized to."""
    augment: Augmentation | None = None
    """Random changes to the training images."""

    def __post_init__(self) -> None:
        require(self.ways is None or self.ways > 1, "ways must be at least 2.")
        require(self.shots > 0 and self.size > 0, "shots and size must be positive.")
        for key in ("queries", "validation_shots", "episode", "sources", "held_out"):
            require((getattr(self, key) or 0) >= 0, f"{key} cannot be negative.")
        require(self.held_out or self.targets != "held_out", "targets: held_out needs held_out.")

    def load(self, generator: torch.Generator) -> Tasks:
        return self.load_holding_out(generator, 0)

    def load_holding_out(self, generator: torch.Generator, count: int) -> Tasks:
        """Held-out tasks are background alphabets that no source shows, not even turned."""
        seed = int(torch.randint(2**62, (), generator=generator))
        wanted = " and ".join(f"{half}.zip" for half in _HALVES)
        paths = obtain(self.path, _find, wanted, "Omniglot", _DOWNLOADS)
        background = _alphabets(paths[0], self.size)
        names = list(background.members)
        require(
            self.held_out + (self.sources or 0) <= len(names),
            f"data.sources and data.held_out need more than the {len(names)} background alphabets.",
        )
        held = [names[i * len(names) // self.held_out] for i in range(self.held_out)]
        others = np.array([name for name in names if name not in held])
        order = shuffled(others, derive(seed, "sources")).tolist()
        large = [
            name for name in order if len(background.characters(name).names) >= (self.ways or 2)
        ]
        spare = large[-count:] if 0 < count <= min(len(large), len(order) - 1) else []
        chosen = sorted([name for name in order if name not in spare][: self.sources])
        pool = background if self.targets == "held_out" else _alphabets(paths[1], self.size)
        name = self._alphabet(pool, held if pool is background else list(pool.members), seed)
        alphabet = pool.tasks([name])[0]
        characters, rows = self._episode(alphabet, derive(seed, "episode", self.episode))
        classes = tuple((alphabet.classes or ())[character] for character in characters)
        labels = torch.searchsorted(torch.tensor(characters), alphabet.y)
        target = Task(name, alphabet.x, labels, classes)
        train, validation, test = (target.select(torch.tensor(part)) for part in rows)
        note = (
            f"Episode {self.episode} is {len(classes)}-way {self.shots}-shot in {name}, with "
            f"{len(test):,} test drawings: {', '.join(classes)}."
        )
        return Tasks(
            sources=self._augmented(list(self._turned(background.tasks(chosen)))),
            held_out_tasks=tuple(background.tasks(spare)),
            train=self._augmented([train])[0],
            test=test,
            validation=validation if len(validation) else None,
            inputs=Inputs(train.shape),
            sampling="shots",
            notes=(note,),
        )

    @staticmethod
    def read_new_rows(source: Any, inputs: Inputs) -> NewRows:
        """Image files are dark ink on white paper. Arrays are taken as they are."""
        rows = Pictures.read_new_rows(source, inputs)
        arrays = Path(source).suffix.casefold() in (".npy", ".npz")
        return rows if arrays else replace(rows, x=255 - rows.x)

    @classmethod
    def read_inputs(cls, path: Path, inputs: Inputs) -> tuple[Tensor, list[str]]:
        rows = cls.read_new_rows(path, inputs)
        return rows.x, rows.names

    @staticmethod
    def explain_encoding(inputs: Inputs) -> list[str]:
        return [
            *Pictures.explain_encoding(inputs),
            "Invert it, so that ink is high and paper is 0.",
        ]

    def _alphabet(self, pool: "_Alphabets", names: Sequence[str], seed: int) -> str:
        if self.alphabet is not None:
            names = [names[find(self.alphabet, names, "data.alphabet", f"{self.targets} alphabet")]]
        sizes = {name: len(pool.characters(name).names) for name in names}
        large = [name for name in names if sizes[name] >= (self.ways or 2)]
        require(large, f"data.ways is {self.ways}, but there are {max(sizes.values())} at most.")
        return str(shuffled(np.array(large), derive(seed, "alphabets"))[self.episode % len(large)])

    def _episode(self, alphabet: Task, seed: int) -> tuple[Array, list[Array]]:
        """The characters, and the rows for training, validation and testing."""
        y = alphabet.y.numpy()
        characters = np.sort(shuffled(np.unique(y), derive(seed, "characters"))[: self.ways])
        order = shuffled(np.arange(len(y)), derive(seed, "drawings"))
        taken = self.shots + self.validation_shots
        uses = np.full(len(y), -1)
        for character in characters:
            drawings = order[y[order] == character]
            require(
                taken + (1 if self.queries is None else self.queries) <= len(drawings),
                f"data.shots and data.queries need more than a character's {len(drawings)} "
                "drawings.",
            )
            uses[drawings[: self.shots]] = 0
            uses[drawings[self.shots : taken]] = 1
            uses[drawings[taken:][::-1][: self.queries]] = 2
        return characters, [order[uses[order] == use] for use in range(3)]

    def _turned(self, sources: Sequence[Task]) -> Iterator[Task]:
        for task in sources:
            yield task
            for turns in (1, 2, 3) if self.rotations else ():
                x = task.x.rot90(turns, (2, 3)).contiguous()
                yield replace(task, name=f"{task.name}-{90 * turns}", x=x)

    def _augmented(self, tasks: Sequence[Task]) -> tuple[Task, ...]:
        return self.augment.applied(tasks, ()) if self.augment else tuple(tasks)


class _Alphabets:
    """One half of Omniglot. It keeps what it decodes, so later episodes cost almost nothing."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.members: dict[str, list[str]] = {}
        self._decoded: dict[str, Task] = {}
        with ImageFiles(path) as files:
            for name in files.names:
                require(len(parts(name)) > 2, f"{path}: {name} is not in alphabet/character/.")
                self.members.setdefault(parts(name)[-3], []).append(name)

    def characters(self, alphabet: str) -> Names:
        return Names.of([parts(name)[-2] for name in self.members[alphabet]])

    def tasks(self, alphabets: Sequence[str]) -> list[Task]:
        if absent := [name for name in alphabets if name not in self._decoded]:
            with ImageFiles(self.path) as files:
                self._decoded |= {name: self._decode(files, name) for name in absent}
        return [self._decoded[name] for name in alphabets]

    def _decode(self, files: ImageFiles, alphabet: str) -> Task:
        members, labels = self.members[alphabet], self.characters(alphabet)
        shape = (1, self.size, self.size)
        x = stack(lambda row: files.image(members[row]), np.arange(len(members)), shape, None)
        return Task(alphabet, 255 - x, torch.tensor(labels.codes), labels.names)


def _alphabets(path: Path, size: int) -> _Alphabets:
    return _kept(path, size, path.stat().st_mtime_ns)


@lru_cache(maxsize=4)
def _kept(path: Path, size: int, modified: int) -> _Alphabets:
    return _Alphabets(path, size)


def _find(root: Path) -> tuple[Path, Path] | None:
    background, evaluation = (locate(root, f"{half}.zip", half) for half in _HALVES)
    return (background, evaluation) if background and evaluation else None


OFFERS = {"omniglot": Omniglot}
