"""`robust-transfer run`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from robust_transfer.cli.imports import importing
from robust_transfer.cli.options import Json, Overrides, Plugins, TrackingUri
from robust_transfer.errors import require


def command(
    config: Annotated[
        str | None, typer.Argument(help="A YAML file, or a name from `configs`.")
    ] = None,
    overrides: Overrides = None,
    plugin: Plugins = None,
    as_json: Json = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and describe the run.")
    ] = False,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN_ID", help="Continue an interrupted run, in place of CONFIG."),
    ] = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Train, attack, certify and track one experiment."""
    settings = list(overrides or ())
    if resume:
        require(not dry_run, "--dry-run and --resume cannot be used together.")
        require(not config or "=" in config, f"--resume needs no config: leave out {config!r}.")
        settings[:0] = [config] if config else []
    else:
        require(config, "Give a config, such as `robust-transfer run quickstart`, or --resume.")
    if tracking_uri:
        settings.append(f"tracking.uri={json.dumps(tracking_uri, ensure_ascii=False)}")

    if dry_run:
        with importing():
            import pandas  # noqa: F401  (a table's reader would import it later)

            from robust_transfer.cli.preview import preview, print_preview
            from robust_transfer.experiment.prepare import prepare

        with redirect_stdout(sys.stderr):
            description = preview(prepare(str(config), settings, plugin or ()))
        print(json.dumps(description, indent=2)) if as_json else print_preview(description)
        return

    from robust_transfer import experiment
    from robust_transfer.cli.summary import print_result
    from robust_transfer.experiment.running.ranks import is_follower

    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the result
        start = experiment.resume if resume else experiment.run
        result = start(resume or str(config), settings, plugins=plugin or (), progress=True)
    if not is_follower():
        print(result.to_json()) if as_json else print_result(result)
