"""The commands put together, and the exit code for each way that one can end."""

import logging
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pkgutil import iter_modules
from typing import Annotated, NoReturn

import typer

from robust_transfer import tracebacks
from robust_transfer.cli import commands
from robust_transfer.errors import InputError, PluginFilesNeeded
from robust_transfer.tracking.location import WarningsOnStderr, redact


def _version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("robust-transfer"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    """Adversarially robust transfer learning. Start with: robust-transfer run quickstart"""


def build() -> typer.Typer:
    """Each file in `commands` gives one command its name, and defines it as `command`."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{module.name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=module.name)
        else:
            app.command(module.name)(command)
    return app


def _explained(error: Exception) -> str:
    if not tracebacks.wanted():
        if not isinstance(error, InputError) and (fault := tracebacks.plugin_fault(error)):
            return f"error: {fault}\n{tracebacks.HINT}"
        if isinstance(error, InputError | FloatingPointError | OSError):
            return f"error: {error}"
        if names := ", ".join(tracebacks.suspects()):
            return (
                f"{tracebacks.in_full(error)}\nA plugin of {names} may have returned a wrong "
                "value. `robust-transfer plugins check [FILE]` tests that."
            )
    return tracebacks.in_full(error).rstrip()


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    log, handler = logging.getLogger("robust_transfer"), WarningsOnStderr(logging.WARNING)
    log.addHandler(handler)
    try:
        build()(arguments, prog_name="robust-transfer")
    except PluginFilesNeeded as error:
        words = ["robust-transfer", *(sys.argv[1:] if arguments is None else arguments)]
        again = shlex.join([*words, *(word for c in error.copies for word in ("--plugin", c))])
        message = f"{error.problem} To run the copy that the run kept:\n  {again}"
        print(f"error: {redact(message)}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        print(redact(_explained(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        log.removeHandler(handler)
    sys.exit(0)
