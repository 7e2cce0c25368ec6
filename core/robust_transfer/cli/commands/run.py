"""`robust-transfer run`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from robust_transfer.cli.options import Json, Overrides, Plugins


def command(
    config: Annotated[str, typer.Argument(help="A YAML file, or a name from `configs`.")],
    overrides: Overrides = None,
    plugin: Plugins = None,
    as_json: Json = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and describe the run.")
    ] = False,
) -> None:
    """Train, attack, certify and track one experiment."""
    from robust_transfer.cli.preview import preview, print_preview
    from robust_transfer.cli.summary import print_result
    from robust_transfer.experiment import run
    from robust_transfer.experiment.prepare import prepare

    if dry_run:
        with redirect_stdout(sys.stderr):
            description = preview(prepare(config, overrides or (), plugin or ()))
        print(json.dumps(description, indent=2)) if as_json else print_preview(description)
        return
    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the result
        result = run(config, overrides or (), plugins=plugin or (), progress=True)
    print(result.to_json()) if as_json else print_result(result)
