"""`robust-transfer predict`."""

import csv
import io
import json
import math
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from robust_transfer.cli.imports import importing
from robust_transfer.cli.options import Json, Plugins, TrackingUri
from robust_transfer.errors import InputError, require
from robust_transfer.text import csv_safe


def command(
    run_id: Annotated[str, typer.Argument(help="The run whose model predicts, or its folder.")],
    file: Annotated[Path, typer.Argument(help="New rows, in a format that its dataset reads.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write here, not to stdout.")
    ] = None,
    certify: Annotated[bool, typer.Option(help="Try to prove each prediction stable.")] = True,
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
    plugin: Plugins = None,
    radius: Annotated[
        bool, typer.Option("--radius", help="Add the largest eps at which each row is stable.")
    ] = False,
    coverage: Annotated[
        float | None,
        typer.Option(
            help="Add a set or an interval that holds the true label with this probability, such "
            "as 0.9, even if the row was attacked."
        ),
    ] = None,
) -> None:
    """Predict new rows as CSV, each marked provably stable or not under the run's threat."""
    require(file.exists(), f"There is no file {file}.")
    if output is not None:
        require(output.resolve() != file.resolve(), "--output would overwrite the rows to predict.")
        require(output.parent.is_dir() and not output.is_dir(), f"Cannot write to {output}.")

    with importing():
        from robust_transfer.experiment.reuse.prediction import opened
        from robust_transfer.experiment.running.recording import describe_threat

    # A plugin's prints must not spoil the table.
    with redirect_stdout(sys.stderr), opened(run_id, tracking_uri, plugin or ()) as predictor:
        table = predictor.predict(file, certify=certify, radius=radius, coverage=coverage)
        table = table.astype({"row": str})
        threat = None
        with suppress(InputError):  # without proofs, the threat's plugin file is not needed
            threat = describe_threat(predictor.threat, predictor.registry)
    if as_json:
        rows = [{k: _finite(v) for k, v in row.items()} for row in table.to_dict("records")]
        text = json.dumps({"format": 1, "run_id": run_id, "threat": threat, "rows": rows}) + "\n"
    else:
        if predictor.classes:  # spelt as in the user's file, such as TRUE
            labels = predictor.description.get("labels") or predictor.classes
            spelt = dict(zip(labels, predictor.classes, strict=True))
            table["label"] = [spelt.get(label, "") for label in table["label"]]
            if coverage is not None:
                sets = ([spelt[label] for label in members] for members in table["conformal_set"])
                table["conformal_set"] = [json.dumps(each, ensure_ascii=False) for each in sets]
        lines = [list(table), *table.itertuples(index=False, name=None)]
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(map(_cell, line) for line in lines)
        text = buffer.getvalue()
    if output is None:
        print(text, end="")
    else:
        output.write_text(text, encoding="utf-8")
    noted = table["notes"] != ""
    if "stable" in table:
        proved = f"{table['stable'].sum():,} of {len(table):,} predictions are provably stable"
        chance = " Each proof rests on sampling." * bool(predictor.description.get("smoothed"))
        print(f"{proved} under {threat}.{chance}", file=sys.stderr)
    elif certify:
        print(f"The intervals hold every output under {threat}.", file=sys.stderr)
    if coverage is not None and predictor.calibration:
        print(
            f"The conformal {'sets' if predictor.classes else 'intervals'} hold the true label for "
            f"at least {100 * coverage:g}% of rows on average, under the run's threat, if the rows "
            f"are drawn as the run's {len(predictor.calibration.scores):,} test rows were.",
            file=sys.stderr,
        )
    if noted.any():
        about = " A proof is about the row as the model saw it." if certify else ""
        print(f"{noted.sum():,} of {len(table):,} rows have notes.{about}", file=sys.stderr)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return csv_safe(value)
    return str(value).lower() if isinstance(value, bool) else repr(value)
