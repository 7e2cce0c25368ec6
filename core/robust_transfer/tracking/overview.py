"""The description and the data set that the MLflow UI shows for a run."""

import json
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput

from robust_transfer.tracking.location import redact

_DESCRIPTION = "mlflow.note.content"


def send_overview(client: MlflowClient, run_id: str, overview: Mapping[str, Any]) -> None:
    """A description that is already there may be the user's, so it stays."""
    if _DESCRIPTION not in client.get_run(run_id).data.tags:
        client.set_tag(run_id, _DESCRIPTION, redact(overview["description"])[:5000])
    if data := overview["dataset"]:
        source = json.dumps({"tags": {k: str(v)[:500] for k, v in data["settings"].items()}})
        name, profile = redact(data["name"])[:500], json.dumps(data["profile"])
        dataset = Dataset(name, data["digest"][:8], "code", source, profile=profile)
        client.log_inputs(run_id, [DatasetInput(dataset)])
