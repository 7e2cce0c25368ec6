"""The files at the top of one run's artifacts, whether or not the run has ended."""

import tempfile
from functools import cached_property
from pathlib import Path

from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from robust_transfer.files import write_atomically
from robust_transfer.tracking.store import Store


class RunFiles:
    """A run that is going on keeps its new files in its own folder until it ends."""

    def __init__(self, store: Store, run: Run) -> None:
        self._stored = get_artifact_repository(
            run.info.artifact_uri, tracking_uri=store.client.tracking_uri
        )
        pending = store.folder_of(run) / "artifacts"
        self._pending = pending if run.info.status == "RUNNING" and pending.is_dir() else None

    @cached_property
    def _names(self) -> set[str]:
        return {entry.path for entry in self._stored.list_artifacts(None)}

    def read(self, name: str) -> bytes | None:
        """None if the run has no such file. A store that fails raises, so nothing goes unseen."""
        if self._pending and (self._pending / name).is_file():
            return (self._pending / name).read_bytes()
        try:
            if name not in self._names:
                return None
            with tempfile.TemporaryDirectory() as folder:
                return Path(self._stored.download_artifacts(name, folder)).read_bytes()
        except MlflowException as error:
            raise ConnectionError(f"Cannot read {name} from the store: {error}"[:600]) from None

    def write(self, name: str, content: str) -> None:
        if self._pending:
            write_atomically(self._pending / name, content)
            return
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, name)).write_text(content, encoding="utf-8")
            self._stored.log_artifact(str(file))
