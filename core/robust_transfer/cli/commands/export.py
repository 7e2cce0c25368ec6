"""`robust-transfer export`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from robust_transfer.cli.options import Plugins, TrackingUri


def command(
    run_id: Annotated[str, typer.Argument(help="The run whose model is exported, or its folder.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder to write to.")],
    rows: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Check the export on these rows, not on random ones."),
    ] = None,
    tracking_uri: TrackingUri = None,
    plugin: Plugins = None,
) -> None:
    """Write a model as ONNX, with its encoding, and as a folder that `predict` and MLflow read."""
    from robust_transfer.experiment.reuse.export import export

    with redirect_stdout(sys.stderr):
        check = export(run_id, folder, rows=rows, tracking_uri=tracking_uri, plugins=plugin or ())
    print(
        f"Wrote {folder / 'model.onnx'}. {folder / 'encoding.json'} says how to feed it.\n"
        f"On {check['rows']:,} {'rows' if rows else 'random rows'}, onnxruntime differs from the "
        f"model by at most {check['largest_difference']:.2g}."
    )
