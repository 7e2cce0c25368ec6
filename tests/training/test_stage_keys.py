"""A stage's keys, against loops written out with torch's own optimisers and schedulers."""

import copy
import signal

import pytest
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from robust_transfer import InputError
from robust_transfer.contracts import Stage, Task, Training
from robust_transfer.errors import Interrupted
from robust_transfer.experiment.prepare import prepare
from robust_transfer.training.callbacks.users import UserCallbacks
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Fitter
from robust_transfer.training.validation import ValidationRows
from small import small
from trouble import assert_same

ROWS = 48


@pytest.fixture(scope="module")
def job():
    return prepare(small(threat={"eps": 0.05}, attack={"random_start": True}))


def rows(seed):
    """The labels are noisy, so a network soon overfits."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(ROWS, 6, generator=generator)
    return Task("target", x, (x[:, 0] > torch.randn(ROWS, generator=generator)).long(), ("a", "b"))


TRAIN, VALIDATION = rows(0), rows(1)


def network(batch_norm=False):
    torch.manual_seed(0)
    extra = [nn.BatchNorm1d(32), nn.Dropout(0.1)] if batch_norm else []
    return nn.Sequential(nn.Linear(6, 32), *extra, nn.ReLU(), nn.Linear(32, 1))


def train(job, training, *callbacks, model=None, **settings):
    """Returns the model, the fit, and each epoch's figures."""
    model, curve = model or network(), {}
    fit = Fitter(
        *(job.setup, job.registry, 0, "adapt"),
        observer=lambda path, stage, epoch, epochs, figures: curve.update({epoch: dict(figures)}),
        validation=ValidationRows(VALIDATION, TRAIN),
        callbacks=UserCallbacks(callbacks) if callbacks else None,
        **settings,
    )
    fit(Stage("target", model, [TRAIN], training, order=torch.arange(ROWS)))
    return model, fit, curve


def loss_of(model, x, y):
    return nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y.float())


SGD = {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.01}
CASES = {
    "multistep": (
        {**SGD, "schedule": "multistep"},
        lambda weights: torch.optim.SGD(weights, 0.05, 0.9, weight_decay=0.01),
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [10, 15]),
    ),
    "one_cycle": (
        {"optimizer": "adamw", "weight_decay": 0.1, "schedule": "one_cycle"},
        lambda weights: torch.optim.AdamW(weights, weight_decay=0.1),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 20, cycle_momentum=False),
    ),
    "warmup": (
        {"schedule": "constant", "warmup": 0.25, "weight_decay": 0.1},
        lambda weights: torch.optim.Adam(weights, 0.05, weight_decay=0.1),
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1 / 5, total_iters=4),
    ),
}


