"""Nested runs that start while the server is away. They go by a local id until it is back."""

import re
import uuid
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient

from robust_transfer.tracking.search import find_runs

LOCAL_ID = re.compile(r"offline-[0-9a-f]{32}")


def local_id() -> str:
    return f"offline-{uuid.uuid4().hex}"


def stored_id(client: MlflowClient, run_id: str) -> str | None:
    """The store's id for a run. None if it began offline and has not arrived."""
    if not LOCAL_ID.fullmatch(run_id):
        return run_id
    found = find_runs(client, f"tags.local_id = '{run_id}'")
    return str(found[0].info.run_id) if found else None


def create_late(client: MlflowClient, run_id: str, request: Mapping[str, Any]) -> str:
    """Create the run in its parent's experiment, unless an earlier try has done so."""
    if found := stored_id(client, run_id):
        return found
    if not (parent := stored_id(client, request["parent"])):
        raise ConnectionError("its parent has not reached the store")
    tags = {**request["tags"], "mlflow.parentRunId": parent, "local_id": run_id}
    experiment = client.get_run(parent).info.experiment_id
    return str(client.create_run(experiment, request["time"], tags, request["name"]).info.run_id)
