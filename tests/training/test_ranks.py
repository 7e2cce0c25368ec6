"""Two real processes against one. The CUDA cases need two GPUs."""

import signal
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from robust_transfer.errors import Interrupted
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.progress import Progress
from robust_transfer.experiment.running.ranks import ranks, world_of
from robust_transfer.experiment.running.runner import execute
from robust_transfer.experiment.running.shards import assess_on_all
from robust_transfer.registry import discover
from robust_transfer.tracking.store import Store
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger
from small import command, plugin_file, small
from trouble import IN_SOURCE, assert_close, assert_same, kill, runs_of, trapped, uri_of, weights

pytestmark = pytest.mark.usefixtures("no_pictures")
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "momentum": 0.9, "epochs": 3, "batch_size": 15}
NETWORK = {"name": "mlp", "hidden": [8], "features": 4}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=TWO_GPUS)])
def pair(request):
    """Settings for two ranks, and one follower for all the tests."""
    trainer = {"accelerator": request.param, "devices": 2, "precision": "64-true"}
    with ranks(prepare(small(trainer=trainer))) as world:
        yield trainer, world.crew


def both(config, crew, plugins=()):
    """The learner and model of one process, then those of two, and the pieces of work shared."""
    job, before = prepare(config, plugins=plugins), crew._calls
    alone = Learner(job, world_of(job), Ledger())
    with ranks(job, crew) as world:
        together = Learner(job, world, Ledger())
        return alone, alone.learn(), together, together.learn(), crew._calls - before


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
        algorithm={"source": stage, "target": stage, "solver": "gradient"},
        trainer=pair[0],
    )
    alone, one, together, two, shared = both(config, pair[1])
    assert shared == 2 and len(together.transferred.heads) == 3
    for ours, theirs in ((two, one), (together.transferred, alone.transferred)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-9)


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
}


def config_of(name, **changes):
    auxiliary = {"auxiliary": "sources"} if name in HYPOTHESIS_TRANSFER else {}
    algorithm = {"name": name, **ALGORITHMS[name][0]}
    parts = {"data": {"sources": 1}, "representation": NETWORK, "algorithm": algorithm}
    return small(**parts, **auxiliary, **changes)


def test_no_algorithm_is_left_out():
    assert set(discover().names("algorithm")) == set(ALGORITHMS)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_learns_the_same_on_two_ranks(pair, name):
    _, one, together, two, shared = both(config_of(name, trainer=pair[0]), pair[1])
    assert shared == ALGORITHMS[name][1], together.ledger.warnings
    assert_close(two.state_dict(), one.state_dict())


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
        with suppress(Interrupted):
            model = Learner(job, World(), Ledger(), stop_once, Path("checkpoints")).learn()
    assert stopped == whole.ledger.fits.keys()
    assert_same(model.state_dict(), expected.state_dict())


def test_each_of_101_rows_counts_once(pair):
    config = small(
        data=uneven_data(),
        threat={"eps": 0.2},
        representation={**NETWORK, "features": 8},
        algorithm={"name": "scratch", "target": {"epochs": 30, "learning_rate": 0.03}},
        evaluation={"attacks": ["pgd"], "certifiers": ["interval"]},
        trainer=pair[0],
    )
    job = prepare(config)
    model, before = Learner(job, world_of(job), Ledger()).learn(), pair[1]._calls
    with ranks(job, pair[1]) as world:
        arguments = (model.to(world.device), job.tasks.test, plan_of(job))
        one, two = assess(*arguments), assess_on_all(world, *arguments)
    assert pair[1]._calls == before + 1 and len(two.broken) == 101
    assert 0 < one.clean_error < one.attacked_error < one.certified_error < 1
    for name in ("clean_error", "attacked_error", "certified_error", "certifiers"):
        assert getattr(two, name) == getattr(one, name)
    for name in ("wrong", "broken", "certified", "outputs", "adversarial", "losses"):
        torch.testing.assert_close(getattr(two, name), getattr(one, name))
    assert two.metrics() == pytest.approx(one.metrics()) and two.bracket() == one.bracket()
    assert [replace(r, seconds=0) for r in two.attacks] == [
        replace(r, seconds=0) for r in one.attacks
    ]


