"""Image files sorted into folders."""

from collections import Counter
from collections.abc import Iterator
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
    """A folder or zip of `task/class/file` or `class/file`."""

    path: Path

    @contextmanager
    def album(self) -> Iterator[Album]:
        with ImageFiles(self.path) as files:
            yield _rows(files), lambda row: files.image(files.names[row])


def _rows(files: ImageFiles) -> Rows:
    folders: dict[tuple[str, ...], int] = {}
    codes = np.array([folders.setdefault(tuple(parts(n)[:-1]), len(folders)) for n in files.names])
    named = {USES.get(fold(part)) for folder in folders for part in folder[:-1]} - {None}
    marked = TRAIN in named and len(named) > 1
    uses, paths = [], []
    for folder in folders:
        marks = [part for part in folder[:-1] if marked and fold(part) in USES][-1:]
        uses.append(USES[fold(marks[0])] if marks else TRAIN)
        paths.append([p.strip() for p in folder[:-1] if p not in marks] + list(folder[-1:]))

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
    labels = Names.spelt(codes, [path[-1].strip() for path in paths])
    tasks = Names.spelt(codes, [path[-2] for path in paths]) if depth > 1 else None
    skipped = f"Files that are not images are left out: {listing(files.others, 3)}."
    layout = Layout(uses=np.array(uses)[codes] if marked else None)
    return Rows(labels, tasks, layout, warnings=(skipped,) if files.others else ())


OFFERS = {"images": Images}
