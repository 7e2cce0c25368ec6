"""Lightning's own callbacks and users' ones, through whole runs."""

import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
)

import robust_transfer
from robust_transfer import InputError
from robust_transfer.experiment import resume
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.tracking.store import Store
from robust_transfer.training.callbacks.users import UserCallbacks
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger
from small import small
from trouble import runs_of, uri_of

pytestmark = pytest.mark.usefixtures("no_pictures")
TARGET = {"epochs": 6, "lam": 0.01, "batch_size": 16}
CONFIG = small(
    data={
        "name": "digits",
        "sources": 2,
        "source_size": 32,
        "train_size": 32,
        "validation_size": 20,
    },
    algorithm={"solver": "gradient", "source": {"epochs": 4}, "target": TARGET},
    evaluation={"attacks": ["fgsm"], "certifiers": ["exact_linear"]},
)
SCRATCH = "baselines={scratch: {algorithm: {target: {epochs: 6}}}}"


def history(store, run_id, key):
    points = Store(uri_of(store)).client.get_metric_history(run_id, key)
    return dict(sorted((point.step, point.value) for point in points))


def steps_with(*callbacks, overrides=()):
    learner = Learner(prepare(CONFIG, overrides), World(), Ledger())
    learner.callbacks = UserCallbacks(callbacks)
    learner.learn()
    return [fitted.steps for fitted in learner.ledger.fits.values()]


class Mine(Callback):
    def __init__(self):
        self.batches, self.steps, self.errors = [], 0, []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append((module.stage.name, len(batch.x)))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps += 1

    def on_validation_epoch_end(self, trainer, module):
        self.errors.append(float(trainer.callback_metrics["val_error"]))
        module.log("accuracy", 1 - self.errors[-1])


def test_callbacks_watch_every_stage_and_log_to_the_run(store):
    mine, saver = Mine(), ModelCheckpoint("kept", monitor="val_loss")
    callbacks = [mine, saver, LearningRateMonitor()]
    overrides = [store, SCRATCH, "evaluation.bounds_every=3"]
    result = robust_transfer.run(CONFIG, overrides, callbacks=callbacks)
    assert mine.batches == [("source", 32)] * 4 + [("target", 16)] * 12 and mine.steps == 16
    errors = history(store, result.run_id, "curves/target/validation_attacked_error")
    assert list(errors.values()) == pytest.approx(mine.errors) and list(errors) == [*range(1, 7)]
    accuracies = history(store, result.run_id, "curves/target/accuracy").values()
    assert [1 - each for each in accuracies] == pytest.approx(mine.errors)
    cosine = 0.003 * (1 + torch.cos(torch.pi * torch.arange(4) / 4)) / 2
    rates = history(store, result.run_id, "curves/source/lr-Adam")
    assert list(rates.values()) == pytest.approx(cosine.tolist())
    assert history(store, result.baselines["scratch"]["run_id"], "curves/target/lr-Adam")
    losses = history(store, result.run_id, "curves/target/validation_attacked_loss")
    assert saver.best_model_score.item() == pytest.approx(min(losses.values()))
    assert Path(saver.best_model_path).is_file()

    def holdout_steps(run):
        keys = (key for key in run.metrics if key.startswith("bound/holdout"))
        return {step for key in keys for step in history(store, run.run_id, key)}

    unwatched = robust_transfer.run(CONFIG, [store, "evaluation.bounds_every=3"])
    assert (holdout_steps(unwatched), holdout_steps(result)) == ({3, 6, 7}, {7})


def test_early_stopping_starts_afresh_in_each_stage_and_each_run():
    stopper = EarlyStopping("objective", min_delta=100, patience=2)
    assert steps_with(stopper) == steps_with(stopper) == [3, 6]
    stopper.patience = 1
    assert steps_with(stopper) == [2, 4]


def test_a_monitor_of_validation_figures_skips_stages_without_them():
    assert steps_with(EarlyStopping("val_loss", min_delta=100, patience=1)) == [4, 4]


def test_a_timer_gives_each_stage_its_own_time(monkeypatch):
    clock = [0.0]

    class Slow(Callback):
        def on_train_batch_start(self, *_):
            clock[0] += 1

    monkeypatch.setattr(
        "pytorch_lightning.callbacks.timer.time", type("time", (), {"monotonic": lambda: clock[0]})
    )
    assert steps_with(Slow(), Timer({"seconds": 3})) == [3, 3]


def test_weight_averaging_can_copy_the_module():
    assert steps_with(StochasticWeightAveraging(0.01, 2, device=None)) == [4, 12]


def test_folds_get_no_callbacks():
    mine = Mine()
    overrides = ["algorithm.target.lam=cv", "algorithm.lam_grid=[0.1]", "algorithm.folds=2"]
    assert sum(steps_with(mine, overrides=overrides)) == mine.steps == 16


def test_a_config_names_callbacks_and_one_that_never_ran_is_reported(store):
    callbacks = (
        "trainer.callbacks=[{name: EarlyStopping, monitor: objective, min_delta: 1e2, patience: 1},"
        " {class_path: pytorch_lightning.callbacks.ModelCheckpoint,"
        " init_args: {monitor: val_loss}}]"
    )
    result = robust_transfer.run(CONFIG, [store, callbacks, "algorithm.solver=auto"])
    assert list(history(store, result.run_id, "curves/source/objective")) == [1, 2]
    assert any("ModelCheckpoint never ran" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.callbacks=EarlyStoping"], "Did you mean 'EarlyStopping'"),
        (["trainer.callbacks=pathlib.Path"], "not a subclass of pytorch_lightning.Callback"),
        (["trainer.callbacks={name: Timer, length: 3}"], "trainer.callbacks.0: .*'length'"),
        (["trainer.callbacks={name: EarlyStopping, monitor: val_los}"], "Did you mean 'val_loss'"),
        (
            [
                "trainer.callbacks={name: EarlyStopping, monitor: val_loss}",
                "data.validation_size=0",
            ],
            "no validation rows",
        ),
    ],
)
def test_a_mistake_is_found_before_there_is_a_run(store, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        robust_transfer.run(CONFIG, [store, f"experiment={tmp_path.name}", *overrides])
    assert Store(uri_of(store)).client.get_experiment_by_name(tmp_path.name) is None


def test_a_resumed_run_needs_its_callbacks_and_restores_them(store, tmp_path):
    class Stop(Callback):
        armed = True

        def on_train_batch_start(self, trainer, module, *_):
            if Stop.armed and module.stage.name == "target" and trainer.global_step == 4:
                signal.raise_signal(signal.SIGTERM)

    def callbacks():
        return [Stop(), EarlyStopping("val_loss", min_delta=100, patience=3)]

    with pytest.raises(SystemExit):
        robust_transfer.run(CONFIG, [store, f"experiment={tmp_path.name}"], callbacks=callbacks())
    run_id, Stop.armed = runs_of(uri_of(store), tmp_path.name)[0].info.run_id, False
    with pytest.raises(InputError, match=r"began with the callbacks \[Stop, EarlyStopping\]"):
        resume(run_id, [store])
    resume(run_id, [store], callbacks=callbacks())
    assert list(history(store, run_id, "curves/target/objective")) == [1, 2, 3, 4]


def test_a_callback_that_would_end_the_ramp_early_is_refused(store):
    with pytest.raises(InputError, match="Set the stage's `accumulate`"):
        robust_transfer.run(CONFIG, [store], callbacks=[GradientAccumulationScheduler({0: 4})])
