"""The errors that a user can put right, and helpers that word them."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from robust_transfer import tracebacks


class InputError(ValueError):
    """A mistake in a config, a file or an argument. The command line prints it and exits 2."""


class PluginError(InputError):
    """A plugin broke its contract. The message names it."""


class PluginFilesNeeded(InputError):
    """A stored model needs plugin files that were not loaded. The run kept `copies` of them."""

    def __init__(self, problem: str, copies: Sequence[Path]) -> None:
        super().__init__(problem, copies)
        self.problem, self.copies = problem, [str(path) for path in copies]

    def __str__(self) -> str:
        return f"{self.problem} To run the copy that the run kept, add plugins={self.copies!r}."


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def cause_of(error: BaseException) -> str:
    """What a plugin did wrong. For a bug, where in the plugin's own code it arose."""
    if isinstance(error, PluginError):
        return str(error)
    if tracebacks.wanted():
        return tracebacks.in_full(error).rstrip()
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    ours = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    theirs = [(f.filename, f.lineno) for f in frames if not f.filename.startswith((*ours, "<"))]
    last = tracebacks.place_of(error) or (theirs[-1] if theirs else None)
    place = f" ({Path(last[0]).name}, line {last[1]})" if last else ""
    return f"{type(error).__name__}: {error}{place}"


def choices(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or else lists them."""
    names = list(known)
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(wrong.casefold(), by_folded, n=3)
    if nearest:
        return f"Did you mean {' or '.join(repr(by_folded[name]) for name in nearest)}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def require_format(found: object, newest: int, what: str) -> None:
    """Refuse something stored by a later release, or with no format number."""
    require(isinstance(found, int), f"{what} has no format number, so it is damaged or foreign.")
    require(
        isinstance(found, int) and found <= newest,
        f"{what} has format {found}, but this release reads up to format {newest}. "
        "Upgrade robust-transfer.",
    )


class Interrupted(BaseException):
    """A signal asked the run to stop. Lightning would turn a KeyboardInterrupt into exit code 1."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"interrupted by signal {signal_number}")
        self.signal_number = signal_number
