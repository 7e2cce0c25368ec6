"""Which plugin an exception came from, and the place in its code."""

import os
import re
import traceback
from pathlib import Path
from types import FrameType

VARIABLE = "ROBUST_TRANSFER_TRACEBACK"
HINT = f"Set {VARIABLE}=1 to see the full traceback."
_HOST = __name__.partition(".")[0]
_owners: dict[str, str] = {}
"""For each top-level module that holds plugins, the name of its file or package."""
_titles: dict[type, str] = {}


def watch_module(module: str, owner: str) -> None:
    """Put errors in this module, and in the rest of its package, down to the owner."""
    _owners[module.partition(".")[0]] = owner


def watch_class(cls: type, kind: str, name: str) -> None:
    if cls.__module__.partition(".")[0] in _owners:
        _titles[cls] = f"The {kind} {name!r}"


def wanted() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


def in_full(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def suspects() -> list[str]:
    """The files and packages whose plugins are loaded."""
    return sorted(set(_owners.values()))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def place_of(error: BaseException) -> tuple[str, int] | None:
    """The last file and line of a plugin that the error passed through."""
    for frame, line in _frames(error):
        if _package(frame) in _owners:
            return frame.f_code.co_filename, line
    return None


def plugin_fault(error: BaseException) -> str | None:
    """A short message in place of the traceback, or None if no plugin was at work.

    It is kept on the error, which loses its traceback on the way to another process.
    """
    if "plugin_fault" not in vars(error) and (found := _miscalled(error) or _raised_in(error)):
        title, file, line = found
        name = Path(file).name
        place = f"line {line}" if title.endswith(name) else f"{name}, line {line}"
        vars(error)["plugin_fault"] = f"{title} failed in {place}: {type(error).__name__}: {error}"
    return vars(error).get("plugin_fault")


def _raised_in(error: BaseException) -> tuple[str, str, int] | None:
    frames = _frames(error)
    for index, (frame, line) in enumerate(frames):
        package = _package(frame)
        if package == _HOST and isinstance(error, OSError | FloatingPointError):
            return None  # a full disk is no fault of the algorithm that asked for the training
        if package in _owners:
            callers = (each for each, _ in frames[index:] if _package(each) == package)
            classes = [type(each.f_locals.get("self")) for each in callers]
            siblings = [cls for cls in _titles if cls.__module__.partition(".")[0] == package]
            classes += siblings if len(siblings) == 1 else []
            titles = (_titles[cls] for cls in classes if cls in _titles)
            return next(titles, f"The plugin {_owners[package]}"), frame.f_code.co_filename, line
    return None


def _miscalled(error: BaseException) -> tuple[str, str, int] | None:
    """A method with the wrong parameters fails before it starts, so it is in no traceback."""
    if isinstance(error, TypeError) and (call := re.match(r"(\S+)\.(\w+)\(\) ", str(error))):
        for cls, title in reversed(_titles.items()):
            code = getattr(getattr(cls, call[2], None), "__code__", None)
            if code and code.co_qualname == f"{call[1]}.{call[2]}":
                return title, code.co_filename, code.co_firstlineno
    return None
