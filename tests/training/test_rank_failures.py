"""What ends one rank ends the other, and the run's status says why."""

import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import pytorch_lightning as pl

import robust_transfer
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.ranks import require_same, with_device_warning
from robust_transfer.experiment.running.saved_job import input_digests
from robust_transfer.tracking.store import Store
from robust_transfer.training import watch
from robust_transfer.training.checkpoints import read_checkpoint
from robust_transfer.training.distributed import require_own_gpus
from services import PATIENCE_SECONDS
from small import command, small
from trouble import IN_EVALUATION, IN_SOURCE, assert_same, kill, runs_of, trapped, uri_of, weights
from two_ranks import tracked_run

pytestmark = pytest.mark.usefixtures("no_pictures")


def trapped_run(pair, uri, experiment, trap="0 0 pass", **request):
    """What each rank returns or raises."""
    config, _, plugin = trapped(experiment=experiment, baselines={}, trainer=pair.trainer)

    def work(world):
        job = prepare(config, plugins=[plugin])
        os.environ["TRAP"] = trap
        try:
            return tracked_run(job, world, uri, **request)
        finally:
            del os.environ["TRAP"]

    return pair(work)


def test_a_signal_to_rank_one_stops_both_at_that_step_and_the_run_resumes(pair, store, tmp_path):
    uri, name = uri_of(store), tmp_path.name
    whole, _ = trapped_run(pair, uri, name)
    for stopped in trapped_run(pair, uri, name, f"{IN_SOURCE} 1 {kill('SIGTERM')}"):
        assert isinstance(stopped, SystemExit) and stopped.code == 143
    run = runs_of(uri, name)[-1].info
    assert run.status == "KILLED"
    (file,) = (Store(uri).work / run.run_id / "checkpoints").glob("*.safetensors")
    assert read_checkpoint(file).steps == IN_SOURCE
    resumed, _ = trapped_run(pair, uri, name, earlier=run.run_id)
    assert_same(weights(resumed.run_id, uri), weights(whole.run_id, uri))


def test_an_error_on_rank_one_fails_the_run_with_its_message(pair, store, tmp_path):
    uri, trap = uri_of(store), f"{IN_EVALUATION} 1 raise OSError('no such scan')"
    first, second = trapped_run(pair, uri, tmp_path.name, trap)
    (run,) = runs_of(uri, tmp_path.name)
    assert str(first).startswith("Rank 1 of 2 failed") and "no such scan" in str(second)
    assert run.info.status == "FAILED" and "no such scan" in run.data.tags["error"]


def test_a_rank_that_stops_answering_is_not_waited_for(pair):
    def work(world):
        time.sleep(0.5 * world.rank)
        replace(world, timeout_seconds=0.01).meet()

    first, _ = pair(work)
    assert isinstance(first, TimeoutError) and "stopped answering" in str(first)


def test_a_rank_that_is_stuck_is_ended_without_its_main_thread(monkeypatch):
    """As in an NCCL collective, which neither a signal nor a closed connection interrupts."""
    monkeypatch.setattr(watch, "GRACE_SECONDS", 0.05)
    events, ended = [], threading.Event()
    ours = watch.Watch(0, 2, lambda cause: (events.append("exit"), ended.set()))
    notes = []

    def meet(note):
        if notes:
            port, token = notes[0].split()
            with socket.create_connection(("127.0.0.1", int(port))) as line:
                line.sendall(f"{token}{1:8}".encode())  # rank 1 joins, and dies
        notes.append(note)

    with ours.guarding(ours.leave), ours.guarding(events.append):
        ours.start("127.0.0.1", meet)
        assert ended.wait(PATIENCE_SECONDS)
        assert "Rank 1 of 2 died" in str(events[0]) and events[1:] == ["exit"]


def test_ranks_that_read_different_data_are_refused(pair):
    def work(world):
        require_same(world, input_digests(prepare(small(data={"source_size": 40 + world.rank}))))

    for error in pair(work):
        assert isinstance(error, InputError)
        assert "Rank 1 differs from rank 0 in its data" in str(error)


def test_two_ranks_on_one_gpu_are_refused():
    require_own_gpus(["a of node1", "b of node1", "a of node2"])
    with pytest.raises(InputError, match="Ranks 0 and 2 would share the GPU a of node1"):
        require_own_gpus(["a of node1", "b of node1", "a of node1"])


@pytest.mark.parametrize(
    ("trainer", "message"),
    [("{num_nodes: 2}", "needs torchrun"), ("{accelerator: gpu, devices: 99}", "needs 99 GPU(s)")],
)
def test_missing_hardware_is_refused_before_there_is_a_store(capsys, trainer, message):
    code, _, err = command(capsys, "run", *trapped(), f"trainer={trainer}")
    assert code == 2 and message in err and not Path("mlruns").exists()


@pytest.mark.parametrize(("accelerator", "said"), [("auto", True), ("cpu", False)])
def test_devices_that_are_cpus_are_said_to_be(monkeypatch, accelerator, said):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    job = with_device_warning(prepare(small(trainer={"devices": 4, "accelerator": accelerator})))
    assert any("4 devices are CPU processes" in warning for warning in job.warnings) == said


def test_a_job_that_cannot_be_sent_runs_on_one_device(store):
    callback = pl.Callback()
    callback.lock = threading.Lock()
    config = small(trainer={"devices": 2, "accelerator": "cpu"})
    result = robust_transfer.run(config, [store], callbacks=[callback])
    assert result.details["devices"] == ["cpu"]
    assert any("used one device" in warning for warning in result.warnings)


SCRIPT = """
import os, sys
import pytorch_lightning as pl
import robust_transfer
from robust_transfer.tracking.store import Store

print("the script runs")

class Count(pl.Callback):
    def on_train_end(self, trainer, module):
        self.ranks = trainer.world_size

config, _, plugin, uri = sys.argv[1:]
try:
    robust_transfer.run(config, [f"tracking.uri={uri}"], plugins=[plugin], callbacks=[Count()])
except ChildProcessError as error:
    print(error)
(run,) = Store(uri).tagged({"mlflow.runName": "launched"})
print(run.info.status, run.data.tags["error"])
os.environ["TRAP"] = f"3 0 await_signal(lambda: os.kill({os.getpid()}, signal.SIGTERM))"
try:
    robust_transfer.resume(run.info.run_id, tracking_uri=uri, callbacks=[Count()])
except SystemExit as ended:
    print(ended.code, Store(uri).get(run.info.run_id).info.status)
del os.environ["TRAP"]
robust_transfer.resume(run.info.run_id, tracking_uri=uri, callbacks=[count := Count()])
print(count.ranks, "ranks")
"""


@pytest.mark.slow
def test_a_script_runs_once_and_outlives_a_dead_rank_and_a_signal(pair, store, tmp_path):
    uri, name = uri_of(store), tmp_path.name
    whole, _ = trapped_run(pair, uri, name)
    settings = {"trainer": pair.trainer, "tracking": {"run_name": "launched"}}
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py", *trapped(experiment=name, baselines={}, **settings), uri],
        env={**os.environ, "TRAP": f"{IN_SOURCE} 0 {kill('SIGKILL')}"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.stdout.splitlines() == [
        "the script runs",
        "Rank 0 of 2 ended by SIGKILL.",
        "FAILED RankDied: Rank 0 of 2 ended by SIGKILL.",
        "143 KILLED",
        "2 ranks",
    ], done.stderr
    assert_same(weights(runs_of(uri, name)[-1].info.run_id, uri), weights(whole.run_id, uri))
