"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Changes to the config, such as threat.eps=8/255."
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE.py", help="Load a plugin file. May be repeated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TrackingUri = Annotated[
    str | None,
    typer.Option(help="The store. By default MLFLOW_TRACKING_URI, or else ./mlruns."),
]
