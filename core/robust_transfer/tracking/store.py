"""An MLflow store: starting runs in it, and reading finished ones."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from robust_transfer.errors import InputError
from robust_transfer.tracking.location import Location, redact
from robust_transfer.tracking.run import TrackedRun, deliver_waiting


class Store:
    def __init__(self, uri: str | None = None, *, create: bool = True) -> None:
        self.location = Location.of(uri)
        self.location.check(create=create)
        self.location.folder.mkdir(parents=True, exist_ok=True)
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        # Processes that create the tables or an experiment at the same moment would collide.
        self.lock = FileLock(self.location.folder / ".lock")
        with self.lock:
            try:
                self.client = MlflowClient(self.location.uri)
            except (MlflowException, ImportError) as error:
                raise InputError(
                    redact(f"Cannot use the store {self.location.uri}: {error}")
                ) from None
            deliver_waiting(self.client, self.work)

    @property
    def work(self) -> Path:
        """Holds a folder for each run that is unfinished, or not yet wholly in the store."""
        return self.location.folder / "work"

    def start(
        self, experiment: str, name: str, tags: Mapping[str, str], parent: str | None = None
    ) -> TrackedRun:
        tags = {**tags, **({"mlflow.parentRunId": parent} if parent else {})}
        with self.lock:
            experiment_id = self._experiment(experiment)
        run_id = self.client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        return TrackedRun(
            self.client, run_id, self.work / run_id, self.location.link(experiment_id, run_id)
        )

    def _experiment(self, name: str) -> str:
        found = self.client.get_experiment_by_name(name)
        if found and found.lifecycle_stage == "active":
            return str(found.experiment_id)
        if found:  # a deleted experiment keeps its name, so move it out of the way
            self.client.restore_experiment(found.experiment_id)
            self.client.rename_experiment(
                found.experiment_id, f"{name} (deleted {found.experiment_id})"
            )
            self.client.delete_experiment(found.experiment_id)
        folder = self.location.folder / "artifacts" / hashlib.sha256(name.encode()).hexdigest()[:12]
        artifacts = None if self.location.is_server else folder.as_uri()
        kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on the table of runs
        return str(self.client.create_experiment(name, artifacts, kind))

    def get(self, run_id: str) -> Run:
        try:
            return self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise InputError(
                f"There is no run {run_id!r} in {redact(self.location.uri)}."
            ) from None

    @contextmanager
    def artifact(self, run_id: str, path: str) -> Iterator[Path]:
        """A local copy of one of a run's files or folders, for as long as the block lasts."""
        status = self.get(run_id).info.status
        with tempfile.TemporaryDirectory() as folder:
            try:
                local = self.client.download_artifacts(run_id, path, folder)
            except (MlflowException, OSError) as error:
                raise InputError(f"The run {run_id} ({status}) has no {path}.") from error
            yield Path(local)
