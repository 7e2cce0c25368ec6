"""However a run stops, its status is true, and resuming it gives the uninterrupted run."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

import robust_transfer
from robust_transfer import InputError
from robust_transfer.experiment import resume
from robust_transfer.tracking.store import Store
from robust_transfer.training.checkpoints import read_checkpoint
from small import ROOT, command, plugin_file, small
from trouble import (
    ALL_CALLS,
    END_OF_SOURCE,
    IN_BASELINE,
    IN_EVALUATION,
    IN_SOURCE,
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
def undisturbed(store, tmp_path_factory):
    config, _, plugin = trapped(tmp_path_factory.mktemp("undisturbed"))
    return robust_transfer.run(config, [store], plugins=[plugin])


@pytest.fixture
def name(tmp_path):
    return tmp_path.name


def stopped(capsys, monkeypatch, store, name, trap, *overrides):
    """Run into the trap. Returns the exit code, stderr, and the run."""
    with monkeypatch.context() as patch:
        patch.setenv("TRAP", trap)
        code, _, err = command(capsys, "run", *trapped(), store, f"experiment={name}", *overrides)
    return code, err, runs_of(uri_of(store), name)[0]


def assert_resumes(capsys, store, name, undisturbed):
    uri, client = uri_of(store), Store(uri_of(store)).client
    run_id = runs_of(uri, name)[0].info.run_id
    code, out, err = command(capsys, "run", "--resume", run_id, store, "--json")
    assert code == 0, err
    result, (parent, child) = json.loads(out), runs_of(uri, name)
    assert (result["run_id"], result["baselines"]["scratch"]["run_id"]) == (
        run_id,
        child.info.run_id,
    )
    assert parent.info.status == child.info.status == "FINISHED"
    assert "error" not in parent.data.tags
    assert_same(weights(run_id, uri), weights(undisturbed.run_id, uri))
    theirs = undisturbed.baselines["scratch"]["run_id"]
    assert_same(weights(child.info.run_id, uri), weights(theirs, uri))
    for key, value in undisturbed.metrics.items():
        assert key.startswith("time/") or parent.data.metrics[key] == value
    for key in ("curves/source/objective", "curves/target/objective"):
        ours, whole = (
            sorted((point.step, point.value) for point in client.get_metric_history(each, key))
            for each in (run_id, undisturbed.run_id)
        )
        assert ours == whole
    assert not (Store(uri).work / run_id).exists()


@pytest.mark.parametrize(
    ("call", "sent", "code"),
    [(IN_SOURCE, "SIGINT", 130), (IN_EVALUATION, "SIGTERM", 143), (IN_BASELINE, "SIGTERM", 143)],
)
def test_a_signal_kills_the_run_and_no_step_is_lost(
    capsys, monkeypatch, store, name, undisturbed, call, sent, code
):
    ended, err, run = stopped(capsys, monkeypatch, store, name, f"{call} 0 {kill(sent)}")
    assert ended == code and "Traceback" not in err and f"--resume {run.info.run_id}" in err
    assert {each.info.status for each in runs_of(uri_of(store), name)} == {"KILLED"}
    left = 7 if call == IN_EVALUATION else ALL_CALLS - call
    monkeypatch.setenv("TRAP", f"{left + 1} 0 raise KeyboardInterrupt('work was repeated')")
    assert_resumes(capsys, store, name, undisturbed)


def test_a_stop_among_the_baselines_does_not_cost_the_evaluation(capsys, monkeypatch, store, name):
    _, _, run = stopped(capsys, monkeypatch, store, name, f"{IN_BASELINE} 0 {kill('SIGTERM')}")
    result = resume(run.info.run_id, [store])
    assert result.metrics["time/evaluation"] == run.data.metrics["time/evaluation"]
    assert "transfer/error_gain" in result.metrics


def test_the_printed_command_resumes_unless_the_environment_changes_a_setting(
    capsys, monkeypatch, store, name
):
    monkeypatch.setenv("EPS", "0.02")
    trap = f"{END_OF_SOURCE} 0 {kill('SIGTERM')}"
    changes = ["threat.eps=${oc.env:EPS}", "baselines={}"]
    _, err, _ = stopped(capsys, monkeypatch, store, name, trap, *changes)
    _, *advice = shlex.split(re.search(r"if it stops: (.*)\)", err)[1])
    monkeypatch.setenv("EPS", "0.03")
    code, _, err = command(capsys, *advice)
    assert code == 2 and "a setting from the environment has changed" in err
    monkeypatch.setenv("EPS", "0.02")
    monkeypatch.setenv("TRAP", f"{1 + 7 + 1} 0 raise KeyboardInterrupt('work was repeated')")
    assert command(capsys, *advice)[0] == 0


@pytest.mark.parametrize("call", [IN_SOURCE, IN_BASELINE])
@pytest.mark.slow
def test_sigkill_is_reconciled_by_the_next_command(capsys, store, name, undisturbed, call):
    client, often = Store(uri_of(store)).client, "trainer.checkpoint_seconds=1e-9"
    trap = f"{call} 0 {kill('SIGKILL')}"
    process = start_command("run", *trapped(), store, f"experiment={name}", often, TRAP=trap)
    assert finish(process) == -signal.SIGKILL, Path("command.log").read_text()
    before = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    assert {run.info.status for run in before} == {"RUNNING"}
    assert {run.info.status for run in runs_of(uri_of(store), name)} == {"KILLED"}
    folder = Store(uri_of(store)).work / before[-1].info.run_id / "checkpoints"
    assert read_checkpoint(folder / "pretrain.source.safetensors").steps == min(call - 1, 12)
    assert_resumes(capsys, store, name, undisturbed)


def test_an_exception_in_stage_two_fails_the_run_and_keeps_stage_one(
    capsys, monkeypatch, store, name, undisturbed
):
    code, err, run = stopped(capsys, monkeypatch, store, name, f"{IN_TARGET} 0 {{}}['oops']")
    assert (code, run.info.status, run.data.tags["error"]) == (1, "FAILED", "KeyError: 'oops'")
    assert "oops" in err and "curves/source/objective" in run.data.metrics
    run_id, folder = run.info.run_id, Store(uri_of(store)).work / run.info.run_id
    source = folder / "checkpoints" / "pretrain.source.safetensors"
    assert read_checkpoint(source).steps == 12

    def refusal(*arguments):
        code, _, err = command(capsys, "run", "--resume", run_id, store, *arguments)
        assert code == 2
        return err

    assert "threat.eps=0.02, so it cannot go on with 0.5" in refusal("threat.eps=0.5")
    held = Store(uri_of(store)).reopen(run_id)
    assert "still running" in refusal()
    assert Store(uri_of(store)).get(run_id).info.status == "RUNNING"
    held.end("KILLED")
    for file, write in (
        (Path("trap.py"), lambda file: file.write_text(file.read_text() + "# edited")),
        (source, lambda file: save_file({}, file, {"format": "99"})),
    ):
        original = file.read_bytes()
        write(file)
        assert ("format 99" if file == source else "trap.py has changed") in refusal()
        file.write_bytes(original)
    assert_resumes(capsys, store, name, undisturbed)
    assert resume(run_id, [store]).run_id == run_id  # a job script may ask once too often


def test_a_run_is_not_resumed_on_changed_data_but_follows_moved_data(
    capsys, monkeypatch, store, name
):
    x = np.random.default_rng(0).normal(size=(90, 3)).astype("float32")
    np.savez("rows.npz", x=x, y=(x[:, 0] > 0).astype(int))
    changes = ["data={name: arrays, path: rows.npz}", "algorithm=scratch", "baselines={}"]
    trap = f"2 0 {kill('SIGTERM')}"
    _, _, run = stopped(
        capsys, monkeypatch, store, name, trap, *changes, "algorithm.target.epochs=4"
    )
    Path("rows.npz").rename("moved.npz")
    np.savez("rows.npz", x=x * 1.001, y=(x[:, 0] > 0).astype(int))
    with pytest.raises(InputError, match="its data has changed"):
        resume(run.info.run_id, [store])
    assert resume(run.info.run_id, [store, "data.path=moved.npz"]).run_id == run.info.run_id


AVERAGING = """
def pretrain(self, sources, fit):
    model, seen = torch.nn.Linear(6, 1), []
    training = Training("standard", epochs=4, batch_size=20)
    keep = lambda size: seen.append(model.weight.clone())
    fit(Stage("averaged", model, sources[:1], training, proximal=keep))
    return torch.stack(seen).mean(0)

