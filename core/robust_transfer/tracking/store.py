"""An MLflow store: starting and resuming runs in it, and reading finished ones."""

import hashlib
import logging
import re
import socket
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from robust_transfer.errors import InputError, require
from robust_transfer.files import write_atomically
from robust_transfer.tracking.claim import HEARTBEAT
from robust_transfer.tracking.database import create_database, follow_move, probe
from robust_transfer.tracking.location import OWNER, PARENT, SOURCE, Location, redact
from robust_transfer.tracking.offline import local_id, stored_id
from robust_transfer.tracking.run import (
    TrackedRun,
    artifacts_of,
    cause_of,
    heartbeat,
    settle,
    timestamp,
)
from robust_transfer.tracking.search import all_experiments, find_runs
from robust_transfer.tracking.views import save_experiment_view, save_run_views

SILENT_SECONDS = 600.0
"""A run whose folder is out of sight counts as killed after so long without a heartbeat."""
__all__ = ["OWNER", "PARENT", "Store"]
_VERSION = metadata.version("robust-transfer")
_log = logging.getLogger("robust_transfer")


class Store:
    """An MLflow store. Opening one sends it the logs of runs that died or could not reach it."""

    def __init__(self, uri: str | None = None, *, create: bool = True) -> None:
        self.location = Location.of(uri)
        self.location.check(create=create)
        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # it raises them too
        # Processes that create the tables or an experiment at the same moment would collide.
        self.lock = FileLock(self.location.folder / ".lock")
        with ExitStack() as held:
            try:
                held.enter_context(self.lock)
            except OSError as error:  # a store that belongs to someone else can still be read
                require(not create, f"Cannot write in {self.location.folder}: {error.strerror}.")
            self.client = self._connect()
        with suppress(OSError):
            self.reconcile()

    def _connect(self) -> MlflowClient:
        uri, database = self.location.uri, self.location.database
        try:
            if self.location.is_database_server:
                probe(uri)
            elif database and not database.stat().st_size:
                create_database(database)
                if any(database.parent.glob("*/meta.yaml")):
                    _log.warning(
                        "%s holds runs in MLflow's old file format, which are left as they are "
                        "and not read. New runs go to %s.",
                        *(database.parent, database),
                    )
            client = MlflowClient(uri)
            if database:
                follow_move(database)
        except OperationalError as error:
            raise self._unreachable(error) from None
        except (MlflowException, SQLAlchemyError, sqlite3.Error, ImportError, ValueError) as error:
            folder = f" For a folder of that name, write ./{uri}." * Path(uri).is_dir()
            raise InputError(redact(f"Cannot use the store {uri}: {error}{folder}")) from None
        return client

    @property
    def shown(self) -> str:
        """The URI without its secrets."""
        return redact(self.location.uri)

    @property
    def work(self) -> Path:
        """Holds a folder for each run that is unfinished, or not yet wholly in the store."""
        return self.location.work

    def reconcile(self) -> None:
        with self.lock:  # a run that another command is settling would look alive to `reopen`
            for file in sorted(self.work.glob(f"*/{HEARTBEAT}")):
                with suppress(OSError, InputError):  # another user's, or a later release's
                    settle(self.client, file.parent)
            with suppress(MlflowException):
                self._end_silent_runs()

    def _end_silent_runs(self) -> None:
        limit = timestamp(time.time() - SILENT_SECONDS)
        note = self._starting.read_text(encoding="utf-8") if self._starting.exists() else None
        ours = f"tags.`{OWNER}` LIKE '%' and tags.heartbeat LIKE '%'"
        for run in find_runs(self.client, f"attributes.status = 'RUNNING' and {ours}"):
            beat, host = run.data.tags["heartbeat"], run.data.tags.get("host")
            unseen = not (self.folder_of(run) / HEARTBEAT).exists()
            if unseen and (beat < limit or (beat, host) == (note, socket.gethostname())):
                self.client.set_terminated(run.info.run_id, "KILLED")
        self._starting.unlink(missing_ok=True)

    @property
    def _starting(self) -> Path:
        """Holds a new run's first heartbeat until the run has a folder, in case it dies first."""
        return self.work / f"starting-{socket.gethostname()}"

    def start(
        self,
        experiment: str,
        name: str,
        tags: Mapping[str, str],
        parent: str | None = None,
        *,
        exact: bool = False,
    ) -> TrackedRun:
        """A name that the experiment already has gets a number, unless it is to be `exact`.

        A nested run can start while the server is away.
        """
        name = redact(name)
        tags = {SOURCE: Path(sys.argv[0]).name, "mlflow.source.type": "LOCAL", **tags}
        tags = {key: redact(value) for key, value in {**tags, **self._presence()}.items()}
        try:
            nesting = {}
            if parent and (above := self.get(parent)):
                source = above.data.tags.get(SOURCE, tags[SOURCE])
                nesting = {PARENT: above.info.run_id, SOURCE: source}
            with self.lock:
                experiment_id = self._experiment(experiment)
                name = name if exact else self._unused(experiment_id, name)
                write_atomically(self._starting, tags["heartbeat"])
                run = self.client.create_run(experiment_id, tags=tags | nesting, run_name=name)
                tracked = self._tracked(run)
                self._starting.unlink(missing_ok=True)
        except (MlflowException, InputError, ConnectionError) as error:
            if not parent and isinstance(error, InputError):
                raise
            if not parent:
                raise self._unreachable(error) from None
            run_id, now = local_id(), int(time.time() * 1000)
            tracked = TrackedRun(self.client, run_id, self.work / run_id, store=self.shown)
            tracked.journal.add(create={"parent": parent, "name": name, "tags": tags, "time": now})
            tracked.name = name
        return tracked.begin()

    def _unused(self, experiment_id: str, name: str) -> str:
        def latest(pattern: str) -> str:
            pattern = re.sub(r"['\"`\\\n]", "_", pattern)  # a filter has no way to escape these
            condition = f"attributes.run_name LIKE '{pattern}'"
            found = self.client.search_runs([experiment_id], condition, max_results=1)
            return str(found[0].info.run_name) if found else ""

        if not latest(name):
            return name
        number = latest(f"{name} #%").rpartition("#")[2]
        return f"{name} #{int(number) + 1 if number.isdecimal() else 2}"

    def latest_and_first(self, experiment: str) -> list[Run]:
        """Of the experiment's runs that are neither nested nor evaluations. Only names use them."""
        condition = (
            f"tags.format LIKE '%' and tags.`{PARENT}` IS NULL and tags.evaluation_of IS NULL"
        )
        with suppress(MlflowException):
            if found := self.client.get_experiment_by_name(experiment):
                search = partial(self.client.search_runs, [found.experiment_id], condition)
                orders = ([f"attributes.start_time {way}"] for way in ("DESC", "ASC"))
                return [run for order in orders for run in search(max_results=1, order_by=order)]
        return []

    def save_views(self) -> list[tuple[Experiment, bool]]:
        """Give a view to each experiment that lacks one. Returns them, and whether they have it."""
        try:
            experiments = all_experiments(self.client)
        except MlflowException as error:
            raise self._unreachable(error) from None
        found = []
        for experiment in experiments:
            has_view = False
            with suppress(MlflowException):  # someone else's store may only be read
                has_view = save_experiment_view(self.client, experiment)
            if has_view or experiment.experiment_id != "0":
                found.append((experiment, has_view))
        return sorted(found, key=lambda pair: not pair[1])

    def save_views_of(self, run_id: str, beside: Sequence[str] = ()) -> None:
        """For a run that has ended, and is printed again or `beside` others."""
        with suppress(MlflowException):
            save_run_views(self.client, run_id, beside)

    def reopen(self, run_id: str) -> TrackedRun:
        """Go on writing a run. It raises `Busy` while another process has it."""
        run = self.get(run_id)
        require(run.info.lifecycle_stage == "active", f"The run {run_id} has been deleted.")
        tracked = self._tracked(run)
        try:
            tracked.journal.params.update(run.data.params)
            tracked.flush()
            for key, value in self._presence().items():
                self.client.set_tag(run.info.run_id, key, value)
            if "error" in self.get(run_id).data.tags:
                self.client.delete_tag(run.info.run_id, "error")
            self.client.update_run(run.info.run_id, "RUNNING")
        except BaseException:
            tracked.claim.release(settled=False)
            raise
        return tracked.begin()

    def _presence(self) -> dict[str, str]:
        return {OWNER: _VERSION, "host": socket.gethostname(), **heartbeat()}

    def _tracked(self, run: Run) -> TrackedRun:
        run_id, link = run.info.run_id, self.location.link(run.info.experiment_id, run.info.run_id)
        tracked = TrackedRun(self.client, run_id, self.folder_of(run), link, self.shown)
        tracked.name = run.info.run_name or ""
        return tracked

    def folder_of(self, run: Run) -> Path:
        """A run that began offline keeps the folder of its local id."""
        return self.work / str(run.data.tags.get("local_id", run.info.run_id))

    def tagged(self, tags: Mapping[str, str]) -> list[Run]:
        """The runs that have these tags, newest first. The values are ids or hashes."""
        try:
            condition = " and ".join(f"tags.`{k}` = '{v}'" for k, v in tags.items())
            return find_runs(self.client, condition)
        except MlflowException as error:
            raise self._unreachable(error) from None

    def experiments(self) -> dict[str, str]:
        """The id of each experiment, by name."""
        try:
            return {found.name: found.experiment_id for found in all_experiments(self.client)}
        except MlflowException as error:
            raise self._unreachable(error) from None

    def in_experiment(self, experiment_id: str) -> list[Run]:
        try:
            return find_runs(self.client, "", [experiment_id])
        except MlflowException as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: BaseException) -> ConnectionError:
        return ConnectionError(f"Cannot use the store {self.shown}: {cause_of(error)}")

    def _experiment(self, name: str) -> str:
        found = self.client.get_experiment_by_name(name)
        if found and found.lifecycle_stage == "active":
            return str(found.experiment_id)
        if found:
            self._rename_deleted(found)
        folder = self.location.folder / "artifacts" / hashlib.sha256(name.encode()).hexdigest()[:12]
        artifacts = None if self.location.is_server else folder.as_uri()
        if artifacts:
            folder.mkdir(parents=True, exist_ok=True)
        kind = {"mlflow.experimentKind": "custom_model_development"}  # opens on the table of runs
        try:
            return str(self.client.create_experiment(name, artifacts, kind))
        except MlflowException:  # a process on another machine may have been quicker
            if found := self.client.get_experiment_by_name(name):
                return str(found.experiment_id)
            raise

    def _rename_deleted(self, experiment: Experiment) -> None:
        """A deleted experiment keeps its name. Free the name, if only our runs were in it."""
        name, key = experiment.name, experiment.experiment_id
        runs = find_runs(self.client, "", [key], ViewType.ALL)
        require(
            all({OWNER, "sweep"} & run.data.tags.keys() for run in runs),
            f"The experiment {name!r} was deleted, and it holds another program's runs. Restore "
            "it in MLflow, or choose another name with experiment=NAME.",
        )
        self.client.restore_experiment(key)
        self.client.rename_experiment(key, f"{name} (deleted {key})")
        self.client.delete_experiment(key)

    def get(self, run_id: str) -> Run:
        try:
            return self.client.get_run(stored_id(self.client, run_id) or run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise self._unreachable(error) from None
            raise InputError(f"There is no run {run_id!r} in {self.shown}.") from None

    @contextmanager
    def artifact(self, run_id: str, path: str) -> Iterator[Path]:
        """A local copy of one of a run's files or folders, for as long as the block lasts."""
        info = self.get(run_id).info
        with tempfile.TemporaryDirectory() as folder:
            try:
                local = artifacts_of(self.client, info.run_id).download_artifacts(path, folder)
            except (MlflowException, OSError) as error:
                raise InputError(f"The run {run_id} ({info.status}) has no {path}.") from error
            yield Path(local)