@pytest.mark.parametrize(("keys", "optimizer_of", "scheduler_of"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_stage_is_torchs_loop(job, keys, optimizer_of, scheduler_of, accumulate):
    """With `accumulate: 3`, an epoch's four batches make a step of three and a step of one."""
    model, epochs = network(), 5 if accumulate == 1 else 10
    optimizer = optimizer_of(model.parameters())
    scheduler = scheduler_of(optimizer)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    for batch in torch.arange(ROWS).split(12 * accumulate) * epochs:
        optimizer.zero_grad()
        loss_of(model, TRAIN.x[batch], TRAIN.y[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
    common = {"batch_size": 12, "learning_rate": 0.05, "clip_norm": 0.5, "accumulate": accumulate}
    ours, fit, curve = train(job, Training("standard", epochs, ema=0.8, **common, **keys))
    torch.testing.assert_close(ours.state_dict(), average.module.state_dict(), rtol=0, atol=1e-4)
    assert fit.ledger.fits["adapt/target"].steps == 20
    expected = loss_of(ours, VALIDATION.x, VALIDATION.y).item()
    assert curve[epochs]["validation_clean_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("objective", ["adversarial", "certified"])
def test_validation_figures_are_the_closed_form_of_a_linear_model(job, objective):
    torch.manual_seed(0)
    model, fit, curve = train(job, Training(objective, 2, batch_size=20), model=nn.Linear(6, 1))
    weights = model.weight.detach()
    clean = (2 * VALIDATION.y - 1) * model(VALIDATION.x).detach()[:, 0]
    level = "attacked" if objective == "adversarial" else "certified"
    for name, margin in (("clean", clean), (level, clean - 0.05 * weights.abs().sum())):
        assert curve[2][f"validation_{name}_error"] == pytest.approx(
            int((margin <= 0).sum()) / ROWS
        )
        expected = nn.functional.softplus(-margin).mean().item()
        assert curve[2][f"validation_{name}_loss"] == pytest.approx(expected, rel=1e-5)
    assert not fit.validation.steered


class Snapshots(Callback):
    def __init__(self):
        self.weights = []

    def on_train_epoch_end(self, trainer, module):
        self.weights.append(copy.deepcopy(module.model.state_dict()))


def test_the_best_epoch_is_kept_and_patience_stops_after_it(job):
    common, seen = {"epochs": 30, "batch_size": 12, "learning_rate": 0.03}, Snapshots()
    _, _, curve = train(job, Training(**common), seen)
    scores = {
        e: (f["validation_attacked_error"], f["validation_attacked_loss"]) for e, f in curve.items()
    }

    def best_by(epoch):
        return min(range(1, epoch + 1), key=scores.get)

    stop = next(epoch for epoch in scores if epoch - best_by(epoch) == 3)
    model, fit, shorter = train(job, Training(**common, keep="best", patience=3))
    assert max(shorter) == stop < 30
    assert_same(model.state_dict(), seen.weights[best_by(stop) - 1])
    assert fit.ledger.facts == {"best_epoch_of_target": best_by(stop)} and fit.validation.steered


def test_validation_does_not_change_what_is_learnt(job):
    training, model = Training(epochs=3, batch_size=12), network(batch_norm=True)
    fit = Fitter(job.setup, job.registry, 0, "adapt")
    fit(Stage("target", model, [TRAIN], training, order=torch.arange(ROWS)))
    assert_same(model.state_dict(), train(job, training, model=network(True))[0].state_dict())


class Counts(Callback):
    """It has a state, and it can ask for a stop as a signal would."""

    def __init__(self, stop_at=None):
        self.stop_at, self.seen = stop_at, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append((trainer.current_epoch, batch_idx, trainer.global_step))
        if len(self.seen) == self.stop_at:
            signal.raise_signal(signal.SIGTERM)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize(
    ("precision", "stop_at"),
    [("32-true", 1), ("32-true", 9), ("32-true", 12), ("32-true", 24), ("16-mixed", 13)],
)
def test_a_stopped_stage_resumes_exactly(job, tmp_path, precision, stop_at):
    keys = {"ema": 0.7, "keep": "best", "patience": 9, "accumulate": 2, "warmup": 0.2, "ramp": 0.3}
    training = Training(epochs=6, batch_size=12, learning_rate=0.1, optimizer="adamw", **keys)

    def go(counts, folder):
        world = World(precision=precision)
        return train(job, training, counts, model=network(True), world=world, checkpoints=folder)

    whole, resumed = Counts(), Counts()
    model, fit, curve = go(whole, None)
    with pytest.raises(Interrupted):
        go(Counts(stop_at), tmp_path)
    again, refit, rest = go(resumed, tmp_path)
    assert_same(again.state_dict(), model.state_dict())
    assert refit.ledger.facts == fit.ledger.facts
    assert rest == {epoch: figures for epoch, figures in curve.items() if epoch > stop_at // 4}
    assert resumed.seen == (whole.seen if stop_at < 24 else [])


def test_float16_scales_the_loss_and_callbacks_see_true_gradients(job):
    class Norms(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.norm = module.model[0].weight.grad.norm().item()

    norms, types, training = [Norms(), Norms()], set(), Training("standard", epochs=1)
    half = network()
    half[0].register_forward_hook(lambda *call: types.add(call[2].dtype))
    train(job, training, norms[0], model=half, world=World(precision="16-mixed"))
    train(job, training, norms[1])
    assert torch.float16 in types and norms[0].norm == pytest.approx(norms[1].norm, rel=0.01)


def test_rows_that_the_algorithm_made_are_not_validated(job):
    fit = Fitter(job.setup, job.registry, 0, "adapt", validation=ValidationRows(VALIDATION, TRAIN))
    training = Training(epochs=1, keep="best")
    fit(Stage("half", network(), [TRAIN.select(slice(24))], training))
    scaled = Task("target", 2 * TRAIN.x, TRAIN.y, TRAIN.classes)
    with pytest.raises(InputError, match="the stage 'scaled' has none"):
        fit(Stage("scaled", network(), [scaled], training))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("keep=best", "need validation rows. Set data.validation_size"),
        ("warmup=5", "shares of the steps"),
        ("ema=1", "ema is a decay below 1"),
        ("accumulate=0", "accumulate must be positive"),
    ],
)
def test_a_bad_key_is_refused_before_training(setting, message):
    with pytest.raises(InputError, match=message):
        prepare(small(), [f"algorithm.target.{setting}"])


@pytest.mark.parametrize(
    ("attack", "expected"),
    [("{name: pgd}", True), ("{steps: 1}", False), ("{random_start: false}", False)],
)
def test_pgd_starts_at_random_in_training_only(attack, expected):
    config = prepare(small(), [f"attack={attack}", "evaluation.attacks=pgd"]).config
    assert config.attack.random_start == expected
    assert not config.evaluation.attacks[0].random_start
