"""Where the store is. This file works without importing MLflow."""

import hashlib
import json
import logging
import os
import re
import shlex
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from robust_transfer.errors import InputError, require

DEFAULT_PORT = 5000
REPORT = "report.html"
PARENT, SOURCE = "mlflow.parentRunId", "mlflow.source.name"
OWNER = "version.robust-transfer"
"""The tag that marks a run as this program's. No run without it is ever changed."""
EXPERIMENT_VIEW = "robust-transfer"
_SECRET_NAME = re.compile(r"PASSW(OR)?D|TOKEN$|SECRET|(API|ACCESS|ACCOUNT)_KEY|CONNECTION_STRING")
_SQLITE = re.compile(r"sqlite(?:\+pysqlite)?:(?:///(?P<path>[^?]*))?(?P<options>.*)", re.DOTALL)
_FILE = re.compile(r"file:(?://(?:localhost(?=/))?)?")
_SERVICE = re.compile(r"(?:databricks|databricks-uc|uc)$|[A-Za-z][\w+.-]+:")
"""What MLflow takes for a URI. One letter before a colon is a Windows drive."""
_DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
_WEB = ("http://", "https://")
_SHORTEST_SECRET = 8  # hiding a shorter value would mangle ordinary text


def redact(text: str) -> str:
    """Hide the credentials of each URI in the text, and the secrets of the environment."""
    text = re.sub(r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*@|[^/\s]*@)", "***@", text)
    for name in filter(_SECRET_NAME.search, os.environ):
        if len(secret := os.environ[name]) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return re.sub(r"(?i)([?&;][\w-]*(?:password|token|secret|key|sig)\w*=)[^&\s]*", r"\1***", text)


def as_text(value: object, limit: int) -> str:
    """A value as the store keeps it in a param or a tag."""
    return redact(value if isinstance(value, str) else json.dumps(value))[:limit]


class WarningsOnStderr(logging.Handler):
    """Looks stderr up for each message, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {redact(record.getMessage())}", file=sys.stderr)


@dataclass(frozen=True)
class Location:
    uri: str
    folder: Path
    """Local files: runs in progress and, unless a server takes them, artifacts."""
    database: Path | None = None

    @classmethod
    def of(cls, uri: str | None) -> "Location":
        """The given URI, else MLFLOW_TRACKING_URI, else ./mlruns. A folder holds an mlflow.db."""
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "mlruns"
        options = ""
        if sqlite := _SQLITE.fullmatch(uri):
            path, options = sqlite["path"] or "", sqlite["options"]
            require(
                path and not path.startswith((":memory:", "file:")),
                f"Cannot use the store {uri}: name a database file, as in sqlite:///runs.db.",
            )
            database = Path(unquote(path))
        elif _SERVICE.match(uri) and not _FILE.match(uri):
            return cls(uri, Path("mlruns").resolve())
        else:
            given = Path(unquote(_FILE.sub("", uri, count=1)) if _FILE.match(uri) else uri)
            database = given if given.suffix == ".db" else given / "mlflow.db"
        database = database.expanduser().resolve()
        uri = f"sqlite:///{quote(database.as_posix(), safe='/:')}{options}"
        return cls(uri, database.parent, database)

    @property
    def is_server(self) -> bool:
        """Whether a service keeps the runs and their files, and has a UI of its own."""
        return self.database is None and not self.is_database_server

    @property
    def is_web_server(self) -> bool:
        return self.uri.startswith(_WEB)

    @property
    def is_database_server(self) -> bool:
        return self.uri.startswith(_DATABASE_SERVERS)

    @property
    def work(self) -> Path:
        """For runs in progress. Stores that share a folder each have their own."""
        name = self.database.name if self.database else redact(self.uri).replace("***@", "")
        mark = hashlib.sha256(name.rstrip("/").encode()).hexdigest()[:8]
        return self.folder / ("work" if name == "mlflow.db" else f"work-{mark}")

    def check(self, *, create: bool) -> None:
        """Fail now on a database that MLflow would go on retrying for minutes."""
        if self.database is None:
            return
        if not create and not self.database.is_file():
            raise InputError(
                f"There is no store at {self.database}. Start a run from this folder first, "
                "or set MLFLOW_TRACKING_URI."
            )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.database, timeout=60)) as connection:
                tables = {name for (name,) in connection.execute("select name from sqlite_master")}
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot open the store {self.database}: {error}.") from error
        require(
            not tables or "experiments" in tables,
            f"Cannot use {self.database} as a store: it is another program's database.",
        )

    def root(self, port: int = DEFAULT_PORT) -> str:
        """The address of the UI: the tracking server's, or else that of `robust-transfer ui`."""
        if self.is_web_server:
            return redact(self.uri).replace("***@", "").rstrip("/")
        return f"http://127.0.0.1:{port}"

    def link(self, experiment_id: str, run_id: str) -> str:
        """The run's report."""
        page = f"runs/{run_id}/artifacts/{REPORT}?workflowType=machine_learning"
        return f"{self.root()}/#/experiments/{experiment_id}/{page}"


def view_of(run_id: str) -> str:
    return f"run-{run_id}"


def view_links(experiment_page: str, view: str | None) -> tuple[str, str]:
    """To the table of a saved view, and to its charts."""
    table = f"{experiment_page}/runs?workflowType=machine_learning"
    table += f"&viewStateShareKey={view}" if view else ""
    return table, f"{table}&compareRunsMode=CHART"


def command_for(uri: str | None, *words: str) -> str:
    """A command line that reaches this store, to print as a hint. Passwords are hidden."""
    is_default = uri is None or redact(Location.of(uri).uri) == redact(Location.of(None).uri)
    flag = [] if is_default else ["--tracking-uri", redact(str(uri))]
    return shlex.join(["robust-transfer", *words, *flag])


def how_to_see(link: str, uri: str | None, *, views: bool = True) -> str:
    """The sentence that leads to a run in the UI, then its links, each at the end of a line.

    `link` is the report's. With `views`, those of the run's table and charts go before it.
    """
    location = Location.of(uri)
    if views and (parts := re.fullmatch(r"(.*)/runs/(\w+)/artifacts/.*", link)):
        table, charts = view_links(parts[1], view_of(parts[2]))
        link = f"  table:  {table}\n  charts: {charts}\n  report: {link}"
    if not location.is_server:
        return f"To see it, start `{command_for(uri, 'ui')}` and open\n{link}"
    if location.is_web_server:
        return f"To see it, open\n{link}"
    return f"To see it, open the MLflow UI of {redact(location.uri)}."
