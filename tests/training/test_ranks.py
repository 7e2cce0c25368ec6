"""Two real processes against one. The CUDA cases need two GPUs."""

import signal
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from robust_transfer.evaluation import assess
from robust_transfer.evaluation.proofs import prove
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.lifecycle import interruptible
from robust_transfer.experiment.running.ranks import world_of
from robust_transfer.experiment.running.shards import assess_on_all
from robust_transfer.registry import discover
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger
from small import plugin_file, small
from trouble import assert_close, assert_same, runs_of, uri_of
from two_ranks import learned, placed, tracked_run

pytestmark = pytest.mark.usefixtures("no_pictures")
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "momentum": 0.9, "epochs": 3, "batch_size": 15}
NETWORK = {"name": "mlp", "hidden": [8], "features": 4}
ASSESS_PROVE = "robust_transfer.evaluation.assess.prove"
FIXED_START = {"random_start": False}


def on_both(pair, config, plugins=()):
    """What each rank learns. Rank 0's error is raised."""
    first, second = pair(lambda world: learned(prepare(config, plugins=plugins), world))
    if isinstance(first, BaseException):
        raise first
    return first, second


def like_one_process(pair, config, plugins=()):
    """Check that each rank ends with the weights of one process. Returns each stage's ranks."""
    job = prepare(config, plugins=plugins)
    expected = Learner(job, world_of(job), Ledger()).learn().state_dict()
    (warnings, ranks, first, _), (_, _, second, _) = on_both(pair, config, plugins)
    assert not [warning for warning in warnings if "one device" in warning or warning == "parted"]
    assert_close(first, expected)
    assert_same(second, first)
    return ranks


def uneven_data():
    """Sources of 2, 3 and 4 classes. The last is so small that most batches miss its head."""
    sizes, classes = {"a": 61, "b": 23, "c": 8, "target": 131}, {"b": 3, "c": 4}
    task = np.repeat(list(sizes), list(sizes.values()))
    y = np.concatenate([np.arange(rows) % classes.get(name, 2) for name, rows in sizes.items()])
    x = np.random.default_rng(0).normal(size=(len(y), 5)) + 0.7 * y[:, None]
    split = np.where(np.arange(len(y)) < len(y) - 101, "train", "test")
    np.savez("uneven.npz", x=x.astype("float32"), y=y, task=task, split=split)
    return {"name": "arrays", "path": "uneven.npz", "target_task": "target"}


@pytest.mark.parametrize(
    ("objective", "batch_norm"),
    [("adversarial", False), ("adversarial", True), ("certified", False), ("standard", True)],
)
def test_two_ranks_learn_the_weights_of_one(pair, objective, batch_norm):
    stage = {**SGD, "objective": objective}
    config = small(
        data=uneven_data(),
        representation={**NETWORK, "batch_norm": batch_norm},
        algorithm={"source": stage, "target": {**stage, "lam": 0.001}, "solver": "gradient"},
        attack=FIXED_START,
        trainer=pair.trainer,
    )
    assert like_one_process(pair, config) == {"source": 2, "target": 2}


def test_weight_perturbation_averaging_and_patience_learn_the_same_on_two_ranks(pair):
    keys = {"objective": "awp", "ema": 0.5, "keep": "best", "patience": 1, "accumulate": 2}
    config = small(
        data={"validation_size": 21},
        representation={**NETWORK, "batch_norm": True},
        algorithm={"name": "scratch", "target": {**SGD, **keys, "epochs": 6}},
        attack=FIXED_START,
        trainer=pair.trainer,
    )
    assert like_one_process(pair, config) == {"target": 2}