def adapt(self, average, target_train, fit):
    model = torch.nn.Linear(6, 1)
    model.weight.data = average.clone()
    fit(Stage("target", model, [target_train], Training(epochs=4)))
    return model
"""


def test_a_stage_with_state_outside_its_model_is_run_again(capsys, monkeypatch, store, name):
    extra = ["--plugin", plugin_file(AVERAGING, "register_algorithms"), "algorithm=mine"]
    trap = f"2 0 {kill('SIGTERM')}"
    _, _, run = stopped(capsys, monkeypatch, store, name, trap, *extra, "baselines={}")
    resume(run.info.run_id, [store])
    _, out, _ = command(capsys, "run", *trapped(), store, *extra, "baselines={}", "--json")
    uri = uri_of(store)
    assert_same(weights(run.info.run_id, uri), weights(json.loads(out)["run_id"], uri))


def test_nan_ends_the_run_with_advice(store, name):
    source = {"optimizer": "sgd", "learning_rate": 1e30, "objective": "standard"}
    config = small(experiment=name, data={"kind": "regression"}, algorithm={"source": source})
    with pytest.raises(FloatingPointError, match=r"stage 'source' became .* learning_rate"):
        robust_transfer.run(config, [store])
    assert runs_of(uri_of(store), name)[0].info.status == "FAILED"


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="there is no /dev/full")
def test_a_full_disk_names_the_file_and_spares_the_last_checkpoint(
    capsys, monkeypatch, store, name, undisturbed
):
    _, _, run = stopped(capsys, monkeypatch, store, name, f"{IN_SOURCE} 0 {kill('SIGTERM')}")
    file = Store(uri_of(store)).work / run.info.run_id / "checkpoints/pretrain.source.safetensors"
    Path(f"{file}.partial").symlink_to("/dev/full")
    code, _, err = command(capsys, "run", "--resume", run.info.run_id, store)
    assert code == 1 and f"{file}: No space left on device" in err and "Traceback" not in err
    assert runs_of(uri_of(store), name)[0].info.status == "FAILED"
    assert read_checkpoint(file).steps == IN_SOURCE
    assert_resumes(capsys, store, name, undisturbed)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_kills_at_random_moments_lose_nothing():
    command = [sys.executable, ROOT / "benchmarks" / "kills.py", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "3 of 3 kills" in done.stdout, done.stdout + done.stderr
