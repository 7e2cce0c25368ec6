"""The plugin files that a stored model was made with.

A file runs again by itself only if it is still where the user's run loaded it, byte for byte. The
copy that the run stored runs only when the user passes it.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from robust_transfer.errors import InputError, PluginFilesNeeded
from robust_transfer.nn import UnknownLayer
from robust_transfer.registry import Registry, discover

Files = Sequence[Mapping[str, str]]
"""Each file's `path` and `sha256`."""
Plugins = Sequence[str | Path]
_NOT_LOADED = "so it was not loaded."
_log = logging.getLogger("robust_transfer")


def recorded_registry(files: Files, plugins: Plugins = (), trusted: bool = True) -> Registry:
    """The given plugin files, and those of the run's own that are unchanged.

    A model folder may come from anyone, so it is not `trusted` to name files to run.
    """
    absent = left_out(files, plugins, trusted)
    given = {Path(plugin).name for plugin in plugins}
    own = [Path(file["path"]) for file in files if file not in absent]
    registry = discover([*(path for path in own if path.name not in given), *plugins])
    why = "has changed or moved" if trusted else "was not passed"
    registry.problems += [f"The run's plugin file {f['path']} {why}, {_NOT_LOADED}" for f in absent]
    return registry


def left_out(files: Files, plugins: Plugins, trusted: bool = True) -> Files:
    """The run's files that will not be loaded, and for which the user gave no other."""
    given = {Path(plugin).name for plugin in plugins}
    return [
        file
        for file in files
        if Path(file["path"]).name not in given
        and not (trusted and _is_same(Path(file["path"]), file))
    ]


@contextmanager
def offering_copies(
    files: Files, plugins: Plugins, trusted: bool, folder_of_copies: Callable[[], Path]
) -> Iterator[None]:
    """If the block fails for want of a plugin file, say where the run's copy of it is."""
    recorded = {Path(file["path"]).name: file for file in files}
    for path in map(Path, plugins):
        if path.name in recorded and path.is_file() and not _is_same(path, recorded[path.name]):
            _log.warning("%s differs from the file of that name that the run used.", path)
    try:
        yield
    except InputError as error:
        absent = left_out(files, plugins, trusted)
        if not (absent and (_NOT_LOADED in str(error) or isinstance(error, UnknownLayer))):
            raise
        folder = folder_of_copies()
        copies = [folder / Path(file["path"]).name for file in absent]
        if not all(map(_is_same, copies, absent)):
            raise
        raise PluginFilesNeeded(str(error), copies) from error


def _is_same(path: Path, file: Mapping[str, str]) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == file["sha256"]
