"""The store in a folder: shared, moved, out of date, and newer than this release."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

import robust_transfer
from robust_transfer import InputError
from robust_transfer.tracking import claim
from robust_transfer.tracking.journal import Journal
from robust_transfer.tracking.location import redact
from robust_transfer.tracking.run import timestamp
from robust_transfer.tracking.store import OWNER, Store
from services import free_port
from small import command, small, small_file
from trouble import (
    IN_TARGET,
    assert_same,
    finish,
    kill,
    runs_of,
    start_command,
    trapped,
    uri_of,
    weights,
)

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store with one finished run, for tests to copy."""
    folder = tmp_path_factory.mktemp("original") / "100% of it?" / "mlruns"
    run_id = robust_transfer.run(small(tracking={"uri": str(folder)})).run_id
    return folder, run_id


@pytest.mark.slow
def test_eight_runs_start_at_once_on_a_new_store():
    config = small_file(experiment="crowd")
    processes = [start_command("run", config, f"seed={seed}") for seed in range(8)]
    assert [finish(process) for process in processes] == [0] * 8, Path("command.log").read_text()
    runs = runs_of("mlruns", "crowd")
    assert sorted(int(run.data.params["seed"]) for run in runs) == list(range(8))
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert all(weights(run.info.run_id, "mlruns") for run in runs)


def test_a_copy_is_a_store_of_its_own_and_a_moved_one_resumes(capsys, monkeypatch, original):
    folder, run_id = original
    before = sorted(folder.rglob("*"))
    shutil.copytree(folder, "mlruns")
    with monkeypatch.context() as patch:
        patch.setenv("TRAP", f"{IN_TARGET} 0 {kill('SIGTERM')}")
        assert command(capsys, "run", *trapped(baselines={}))[0] == 143
    assert sorted(folder.rglob("*")) == before

    Path("mlruns").rename("moved")
    assert_same(weights(run_id, "moved"), weights(run_id, str(folder)))
    stopped = runs_of("moved", "trapped")[0].info.run_id
    assert command(capsys, "run", "--resume", stopped, "--tracking-uri", "moved")[0] == 0
    assert weights(stopped, "moved") and not Path("mlruns").exists()
    for each in (run_id, stopped):
        assert (
            Store("moved").get(each).info.artifact_uri.startswith(Path("moved").resolve().as_uri())
        )


def test_a_folder_that_cannot_be_locked_is_read_but_not_written(original):
    shutil.copytree(original[0], "mlruns", ignore=shutil.ignore_patterns(".lock"))
    Path("mlruns/.lock").mkdir()  # permissions would not stop root
    assert weights(original[1], "mlruns")
    with pytest.raises(InputError, match="Cannot write in"):
        robust_transfer.run(small())


@pytest.mark.parametrize("name", ["result.json", "model.json"])
def test_a_newer_format_is_refused(capsys, original, name):
    shutil.copytree(original[0], "mlruns")
    (file,) = Path("mlruns").rglob(name)
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99}))
    reader = ["run", "--resume"] if name == "result.json" else ["evaluate"]
    code, _, err = command(capsys, *reader, original[1])
    assert code == 2 and "has format 99" in err and "Upgrade" in err


def test_a_deleted_experiment_takes_new_runs(store, tmp_path):
    opened = Store(uri_of(store))
    opened.start(tmp_path.name, "first", {}).end("FINISHED")
    opened.client.delete_experiment(runs_of(uri_of(store), tmp_path.name)[0].info.experiment_id)
    opened.start(tmp_path.name, "second", {}).end("FINISHED")
    assert [run.info.run_name for run in runs_of(uri_of(store), tmp_path.name)] == ["second"]


def test_odd_keys_and_values_cost_no_others(store, tmp_path):
    run = Store(uri_of(store)).start(tmp_path.name, "odd", {})
    run.log_params({"a[0]": "x" * 7000, "kept": "1", "../refused": "1"})
    run.log_params({"kept": "2"})
    run.log_metrics({"endless": float("inf"), "error@0.1": 0.5})
    assert run.end("FINISHED")
    data = Store(uri_of(store)).get(run.id).data
    assert data.params == {"a_0_": "x" * 6000, "kept": "1"} and data.metrics == {"error_0.1": 0.5}


def test_a_run_that_dies_before_it_has_a_folder_is_killed(store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(claim.RunLock, "__init__", Mock(side_effect=KeyboardInterrupt))
        Store(uri_of(store)).start(tmp_path.name, "brief", {})
    assert runs_of(uri_of(store), tmp_path.name)[0].info.status == "KILLED"


def test_the_journal_keeps_what_a_full_disk_refused(tmp_path):
    file = tmp_path / "journal"
    journal = Journal(file)
    file.rename("aside")
    file.mkdir()  # no write can succeed
    journal.add(tags=[("error", "No space left on device")])
    file.rmdir()
    Path("aside").rename(file)
    journal.add(status="FAILED")
    read = Journal(file)
    assert (read.notes["status"], read.outbox.tags) == ("FAILED", journal.outbox.tags)
    assert len(read.outbox.tags) == 1


def test_a_heartbeat_says_whether_a_run_on_another_node_lives(store, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "STALE_SECONDS", 1e6)
    opened = Store(uri_of(store))
    experiment = opened.client.create_experiment(tmp_path.name)

    def begun(silent_seconds):
        tags = {OWNER: "0.1.0", "heartbeat": timestamp(time.time() - silent_seconds)}
        return opened.client.create_run(experiment, tags=tags).info.run_id

    def status(run_id):
        return Store(uri_of(store)).get(run_id).info.status

    assert (status(begun(-1e6)), status(begun(1e6))) == ("RUNNING", "KILLED")
    shared = begun(1e6)  # it cannot reach the server, but its folder is in sight
    file = opened.work / shared / claim.HEARTBEAT
    file.parent.mkdir(parents=True)
    file.write_text("another-node")
    assert status(shared) == "RUNNING"
    with pytest.raises(claim.Busy, match="on another-node"):
        claim.RunLock(file.parent, wait=False)
    os.utime(file, (0, 0))
    assert status(shared) == "KILLED"


@pytest.mark.parametrize(
    ("uri", "code"),
    [
        ("http://me:hunter2@127.0.0.1:PORT", 1),
        ("postgresql+psycopg2://me:hunter2@127.0.0.1:PORT/db", 1),
        ("nonsense://me:hunter2@127.0.0.1:PORT", 2),
        ("small.yaml/below", 2),
    ],
)
def test_a_store_that_cannot_be_used_is_named_without_its_password(capsys, uri, code):
    if "psycopg2" in uri:
        pytest.importorskip("psycopg2")
    uri = uri.replace("PORT", str(free_port()))
    ended, out, err = command(capsys, "run", small_file(), "--tracking-uri", uri)
    assert ended == code and "error: Cannot" in err and "Traceback" not in err
    assert "hunter2" not in out + err


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:p@ss/w@db:5432/x", "postgresql://***@db:5432/x"),
        ("at https://token@host/ today", "at https://***@host/ today"),
        ("mysql://db/x?user=me&password=abc&ssl=1", "mysql://db/x?user=me&password=***&ssl=1"),
        ("http://host:5000/a@b", "http://host:5000/a@b"),
        ("Bearer 0123456789", "Bearer ***"),
    ],
)
def test_redaction(monkeypatch, text, shown):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "0123456789")
    assert redact(text) == shown
