"""One run being written. It goes to disk first, and to the store from a thread of its own."""

import logging
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from robust_transfer.files import write_atomically
from robust_transfer.tracking.claim import Busy, RunLock
from robust_transfer.tracking.journal import Journal
from robust_transfer.tracking.location import as_text, redact
from robust_transfer.tracking.offline import LOCAL_ID, create_late, stored_id
from robust_transfer.tracking.overview import send_overview
from robust_transfer.tracking.views import save_run_views

FLUSH_SECONDS = 5.0
HEARTBEAT_SECONDS = 30.0
_BATCH = {"params": 100, "tags": 100, "metrics": 800}  # MLflow's limits
_SPARE = "spare"  # room on the disk, given up for a run's last words
_log = logging.getLogger("robust_transfer")


def safe_key(key: str) -> str:
    """MLflow takes only short keys of a few kinds of character."""
    return re.sub(r"[^\w\-./ ]", "_", key)[:250]


def cause_of(error: BaseException) -> str:
    """An error's cause in one line. MLflow's own message quotes the SQL, so take the database's."""
    own = getattr(error.__cause__, "orig", None) or getattr(error, "orig", None)
    return redact(str(own or error)).strip().partition("\n")[0][:400]


def heartbeat() -> dict[str, str]:
    """A tag for commands that cannot see the run's folder. Such times sort as text."""
    return {"heartbeat": timestamp(time.time())}


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def artifacts_of(client: MlflowClient, run_id: str) -> ArtifactRepository:
    """The client remembers where a run's files were, which is wrong once the store is copied."""
    uri = client.get_run(run_id).info.artifact_uri
    return get_artifact_repository(uri, tracking_uri=client.tracking_uri)


@contextmanager
def optional(what: str) -> Iterator[None]:
    """A store may refuse what only serves the UI. One that is away still raises."""
    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() not in range(400, 429):
            raise
        _log.warning("The store refused %s: %s", what, cause_of(error))


