"""`robust-transfer ui`."""

from typing import Annotated

import typer

from robust_transfer.cli.options import TrackingUri
from robust_transfer.tracking.location import (
    DEFAULT_PORT,
    EXPERIMENT_VIEW,
    Location,
    redact,
    view_links,
)
from robust_transfer.tracking.ui import check_port, serve

_MOST_LISTED = 10


def command(
    port: Annotated[int, typer.Option(help="The port, on 127.0.0.1.")] = DEFAULT_PORT,
    tracking_uri: TrackingUri = None,
) -> None:
    """Open the MLflow UI on the runs, and print links to each experiment's table and charts."""
    location = Location.of(tracking_uri)
    if location.is_server:
        print(f"The tracking server has its own UI: {redact(location.uri)}", flush=True)
        if not location.is_web_server:
            return
    else:
        check_port(port)
    from robust_transfer.tracking.store import Store

    experiments = Store(tracking_uri, create=location.database is None).save_views()
    if not location.is_server:
        print(f"The UI starts in a few seconds at {location.root(port)} (Ctrl-C stops it).")
    for experiment, has_view in experiments[:_MOST_LISTED]:
        page = f"{location.root(port)}/#/experiments/{experiment.experiment_id}"
        table, charts = view_links(page, EXPERIMENT_VIEW if has_view else None)
        print(f"  {experiment.name}: {table}\n    as charts: {charts}")
    if not location.is_server:
        serve(location, port)
