"""Whole runs on streamed rows: their figures, damaged files, signals and resuming."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl

import robust_transfer
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare.streamed import RANDOM
from robust_transfer.tracking.store import Store
from streamed import Noisy, config, folder, noisy_config

pytestmark = pytest.mark.usefixtures("no_pictures")


class Steps(pl.Callback):
    """Notes each step, and after one of them signals the run and its workers, as Slurm would."""

    def __init__(self, stop=None):
        self.stop = stop

    def on_train_batch_end(self, trainer, *_):
        STEPS.append(trainer.global_step)
        if trainer.global_step == self.stop:
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)


STEPS = []


def latest(store):
    opened = Store(store.partition("=")[2])
    experiments = [each.experiment_id for each in opened.client.search_experiments()]
    return opened.client.search_runs(experiments, order_by=["start_time DESC"])[0]


def figures(result):
    return {k: v for k, v in result.metrics.items() if k.startswith(("target/", "guarantee/"))}


def test_a_mended_file_resumes_to_the_run_in_memory(store, monkeypatch):
    # Sets of any real size are only sampled before training. This one must be too.
    monkeypatch.setattr("robust_transfer_plugins.datasets.pictures._SURVEYED", 4)
    settings = config({**folder(), "stream": True}, trainer={"workers": 2})
    settings["representation"]["normalize"], STEPS[:] = False, []
    held = robust_transfer.run(settings, [store, "data.stream=false"], callbacks=[Steps()])
    held_tags, steps = latest(store).data.tags, STEPS.copy()

    files = sorted(Path("images").glob("a/*/*"))
    sound, STEPS[:] = files[7].read_bytes(), []
    files[7].write_bytes(sound[:60])
    with pytest.raises(InputError, match=rf"^\S*{files[7]} cannot be read.*resumed\.$"):
        robust_transfer.run(settings, [store], callbacks=[Steps()])
    assert STEPS
    run = latest(store).info
    assert run.status == "FAILED"

    files[7].write_bytes(sound)
    result = robust_transfer.resume(run.run_id, [store], callbacks=[Steps()])
    assert steps == STEPS  # none was lost
    assert figures(result) == pytest.approx(figures(held))
    assert result.details["caveats"] == held.details["caveats"] == []
    assert [b["guaranteed"] for b in result.bounds] == [b["guaranteed"] for b in held.bounds]
    assert latest(store).data.tags["fingerprint.data"] == held_tags["fingerprint.data"]


def test_random_transforms_repeat_across_a_resume(store):
    settings = {**noisy_config(Noisy()), "trainer": {"workers": 2}}
    whole = robust_transfer.run(settings, [store], callbacks=[Steps()])
    assert RANDOM in whole.details["caveats"]
    assert not any(bound["guaranteed"] for bound in whole.bounds)

    with pytest.raises(SystemExit, match="143"):
        robust_transfer.run(settings, [store], callbacks=[Steps(stop=6)])
    run_id, STEPS[:] = latest(store).info.run_id, []
    with pytest.raises(InputError, match=r"objects=\{'data.dataset'"):
        robust_transfer.resume(run_id, [store], callbacks=[Steps()])
    objects = {"data.dataset": Noisy()}
    result = robust_transfer.resume(run_id, [store], callbacks=[Steps()], objects=objects)
    assert list(range(7, 13)) == STEPS
    assert figures(result) == figures(whole)


@pytest.mark.slow
def test_two_ranks_stream_the_run_of_one(store):
    settings = config({**folder(), "stream": True}, trainer={"workers": 1, "accelerator": "cpu"})
    one, two = (robust_transfer.run(settings, [store, f"trainer.devices={n}"]) for n in (1, 2))
    assert latest(store).data.tags["ranks.source"] == "2"
    for name in ("clean_loss", "certified_loss", "certified_error"):
        key = f"target/test/{name}"
        assert two.metrics[key] == pytest.approx(one.metrics[key], rel=1e-3)
