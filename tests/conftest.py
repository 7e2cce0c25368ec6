import os
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("MLFLOW_TRACKING_URI", None)

import pytest

TEST_DATA = os.environ.get("ROBUST_TRANSFER_TEST_DATA")
TEST_DATA = TEST_DATA and Path(TEST_DATA).resolve()


@pytest.fixture(scope="session")
def test_data():
    """The folder of real data sets and public models."""
    if not TEST_DATA:
        pytest.skip("ROBUST_TRANSFER_TEST_DATA is not set")
    return TEST_DATA


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Every test starts in its own folder, so none writes to the checkout's store."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """An override that points at a shared store, which saves creating a database for each test."""
    return f"tracking.uri=sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"
