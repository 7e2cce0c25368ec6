"""Where the store is. This file works without importing MLflow."""

import hashlib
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

    def link(self, experiment_id: str, run_id: str) -> str:
        """The run's report: on the tracking server, or else under `robust-transfer ui`."""
        root = (
            redact(self.uri).replace("***@", "")
            if self.uri.startswith(_WEB)
            else f"http://127.0.0.1:{DEFAULT_PORT}"
        )
        page = f"runs/{run_id}/artifacts/{REPORT}?workflowType=machine_learning"
        return f"{root.rstrip('/')}/#/experiments/{experiment_id}/{page}"


def command_for(uri: str | None, *words: str) -> str:
    """A command line that reaches this store, to print as a hint. Passwords are hidden."""
    is_default = uri is None or redact(Location.of(uri).uri) == redact(Location.of(None).uri)
    flag = [] if is_default else ["--tracking-uri", redact(str(uri))]
    return shlex.join(["robust-transfer", *words, *flag])


def how_to_see(link: str, uri: str | None) -> str:
    """The sentence that leads to a run in the UI, with the link on a line of its own."""
    location = Location.of(uri)
    if not location.is_server:
        return f"To see it, start `{command_for(uri, 'ui')}` and open\n{link}"
    if location.uri.startswith(_WEB):
        return f"To see it, open\n{link}"
    return f"To see it, open the MLflow UI of {redact(location.uri)}."