SERIAL = """
def pretrain(self, sources, fit):
    model = torch.nn.Linear(6, 1)
    def step():
        with open("steps", "a") as file:
            file.write("x")
        model.weight.data *= 0.5
        return 1.0, False
    fit(SolverStage("solver", model, sources, step, 3))
    fit(Stage("serial", model, sources[:1], Training(epochs=1), sequential=True))
    fit(Stage("tiny", model, sources[:1], Training(epochs=1, batch_size=1)))
    return model

def adapt(self, transferred, target_train, fit):
    import copy
    model = copy.deepcopy(transferred)
    penalty = lambda: fit.setup.regularizer.value(model.weight).sum()
    fit(Stage("target", model, [target_train], Training(epochs=3, optimizer="sgd"), penalty))
    return model
"""


def test_serial_stages_run_once_and_a_plugins_closures_reach_the_other_rank(pair):
    plugin = plugin_file(SERIAL, "register_algorithms")
    _, one, _, two, shared = both(small(algorithm="mine", trainer=pair[0]), pair[1], [plugin])
    assert shared == 1 and Path("steps").read_text() == "xxx" * 2
    torch.testing.assert_close(two.state_dict(), one.state_dict(), rtol=0, atol=1e-9)


def test_nan_stops_every_rank_and_the_next_run_is_one_run_with_its_baseline(pair, store, tmp_path):
    wild = {**SGD, "learning_rate": 1e200, "objective": "standard"}
    job = prepare(small(data={"kind": "regression"}, algorithm={"source": wild}, trainer=pair[0]))
    with ranks(job, pair[1]) as world, pytest.raises(FloatingPointError, match="'source' became"):
        Learner(job, world, Ledger()).learn()

    config = small(
        experiment=tmp_path.name,
        representation=NETWORK,
        trainer={**pair[0], "precision": "bf16-mixed"},
        baselines={"scratch": {"algorithm": {"target": {"epochs": 3}}}},
    )
    before = pair[1]._calls
    result = execute(prepare(config), Store(uri_of(store)), Progress(), crew=pair[1])
    assert pair[1]._calls - before == 2 * (1 + 2)  # each run's network, and two evaluations
    runs = runs_of(uri_of(store), tmp_path.name)
    assert [run.info.run_id for run in runs] == [
        result.run_id,
        result.baselines["scratch"]["run_id"],
    ]
    assert {run.info.status for run in runs} == {"FINISHED"}


@pytest.mark.slow
def test_a_dead_rank_and_a_signal_end_the_run_and_it_resumes(capsys, monkeypatch, store, tmp_path):
    uri, settings = uri_of(store), [store, "trainer.devices=2", "trainer.accelerator=cpu"]
    assert command(capsys, "run", *trapped(), *settings, f"experiment={tmp_path.name}")[0] == 0
    monkeypatch.setenv("TRAP", f"{IN_SOURCE} 1 {kill('SIGKILL')}")
    code, _, err = command(capsys, "run", *trapped(), *settings, f"experiment={tmp_path.name}")
    assert code == 1 and "error: Rank 1 of 2 ended by SIGKILL" in err and "Traceback" not in err
    whole, _, broken = runs_of(uri, tmp_path.name)
    assert broken.info.status == "FAILED"

    monkeypatch.setenv("TRAP", f"{IN_SOURCE} 0 {kill('SIGTERM')}")
    assert command(capsys, "run", "--resume", broken.info.run_id, store)[0] == 143
    assert Store(uri).get(broken.info.run_id).info.status == "KILLED"
    monkeypatch.delenv("TRAP")
    assert command(capsys, "run", "--resume", broken.info.run_id, store)[0] == 0
    assert_same(weights(broken.info.run_id, uri), weights(whole.info.run_id, uri))


@pytest.mark.parametrize(
    ("trainer", "message"),
    [("{num_nodes: 2}", "needs torchrun"), ("{accelerator: gpu, devices: 99}", "needs 99 GPU(s)")],
)
def test_missing_hardware_is_refused_before_there_is_a_store(capsys, trainer, message):
    code, _, err = command(capsys, "run", *trapped(), f"trainer={trainer}")
    assert code == 2 and message in err and not Path("mlruns").exists()


PRECISION_SPY = """
def perturb(self, problem):
    x = problem.x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(problem.loss(x).sum(), x)
    with open("seen", "a") as file:
        print(x.dtype, gradient.dtype, torch.is_autocast_enabled(x.device.type), file=file)
    return problem.threat.project(problem.x, x + gradient.sign())
"""
ONE_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=ONE_GPU)])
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
