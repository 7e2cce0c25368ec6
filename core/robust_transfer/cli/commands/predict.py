"""`robust-transfer predict`."""

import csv
import io
import json
import math
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from robust_transfer.cli.options import Json, Plugins, TrackingUri
from robust_transfer.errors import require
from robust_transfer.text import csv_safe


def command(
    run_id: Annotated[str, typer.Argument(help="The run whose model predicts.")],
    file: Annotated[Path, typer.Argument(help="New rows, in a format that its dataset reads.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write here, not to stdout.")
    ] = None,
    certify: Annotated[bool, typer.Option(help="Try to prove each prediction stable.")] = True,
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
    plugin: Plugins = None,
) -> None:
    """Predict new rows as CSV, each marked provably stable or not under the run's threat."""
    from robust_transfer.experiment.reuse.prediction import open_run
    from robust_transfer.experiment.running.recording import describe_threat

    require(file.exists(), f"There is no file {file}.")
    if output is not None:
        require(output.resolve() != file.resolve(), "--output would overwrite the rows to predict.")
        require(output.parent.is_dir() and not output.is_dir(), f"Cannot write to {output}.")
    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the table
        stored = open_run(run_id, tracking_uri, plugin or ())
        with warnings.catch_warnings(record=True) as doubts:
            warnings.simplefilter("always", UserWarning)
            x, names = stored.read(file)
        for doubt in doubts:
            print(f"warning: {doubt.message}")
        columns = {"row": names, **stored.columns(x, certify)}
    threat = describe_threat(stored.threat, stored.registry)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if as_json:
        rows = [{key: _finite(value) for key, value in row.items()} for row in rows]
        text = json.dumps({"format": 1, "run_id": run_id, "threat": threat, "rows": rows}) + "\n"
    else:
        table = io.StringIO()
        lines = ([_cell(value) for value in row.values()] for row in rows)
        csv.writer(table, lineterminator="\n").writerows([list(columns), *lines])
        text = table.getvalue()
    if output is None:
        print(text, end="")
    else:
        output.write_text(text, encoding="utf-8")
    if "stable" in columns:
        proved = f"{sum(columns['stable']):,} of {len(rows):,} predictions are provably stable"
        print(f"{proved} under {threat}.", file=sys.stderr)
    elif certify:
        print(f"The intervals hold every output under {threat}.", file=sys.stderr)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return csv_safe(value)
    return str(value).lower() if isinstance(value, bool) else repr(value)
