"""`robust-transfer evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from robust_transfer.cli.options import Json, Overrides, Plugins, TrackingUri


def command(
    run_id: Annotated[str, typer.Argument(help="The run whose model is evaluated.")],
    overrides: Overrides = None,
    plugin: Plugins = None,
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Evaluate a saved model under another threat or other attacks, as a linked run."""
    settings = list(overrides or ())
    if tracking_uri:
        settings.append(f"tracking.uri={json.dumps(tracking_uri, ensure_ascii=False)}")

    from robust_transfer.cli.summary import print_result
    from robust_transfer.experiment.reuse.reevaluation import reevaluate

    with redirect_stdout(sys.stderr):  # a plugin's prints must not spoil the result
        result = reevaluate(run_id, settings, plugins=plugin or (), progress=True)
    print(result.to_json()) if as_json else print_result(result)