TUNING = {**SGD, "ramp": 0}
LEARNED = {"hypothesis": "two_layer", "width": 4, "beta": "learned", "target": TUNING}
HYPOTHESIS_TRANSFER = ("arerm", "auxiliary", "psat", "finetune")
ALGORITHMS = {  # the settings, and how many of the stages are shared among ranks
    "mtrl": ({"source": SGD, "target": {"lam": 0.1, "epochs": 3}}, 1),
    "prototypes": ({"source": {**SGD, "batch_size": 24}, "ways": 2, "target": {"epochs": 3}}, 1),
    "scratch": ({"target": {**SGD, "objective": "adversarial", "clean_weight": 0.3}}, 1),
    "arerm": ({"source": SGD, **LEARNED}, 2),
    "auxiliary": ({"source": SGD, "beta": "learned", "target": TUNING}, 2),
    "psat": ({"source": SGD}, 1),
    "finetune": ({"source": SGD, "method": "l2sp", "target": TUNING}, 2),
    "pacbayes": ({"source": SGD, "steps": 3, "prior_size": 10}, 1),
    "linear": ({}, 0),
    "distill": ({"teacher": "linear", "target": TUNING}, 1),
    "pooled": ({"steps": 5, "width": 4, "episodes": 2}, 0),
}


def config_of(name, **changes):
    auxiliary = {"auxiliary": "sources"} if name in HYPOTHESIS_TRANSFER else {}
    algorithm = {"name": name, **ALGORITHMS[name][0]}
    parts = {"data": {"sources": 1}, "representation": NETWORK, "algorithm": algorithm}
    config = small(**parts, **auxiliary, **changes, attack=FIXED_START)
    if name == "pooled":  # it builds its own features, for sources with the target's labels
        del config["representation"]
        config["algorithm"] = algorithm
    return config


def test_no_algorithm_is_left_out():
    assert set(discover().names("algorithm")) == set(ALGORITHMS)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_learns_the_same_on_two_ranks(pair, name):
    ranks = like_one_process(pair, config_of(name, trainer=pair.trainer))
    assert list(ranks.values()).count(2) == ALGORITHMS[name][1]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_goes_on_from_a_stop_in_each_stage(name):
    job = prepare(config_of(name))
    whole, stopped = Learner(job, World(), Ledger()), set()

    def stop_once(path, *_):
        if path not in stopped:
            stopped.add(path)
            signal.raise_signal(signal.SIGTERM)

    model, expected = None, whole.learn()
    while model is None:
        with suppress(SystemExit), interruptible():
            model = Learner(job, World(), Ledger(), stop_once, Path("checkpoints")).learn()
    assert stopped == whole.ledger.fits.keys()
    assert_same(model.state_dict(), expected.state_dict())


def test_each_of_101_rows_is_attacked_and_certified_once(pair):
    config = small(
        data=uneven_data(),
        threat={"eps": 0.2},
        representation={**NETWORK, "features": 8},
        algorithm={"name": "scratch", "target": {"epochs": 30, "learning_rate": 0.03}},
        evaluation={"attacks": [{"name": "pgd", **FIXED_START}], "certifiers": ["interval"]},
        trainer=pair.trainer,
    )
    job = prepare(config)
    model = Learner(job, world_of(job), Ledger()).learn()

    def evaluate(world):
        """Also the rows that this rank's certifiers were given."""
        with placed(job, world) as world, mock.patch(ASSESS_PROVE, wraps=prove) as spy:
            work = [(job.tasks.test, plan_of(job))]
            reports = assess_on_all(world, None if world.rank else model, work)
        return reports, sum(len(call.args[0].task) for call in spy.call_args_list)

    ([two], ours), (nothing, theirs) = pair(evaluate)
    one = assess(model.to(world_of(job).device), job.tasks.test, plan_of(job))
    assert (ours, theirs, len(two.broken), nothing) == (51, 50, 101, [])
    assert 0 < one.clean_error < one.attacked_error < one.certified_error < 1
    for name in ("clean_error", "attacked_error", "certified_error", "certifiers"):
        assert getattr(two, name) == getattr(one, name)
    for name in ("wrong", "broken", "certified", "outputs", "adversarial", "losses"):
        torch.testing.assert_close(getattr(two, name), getattr(one, name))
    assert two.metrics() == pytest.approx(one.metrics()) and two.bracket() == one.bracket()
    assert [replace(r, seconds=0) for r in two.attacks] == [
        replace(r, seconds=0) for r in one.attacks
    ]


