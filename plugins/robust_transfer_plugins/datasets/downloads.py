"""Where the named sets' files are, and fetching them through torchvision."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from robust_transfer.errors import InputError

TIMEOUT_SECONDS = 5
Found = TypeVar("Found")


def obtain(
    path: Path | None,
    find: Callable[[Path], Found | None],
    wanted: str,
    torchvision_class: str,
    calls: Sequence[Mapping[str, Any]] = ({},),
) -> Found:
    """What `find` finds under the path. With no path, look in the cache, and else download.

    `wanted` names the files, and `calls` holds the arguments of each download.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = path or cache / "robust-transfer" / torchvision_class
    if found := find(folder):
        return found
    if path is not None:
        raise InputError(f"data.path: {path} does not hold {wanted}.")
    reason = _download(folder, torchvision_class, calls)
    if not reason and (found := find(folder)):
        return found
    raise InputError(
        f"Cannot download {torchvision_class} ({reason or 'its files did not arrive'}). "
        f"Put {wanted} in {folder}, or set data.path to a folder that holds them."
    )


def locate(root: Path, *names: str) -> Path | None:
    """The first of the names at the root, or in the folders that archives and torchvision make."""
    if root.is_file():
        return root if root.name in names else None
    for depth in ("", "*/", "*/raw/") if root.is_dir() else ():
        for name in names:
            if matches := sorted(root.glob(depth + name)):
                return matches[0]
    return None


def _download(folder: Path, name: str, calls: Sequence[Mapping[str, Any]]) -> str | None:
    """The reason for a failure, if there is one."""
    try:
        from torchvision import datasets
    except ImportError:
        return "torchvision is missing: pip install 'robust-transfer[vision]'"
    from filelock import FileLock

    # torchvision sets no timeout, so a network that drops packets would stall it for minutes.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"), contextlib.redirect_stdout(sys.stderr):
            for arguments in calls:
                getattr(datasets, name)(str(folder), download=True, **arguments)
    except (OSError, RuntimeError, EOFError) as error:
        return " ".join(str(error).split())[-120:] or type(error).__name__
    finally:
        socket.setdefaulttimeout(timeout)
    return None
