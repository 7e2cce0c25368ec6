"""Job arrays and srun on a real one-node Slurm."""

import json
import os
import subprocess
import sys

import pytest

import robust_transfer
from robust_transfer.tracking.store import Store
from services import PATIENCE_SECONDS, slurm_cluster
from small import command, small_file
from trouble import (
    IN_SOURCE,
    assert_close,
    assert_same,
    forget_stages,
    runs_of,
    trapped,
    uri_of,
    weights,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pictures")]


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as settings:
        yield settings


@pytest.fixture
def slurm(cluster, monkeypatch):
    for name, value in cluster.items():
        monkeypatch.setenv(name, value)


def options(*pairs):
    pytest.importorskip("submitit")
    return ["--slurm", *(part for pair in pairs for part in ("--slurm-option", pair))]


TAKE_THE_NODE = "sbatch --partition=urgent --cpus-per-task=2 --output=/dev/null --wrap=true"
NEAR_THE_LIMIT = "scancel --signal=USR2 ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"


@pytest.mark.parametrize(
    ("partition", "blow"),
    [("low", TAKE_THE_NODE), ("grace", TAKE_THE_NODE), ("low", NEAR_THE_LIMIT)],
    ids=["requeued by Slurm", "given notice", "near its time limit"],
)
def test_a_preempted_task_goes_on_from_its_step(
    slurm, capsys, monkeypatch, store, tmp_path, partition, blow
):
    config, _, plugin = trapped(experiment=tmp_path.name, baselines={})
    arguments = ["sweep", config, "--plugin", plugin, store, "seed=0,1", "--json"]
    forget_stages(store)
    if blow == TAKE_THE_NODE:  # one task is enough, so the second point finishes here
        monkeypatch.setenv("TRAP", "1 0 if not os.path.exists('once'): open('once', 'x'); 1 / 0")
        assert command(capsys, *arguments)[0] == 1

    strike = f"await_signal(lambda: os.system({blow!r}))"
    first = "not os.path.exists('struck') and open('struck', 'x')"
    monkeypatch.setenv("TRAP", f"{IN_SOURCE} 0 {first} and {strike}")
    placement = [*options(f"partition={partition}"), "--jobs", 1]
    code, out, err = command(capsys, *arguments, *placement)
    logs = Store(uri_of(store)).location.folder / "slurm" / json.loads(out)["run_id"]
    logs = "".join(file.read_text() for file in logs.glob("*.out"))
    assert code == 0, err + logs
    assert logs.count("Starting with") == (2 if blow == TAKE_THE_NODE else 3)
    assert [run.info.status for run in runs_of(uri_of(store), tmp_path.name)] == ["FINISHED"] * 3
    monkeypatch.delenv("TRAP")
    for seed, run in enumerate(json.loads(out)["runs"]):
        alone = robust_transfer.run(config, [store, f"seed={seed}"], plugins=[plugin])
        assert_same(weights(run["run_id"], uri_of(store)), weights(alone.run_id, uri_of(store)))


def test_a_task_that_dies_before_python_is_reported(slurm, capsys, store, tmp_path):
    arguments = ["sweep", small_file(experiment=tmp_path.name), "seed=0,1", store]
    code, _, err = command(capsys, *arguments, *options("setup=exit 3"))
    assert code == 1 and err.count("It never started. See ") == 2
    assert "warning: The tasks ask Slurm for no GPU" in err
    code, _, err = command(capsys, *arguments, *options("partition=missing"))
    assert code == 2 and "Slurm refused" in err and "nvalid partition" in err
    # The login node needs no GPU: it is Slurm that finds none in this cluster.
    code, _, err = command(capsys, *arguments, "trainer.accelerator=gpu", *options())
    assert code == 2 and "Slurm refused" in err and "gres" in err.lower()


def assert_one_run_like_one_process(launcher, layout, store, name):
    stage = {"optimizer": "sgd", "learning_rate": 0.1}
    config = small_file(
        experiment=name,
        algorithm={"source": stage, "target": stage},
        trainer={"precision": "64-true", "accelerator": "cpu"},
    )
    done = subprocess.run(
        [*launcher, "-m", "robust_transfer", "run", config, store, layout, "--json"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    result, uri = json.loads(done.stdout), uri_of(store)
    assert [run.info.status for run in runs_of(uri, name)] == ["FINISHED"]
    alone = robust_transfer.run(config, [store])
    assert_close(weights(result["run_id"], uri), weights(alone.run_id, uri))
    for level in ("clean", "attacked", "certified"):
        key = f"target/test/{level}_error"
        assert result["metrics"][key] == alone.metrics[key]


def test_two_srun_tasks_make_one_run(slurm, store, tmp_path):
    launcher = ["srun", "--ntasks=2", sys.executable]
    assert_one_run_like_one_process(launcher, "trainer.devices=2", store, tmp_path.name)