ALGORITHM = """
def pretrain(self, sources, fit):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    model, self.notes[:] = torch.nn.Linear(6, 1), [0.1]
    task, plain = sources[:1], Training(epochs=1, optimizer="sgd", objective="standard")
{}
    return model

def adapt(self, transferred, target_train, fit):
    import copy
    model, weight = copy.deepcopy(transferred), self.notes[-1]
    penalty = lambda: weight * fit.setup.regularizer.value(model.weight).sum()
    fit(Stage("target", model, [target_train], Training(epochs=3, optimizer="sgd"), penalty))
    return model

notes = []
"""


def algorithm(pair, *lines):
    """A config and a plugin whose `pretrain` has these lines, and leaves a penalty's weight."""
    source = ALGORITHM.format("\n".join(f"    {line}" for line in lines))
    config = small(algorithm="mine", attack=FIXED_START, trainer=pair.trainer)
    return config, [plugin_file(source, "register_algorithms")]


def test_stages_that_cannot_be_shared_leave_every_rank_the_same_weights_and_state(pair):
    mine = algorithm(
        pair,
        "def step():",
        "    model.weight.data *= 0.5 + 1e-3 * rank  # as if it rounded in another way",
        "    self.notes.append(0.2)",
        "    return 1.0, False",
        "fit(SolverStage('solver', model, sources, step, 3))",
        "notes = self.notes",
        "penalty = lambda: (notes.append(notes[-1] + 0.1), model.weight.square().sum())[1]",
        "fit(Stage('stateful', model, task, plain, penalty, sequential=True))",
        "fit(Stage('tiny', model, task, Training(epochs=1, batch_size=1)))",
    )
    assert like_one_process(pair, *mine) == {"stateful": 1, "tiny": 1, "target": 2}


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("self.notes.append(0.1 + rank)", "'target' was trained on one device"),
        ("rank and fit.at('fold')(Stage('source', model, task, plain))", "parted"),
        ("rank or fit.at('fold')(Stage('source', model, task, plain))", "parted"),
    ],
    ids=["another penalty", "a fold more", "a fold fewer"],
)
def test_ranks_that_choose_differently_give_the_model_of_rank_zero(pair, line, warning):
    config, plugins = algorithm(pair, line)
    (warnings, ranks, model, _), _ = on_both(pair, config, plugins)
    job = prepare(config, plugins=plugins)
    assert_same(model, Learner(job, world_of(job), Ledger()).learn().state_dict())
    assert ranks == {"target": 1} and len(warnings) == 1 and warning in warnings[0]


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_a_callback_that_stops_one_rank_stops_both_at_that_step(pair, store, hook):
    def stop(self, trainer, *_):
        trainer.should_stop |= trainer.global_rank == 1 and trainer.global_step == self.last

    def work(world):
        hooks = {hook: stop, "on_train_end": lambda _, t, m: steps.append(t.global_step)}
        callback, steps = type("Stop", (pl.Callback,), hooks)(), []
        job = prepare(config)
        callback.last = -(-len(job.tasks.train) // 8) + (hook == "on_train_batch_end")
        tracked_run(job, world, uri, callbacks=[callback])
        return steps == [callback.last]

    target, uri = {**SGD, "epochs": 9, "batch_size": 8}, uri_of(store)
    config = small(
        representation=NETWORK,
        algorithm={"name": "scratch", "target": target},
        evaluation={"attacks": ["fgsm"], "certifiers": []},
        trainer=pair.trainer,
    )
    assert pair(work) == (True, True)


def test_nan_stops_every_rank(pair):
    wild = {**SGD, "learning_rate": 1e200, "objective": "standard"}
    config = small(data={"kind": "regression"}, algorithm={"source": wild}, trainer=pair.trainer)
    for error in pair(lambda world: learned(prepare(config), world)):
        assert isinstance(error, FloatingPointError) and "'source' became" in str(error)


def test_two_ranks_make_one_run_whose_baselines_may_fail_or_use_one_device(pair, store, tmp_path):
    def scratch(**target):
        return {"algorithm": {"name": "scratch", "target": {"epochs": 3, **target}}}

    wild = scratch(**{**SGD, "learning_rate": 1e30, "objective": "standard"})
    config = small(
        experiment=tmp_path.name,
        data={"kind": "regression"},
        representation=NETWORK,
        evaluation={"attacks": ["fgsm"], "certifiers": []},
        trainer={**pair.trainer, "precision": "bf16-mixed"},
        baselines={
            "wild": wild,
            "scratch": scratch(),
            "one": {**scratch(), "trainer": {"devices": 1}},
        },
    )
    uri = uri_of(store)
    first, second = pair(lambda world: tracked_run(prepare(config), world, uri))
    assert first.to_json() == second.to_json() and len(first.details["devices"]) == 2
    assert any("'wild' failed" in warning and "became" in warning for warning in first.warnings)
    assert first.metrics["time/throughput/source"] > 0
    runs = runs_of(uri, tmp_path.name)
    assert [run.info.status for run in runs] == ["FINISHED", "FAILED", "FINISHED", "FINISHED"]
    assert [run.data.tags.get("ranks.target") for run in runs[2:]] == ["2", "1"]
    assert runs[0].data.tags["ranks.source"] == "2"
    if pair.trainer["accelerator"] == "cpu":
        assert [run.data.tags["devices"] for run in runs[2:]] == ["2 × cpu", "1 × cpu"]


PRECISION_SPY = """
def perturb(self, problem):
    x = problem.x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(problem.loss(x).sum(), x)
    with open("seen", "a") as file:
        print(x.dtype, gradient.dtype, torch.is_autocast_enabled(x.device.type), file=file)
    return problem.threat.project(problem.x, x + gradient.sign())
"""


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_precision_keeps_perturbations_whole_and_trains_every_weight(accelerator):
    def source_model(precision, epochs):
        config = small(
            attack="mine",
            representation=NETWORK,
            algorithm={"source": {**SGD, "epochs": epochs}},
            trainer={"accelerator": accelerator, "precision": precision},
        )
        job = prepare(config, plugins=[plugin_file(PRECISION_SPY)])
        learner = Learner(job, world_of(job), Ledger())
        learner.pretrain()
        return dict(learner.transferred.named_parameters())

    mixed = source_model("bf16-mixed", 2)
    *steps, final_objective = Path("seen").read_text().splitlines()
    assert set(steps) == {"torch.float32 torch.float32 True"}
    assert final_objective == "torch.float32 torch.float32 False"
    full, early = source_model("32-true", 2), source_model("32-true", 1)
    for name, weight in mixed.items():
        assert weight.dtype == torch.float32
        assert 0 < (weight - full[name]).norm() < 0.5 * (early[name] - full[name]).norm()


class HostReads(TorchDispatchMode):
    """Counts the operations that make a GPU's host wait for it."""

    NAMES = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "unique", "is_nonzero")

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        masks = args[1] if name.startswith(("index.", "index_put")) else ()
        if any(part in name for part in self.NAMES) or any(
            mask is not None and mask.dtype == torch.bool for mask in masks
        ):
            self.counts[name] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_more_attack_steps_cost_no_more_host_synchronisation(norm, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # no shortcuts that only a CPU takes

    def reads(steps):
        config = small(
            threat={"name": norm, "eps": 0.02},
            representation=NETWORK,
            attack={"steps": steps, "random_start": True},
            algorithm={"source": {"epochs": 1}},
        )
        job = prepare(config)
        with HostReads() as mode:
            Learner(job, world_of(job), Ledger()).pretrain()
        return mode.counts

    assert reads(1) == reads(6) != Counter()
