import os
import shutil
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("MLFLOW_TRACKING_URI", None)

import pytest

TEST_DATA = os.environ.get("ROBUST_TRANSFER_TEST_DATA")
TEST_DATA = TEST_DATA and Path(TEST_DATA).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("it needs a GPU")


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


@pytest.fixture
def no_pictures(monkeypatch):
    """For tests of many small runs, where drawing would take most of the time."""
    for name in ("findings.draw_examples", "theory.draw_bounds"):
        monkeypatch.setattr(f"robust_transfer.experiment.results.{name}", lambda *arguments: None)


@pytest.fixture
def page():
    """A page of headless Chromium that can reach loopback addresses and nothing else."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        context = browser.new_context(viewport={"width": 1500, "height": 1000})
        context.set_default_timeout(120_000)
        yield context.new_page()
        browser.close()


@pytest.fixture
def own_layer_rules():
    """Plugins' layer rules last as long as the process. `forget()` drops those of this test."""
    from types import SimpleNamespace

    from robust_transfer.nn import rules

    tables = [(table, dict(table)) for table in (rules._BY_NAME, rules._BY_TYPE, rules._BY_CALL)]

    def forget():
        for table, before in tables:
            table.clear()
            table.update(before)

    yield SimpleNamespace(forget=forget)
    forget()
