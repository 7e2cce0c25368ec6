"""The commands put together, and the exit code for each way that one can end."""

import logging
import shlex
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module, metadata
from pkgutil import iter_modules
from typing import Annotated, NoReturn

import typer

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
    except InputError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(2)
    except (FloatingPointError, OSError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(1)
    except Exception:
        print(redact(traceback.format_exc()), file=sys.stderr, end="")
        sys.exit(1)
    finally:
        log.removeHandler(handler)
    sys.exit(0)
