"""`robust-transfer evaluate`."""

import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from robust_transfer.cli.options import Json, Plugins, TrackingUri
from robust_transfer.errors import require


def command(
    run_id: Annotated[
        str,
        typer.Argument(metavar="RUN_ID|CONFIG", help="A run, or a config that names a `model`."),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN_ID]... [KEY=VALUE]...",
            help="More runs to rank the attacks over, and changes such as threat.eps=8/255.",
        ),
    ] = None,
    plugin: Plugins = None,
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Attack and certify a run's model again, or a model from elsewhere, with no training."""
    more = [word for word in overrides or () if re.fullmatch(r"(offline-)?[0-9a-f]{8,}", word)]
    runs, settings = [run_id, *more], [word for word in overrides or () if word not in more]
    if tracking_uri:
        settings.append(f"tracking.uri={json.dumps(tracking_uri, ensure_ascii=False)}")

    from robust_transfer.cli.summary import print_result, print_results
    from robust_transfer.config.layers import shipped
    from robust_transfer.experiment.reuse.outside_model import evaluate_config
    from robust_transfer.experiment.reuse.reevaluation import reevaluate_each

    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the result
        if set(run_id) & set("./\\") or Path(run_id).is_file() or run_id in shipped():
            require(len(runs) == 1, "Give one config, or else the ids of runs.")
            results = [evaluate_config(run_id, settings, plugins=plugin or (), progress=True)]
        else:
            results = reevaluate_each(runs, settings, plugins=plugin or (), progress=True)
    if len(runs) == 1:
        print(results[0].to_json()) if as_json else print_result(results[0])
    elif as_json:
        print(f"[{', '.join(result.to_json() for result in results)}]")
    else:
        print_results(results)