class TrackedRun:
    """A run being written. Creating one locks its folder or raises `Busy`, and `end` unlocks it."""

    def __init__(
        self,
        client: MlflowClient,
        run_id: str,
        folder: Path,
        link: str = "",
        store: str = "",
        *,
        wait: bool = True,
    ) -> None:
        self.client, self.id, self.folder, self.link = client, run_id, folder, link
        self.name = ""
        self.store = store
        """The store's URI, without its secrets."""
        self.artifacts = folder / "artifacts"
        """Files put here reach the store when the run ends."""
        self.artifacts.mkdir(parents=True, exist_ok=True)
        self.claim = RunLock(folder, wait=wait)
        try:
            self.journal = Journal(folder / "journal.jsonl")
        except BaseException:
            self.claim.release(settled=not self.claim.was_abandoned)
            raise
        self._stored_id = None if LOCAL_ID.fullmatch(run_id) else run_id
        self._answering = self._stored_id is not None
        self._sending, self._ended = threading.RLock(), threading.Event()

    def begin(self) -> "TrackedRun":
        self.journal.add(status=None)
        with suppress(OSError):
            (self.folder / _SPARE).write_bytes(os.urandom(2**17))
        threading.Thread(target=self._keep_sending, daemon=True).start()
        return self

    def log_params(self, params: Mapping[str, Any]) -> None:
        """A key keeps its first value, since MLflow refuses a change."""
        pairs = {safe_key(key): as_text(value, 6000) for key, value in params.items()}
        self.journal.add(params=[p for p in pairs.items() if p[0] not in self.journal.params])

    def set_tags(self, tags: Mapping[str, Any]) -> None:
        self.journal.add(
            tags=[(safe_key(key), as_text(value, 5000)) for key, value in tags.items()]
        )

    def describe(self, description: str, dataset: Mapping[str, Any] | None = None) -> None:
        """For the UI. A `dataset` has a `name`, a `digest`, its `settings` and a `profile`."""
        markdown = re.sub(r"[\\`*\[\]<>]|\b_|_\b", r"\\\g<0>", redact(description))
        self.journal.add(overview={"description": markdown, "dataset": dataset})

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Queue the finite values: MLflow would store infinity as a number that looks real.

        A resumed run repeats some points, and those are left out.
        """
        now, known = int(time.time() * 1000), self.journal.points
        finite = ((safe_key(key), float(v)) for key, v in metrics.items() if math.isfinite(v))
        if new := [(key, v, now, step) for key, v in finite if known.get((key, step)) != v]:
            self.journal.add(metrics=new)

    def flush(self) -> bool:
        """Send the queue now, unless the store was away at the last try."""
        return self._answering and self._try_sending()

    def end(self, status: str, *, quietly: bool = False) -> bool:
        """Send everything and set the status. If that fails, a later command sends it."""
        with suppress(OSError):
            (self.folder / _SPARE).unlink()
        self.journal.add(status=status)
        self._ended.set()
        settled = False
        try:
            with self._sending:
                run_id = self._send()
                self._name_offline_runs()
                artifacts_of(self.client, run_id).log_artifacts(str(self.artifacts))
                with optional(f"the views of run {run_id}"):
                    save_run_views(self.client, run_id)
                self.client.set_terminated(run_id, status)
            settled = True
        except Exception as error:
            _log.log(
                logging.DEBUG if quietly else logging.WARNING,
                "The store did not take run %s (%s). It is safe in %s, and the next command that "
                "reaches the store from this folder will send it.",
                *(self.id, cause_of(error), self.folder),
            )
        finally:
            self.claim.release(settled=settled)
        if settled and status == "FINISHED":  # an unfinished run keeps its checkpoints
            shutil.rmtree(self.folder, ignore_errors=True)
        return settled

    def _keep_sending(self) -> None:
        beaten = time.monotonic()
        while not self._ended.wait(FLUSH_SECONDS):
            if beat := time.monotonic() - beaten > HEARTBEAT_SECONDS:
                beaten = time.monotonic()
            self._try_sending(beat=beat)

    def _try_sending(self, *, beat: bool = False) -> bool:
        with self._sending:
            try:
                run_id = self._send()
                if beat and not self._ended.is_set():
                    self.client.set_tag(run_id, *heartbeat().popitem())
                    # A long silence may have been taken for a death.
                    self.client.update_run(run_id, "RUNNING")
                self._answering = True
            except Exception as error:
                _log.debug("The store did not answer: %s", redact(str(error)))
                self._answering = False
        return self._answering

    def _send(self) -> str:
        """Empty the queue, and return the store's id for the run."""
        if self._stored_id is None:
            self._stored_id = create_late(self.client, self.id, self.journal.notes["create"])
        while box := self.journal.outbox:
            batch = {name: getattr(box, name)[:size] for name, size in _BATCH.items()}
            if not self._offer(**batch):  # one bad key must not cost the others
                for name, rows in batch.items():
                    for row in (row for row in rows if not self._offer(**{name: [row]})):
                        _log.warning("The store refused the key %r of run %s.", row[0], self.id)
            self.journal.add(sent={name: len(rows) for name, rows in batch.items()})
        if overview := self.journal.notes.get("overview"):
            with optional(f"the description of run {self.id}"):
                send_overview(self.client, self._stored_id, overview)
            if self.journal.notes["overview"] is overview:
                self.journal.add(overview=None)
        return self._stored_id

    def _offer(self, params: Any = (), tags: Any = (), metrics: Any = ()) -> bool:
        try:
            self.client.log_batch(
                str(self._stored_id),
                [Metric(*row) for row in metrics],
                [Param(*pair) for pair in params],
                [RunTag(*pair) for pair in dict(tags).items()],
            )
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            return False
        return True

    def _name_offline_runs(self) -> None:
        """Put the store's ids in place of local ones, sending those runs first."""

        def name(match: re.Match[str]) -> str:
            if (folder := self.folder.with_name(match[0])).is_dir():
                settle(self.client, folder)
            return stored_id(self.client, match[0]) or match[0]

        for file in self.artifacts.glob("*.json"):
            if LOCAL_ID.search(text := file.read_text(encoding="utf-8")):
                write_atomically(file, LOCAL_ID.sub(name, text))


def settle(client: MlflowClient, folder: Path) -> bool:
    """Send what a run left in its folder, unless it is alive. If it never ended, mark it KILLED.

    Returns False if the store did not take it.
    """
    with suppress(Busy):
        run = TrackedRun(client, folder.name, folder, wait=False)
        if run.claim.was_abandoned:
            return run.end(run.journal.notes.get("status") or "KILLED", quietly=True)
        run.claim.release(settled=True)
    return True
