"""`robust-transfer ui`."""

from typing import Annotated

import typer

from robust_transfer.cli.options import TrackingUri
from robust_transfer.tracking.location import DEFAULT_PORT, Location, redact
from robust_transfer.tracking.ui import HOST, check_port, serve


def command(
    port: Annotated[int, typer.Option(help="The port, on 127.0.0.1.")] = DEFAULT_PORT,
    tracking_uri: TrackingUri = None,
) -> None:
    """Open the MLflow UI on the runs."""
    location = Location.of(tracking_uri)
    if location.is_server:
        print(f"The tracking server has its own UI: {redact(location.uri)}")
        return
    check_port(port)
    from robust_transfer.tracking.store import Store

    found = Store(tracking_uri, create=location.database is None).experiments()
    experiments = [(name, key) for name, key in found.items() if key != "0"]
    print(f"The UI starts in a few seconds at http://{HOST}:{port} (Ctrl-C stops it).")
    for name, key in experiments[:10]:
        page = f"experiments/{key}/runs?workflowType=machine_learning"
        print(f"  {name}: http://{HOST}:{port}/#/{page}")
    serve(location, port)
