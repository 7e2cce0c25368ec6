"""Where the store is. This file works without importing MLflow."""

import hashlib
import os
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from robust_transfer.errors import InputError

DEFAULT_PORT = 5000
REPORT = "report.html"
_SECRET_NAME = re.compile(r"PASSW(OR)?D|TOKEN$|SECRET|(API|ACCESS|ACCOUNT)_KEY|CONNECTION_STRING")
_SHORTEST_SECRET = 8  # hiding a shorter value would mangle ordinary text


def redact(text: str) -> str:
    """Hide the credentials of each URI in the text, and the secrets of the environment."""
    text = re.sub(r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*@|[^/\s]*@)", "***@", text)
    for name in filter(_SECRET_NAME.search, os.environ):
        if len(secret := os.environ[name]) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return re.sub(r"(?i)([?&;][\w-]*(?:password|token|secret|key|sig)\w*=)[^&\s]*", r"\1***", text)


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
        if uri.startswith("sqlite:///"):
            database = Path(unquote(uri.removeprefix("sqlite:///")))
        elif "://" in uri and not uri.startswith("file://"):
            return cls(uri, Path("mlruns").resolve())
        else:
            path = Path(unquote(uri.removeprefix("file://")) if "://" in uri else uri)
            database = path if path.suffix == ".db" else path / "mlflow.db"
        database = database.expanduser().resolve()
        return cls(f"sqlite:///{quote(database.as_posix(), safe='/:')}", database.parent, database)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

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
                connection.execute("select count(*) from sqlite_master")
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot open the store {self.database}: {error}.") from error

    def link(self, experiment_id: str, run_id: str) -> str:
        """The run's report: on the tracking server, or else under `robust-transfer ui`."""
        root = (
            redact(self.uri).replace("***@", "")
            if self.is_server
            else f"http://127.0.0.1:{DEFAULT_PORT}"
        )
        page = f"runs/{run_id}/artifacts/{REPORT}?workflowType=machine_learning"
        return f"{root.rstrip('/')}/#/experiments/{experiment_id}/{page}"
