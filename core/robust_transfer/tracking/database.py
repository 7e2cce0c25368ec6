"""Creating a store's database safely, and mending its paths after its folder has moved."""

import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient
from sqlalchemy import NullPool, create_engine

from robust_transfer.files import write_atomically
from robust_transfer.tracking.location import Location

_OWN_ARTIFACTS = re.compile(r"(file://.*)/artifacts/[0-9a-f]{12}")
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def preload() -> None:
    """MLflow imports this when it first opens a database."""
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401


def probe(uri: str) -> None:
    """Connect to a database server once. MLflow would go on retrying for 100 seconds."""
    create_engine(uri, poolclass=NullPool).connect().close()


def create_database(database: Path) -> None:
    """MLflow's migrations take seconds, and it cannot recover from being stopped among them."""
    with tempfile.TemporaryDirectory() as folder:
        MlflowClient(Location.of(folder).uri).search_experiments()
        with closing(sqlite3.connect(Path(folder, "mlflow.db"))) as connection:
            write_atomically(database, connection.serialize())


def follow_move(database: Path) -> None:
    """MLflow stores absolute paths. Point those of a moved or copied folder at its own files."""
    here = database.parent.as_uri()
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        rows = connection.execute("select artifact_location from experiments").fetchall()
        for (old,) in rows:
            match = _OWN_ARTIFACTS.fullmatch(old or "")
            if not match or match[1] == here:
                continue
            if not (database.parent / old.removeprefix(f"{match[1]}/")).is_dir():
                continue  # the database has moved alone
            for table, column in _PATH_COLUMNS.items():
                connection.execute(
                    f"update {table} set {column} = :here || substr({column}, length(:root) + 1) "
                    f"where substr({column}, 1, length(:old)) = :old",
                    {"here": here, "root": match[1], "old": old},
                )
