"""A real `mlflow server` on PostgreSQL, as a cluster should have."""

import json
import subprocess
from pathlib import Path

import pytest

import robust_transfer
import services
from robust_transfer.tracking.store import PARENT, Store
from small import command, small_file
from trouble import IN_SOURCE, IN_TARGET, assert_same, runs_of, trapped, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pictures")]
SECRETS = {"uri": "in-the-uri", "environment": "in-the-environment", "database": "in-postgres"}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with services.postgresql(SECRETS["database"]) as database:
        server = services.TrackingServer(database, tmp_path_factory.mktemp("server"))
        yield server
        server.kill()


@pytest.fixture
def server(machine, monkeypatch):
    machine.start()
    monkeypatch.setattr(services, "kill_server", machine.kill, raising=False)  # for the trap
    return machine


def test_runs_and_models_reach_the_server_and_no_secret_does(capsys, monkeypatch, server):
    uri = server.uri.replace("://", f"://me:{SECRETS['uri']}@")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", SECRETS["environment"])
    monkeypatch.setenv("DATABASE", server.database)
    arguments, printed = [*trapped(experiment="remote"), f"tracking.uri={uri}"], []

    def give(*arguments):
        code, out, err = command(capsys, *arguments)
        printed.append(out + err)
        return code

    with monkeypatch.context() as patch:
        leak = f"raise OSError(os.environ['MLFLOW_TRACKING_PASSWORD'] + ' {uri}')"
        patch.setenv("TRAP", f"{IN_TARGET} 0 {leak}")
        assert give("run", *arguments) == 1
    (failed,) = runs_of(server.uri, "remote")
    assert failed.data.tags["error"].startswith("OSError: *** http://***@127.0.0.1")
    assert give("run", "--resume", failed.info.run_id, "--tracking-uri", uri, "--json") == 0
    assert {run.info.status for run in runs_of(server.uri, "remote")} == {"FINISHED"}
    assert not list(Path().rglob("*.safetensors")) and weights(failed.info.run_id, uri)

    monkeypatch.setenv("TRAP", f"{IN_TARGET} 0 raise OSError")  # so that its folder stays
    assert give("sweep", *arguments, "seed=1,2") == 1
    assert give("run", small_file(experiment="direct"), "tracking.uri=${oc.env:DATABASE}") == 0
    assert give("run", "small.yaml", f"tracking.uri={server.database.replace('@', 'x@')}") == 1
    assert "password authentication failed" in printed[-1]

    address = server.database.replace("+psycopg2", "")
    dump = subprocess.run(["pg_dump", address], capture_output=True, check=True).stdout
    files = [f for root in (Path(), server.folder / "artifacts") for f in root.rglob("*")]
    everything = b"".join([dump, *(f.read_bytes() for f in files if f.is_file())])
    assert b"http://***@127.0.0.1" in dump
    for secret in SECRETS.values():
        assert secret.encode() not in everything and secret not in "".join(printed)


def test_a_sweep_outlives_the_server_and_the_next_command_delivers_it(
    capsys, monkeypatch, server, store
):
    config, _, plugin = trapped(experiment="outage")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    arguments = ["sweep", config, "--plugin", plugin, "seed=0,1", "--json"]
    with monkeypatch.context() as patch:
        patch.setenv("TRAP", f"{IN_SOURCE} 0 import services; services.kill_server()")
        code, out, err = command(capsys, *arguments)
    assert code == 0 and "It is safe in" in err and "Traceback" not in err
    printed = json.loads(out)
    assert len(list(Path("mlruns").rglob("result.json"))) == 4

    server.start()
    opened = Store()
    runs = {run.info.run_id: run for run in runs_of(server.uri, "outage")}
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 5
    assert not list(Path("mlruns").rglob("result.json"))
    for seed, row in enumerate(printed["runs"]):
        run = opened.get(row["run_id"])
        assert run.data.tags[PARENT] == printed["run_id"]
        assert row["metrics"].items() <= run.data.metrics.items()
        with opened.artifact(row["run_id"], "result.json") as file:
            baseline = json.loads(file.read_text())["baselines"]["scratch"]["run_id"]
        assert runs[baseline].data.tags[PARENT] == run.info.run_id
        history = opened.client.get_metric_history(run.info.run_id, "curves/source/objective")
        assert sorted(point.step for point in history) == [1, 2, 3]
        local = robust_transfer.run(config, [store, f"seed={seed}"], plugins=[plugin])
        ours = weights(row["run_id"], server.uri)
        assert_same(ours, weights(local.run_id, store.removeprefix("tracking.uri=")))
    code, out, _ = command(capsys, *arguments)
    assert code == 0 and all(run["earlier"] for run in json.loads(out)["runs"])
