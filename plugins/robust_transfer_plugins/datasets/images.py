"""Image files sorted into folders."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robust_transfer.errors import require
from robust_transfer_plugins.datasets.assembly import Rows
from robust_transfer_plugins.datasets.image_files import ImageFiles, parts
from robust_transfer_plugins.datasets.names import Names, fold, listing
from robust_transfer_plugins.datasets.pictures import Album, Pictures
from robust_transfer_plugins.datasets.splitting import TRAIN, USES, Layout

_EXPECTED = "Images go in class/file or task/class/file, optionally under train and test folders."


@dataclass(frozen=True, kw_only=True)
class Images(Pictures):
    """Image files in a folder or a zip, laid out as `task/class/file` or `class/file`."""

    path: Path
    """The folder or the zip file."""

    @contextmanager
    def album(self) -> Iterator[Album]:
        with ImageFiles(self.path) as files:
            yield _rows(files), files


def _rows(files: ImageFiles) -> Rows:
    folders: dict[tuple[str, ...], int] = {}
    codes = np.array([folders.setdefault(tuple(parts(n)[:-1]), len(folders)) for n in files.names])
    above = _is_split(part for folder in folders for part in folder[:-1])
    marked = above or _is_split(part for folder in folders for part in folder[-1:])
    uses, paths = [], []
    for folder in folders:
        # Under a split, the last folder is a class even if it is called `train`.
        outer, last = (folder[:-1], folder[-1:]) if above else (folder, ())
        marks = [part for part in outer if marked and fold(part) in USES][-1:]
        uses.append(USES[fold(marks[0])] if marks else TRAIN)
        paths.append([p.strip() for p in outer if p not in marks] + [p.strip() for p in last])

    depths = np.array([len(path) for path in paths])[codes]
    depth = Counter(depths.tolist()).most_common(1)[0][0]
    odd = files.names[int((depths != depth).argmax())]
    require(depth, f"{files.path}: {odd} is in no class folder. {_EXPECTED}")
    require(
        (depths == depth).all(),
        f"{files.path}: {odd} does not lie as deep as most images, such as "
        f"{files.names[int((depths == depth).argmax())]}. {_EXPECTED}",
    )
    # Zipping a folder puts everything under its name.
    require(
        len({tuple(path[:-2]) for path in paths}) == 1,
        f"{files.path}: {files.names[0]} is nested too deeply. {_EXPECTED}",
    )
    _check_case(paths, uses, files.path)
    labels = Names.spelt(codes, [path[-1] for path in paths])
    tasks = Names.spelt(codes, [path[-2] for path in paths]) if depth > 1 else None
    skipped = f"Files that are not images are left out: {listing(files.others, 3)}."
    layout = Layout(uses=np.array(uses)[codes] if marked else None)
    return Rows(labels, tasks, layout, warnings=(skipped,) if files.others else ())


def _is_split(folders: Iterable[str]) -> bool:
    named = {USES.get(fold(name)) for name in folders} - {None}
    return TRAIN in named and len(named) > 1


def _check_case(paths: list[list[str]], uses: list[int], where: Path) -> None:
    """`a` and `A` are two names only if some split has them side by side."""
    spellings: dict[tuple[str, ...], dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path, use in zip(paths, uses, strict=True):
        for depth, name in enumerate(path):
            spellings[(*path[:depth], fold(name))][use].add(name)
    for by_use in spellings.values():
        every = set().union(*by_use.values())
        require(
            every in by_use.values(),
            f"{where}: the folders {listing(sorted(every))} differ only in letter case or spaces. "
            "Spell them alike in every split.",
        )


OFFERS = {"images": Images}
