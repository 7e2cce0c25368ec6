"""Stage 2 on a frozen network, against CVXPY and the evaluation."""

from dataclasses import replace
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch import nn

import robust_transfer
from robust_transfer.contracts import Task
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.nn import MultiTask
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Fitter, Ledger
from small import learn, small

EPS = 0.1


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 8), nn.ReLU())


def rows(kind, count=30):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    if kind == "regression":
        return Task("t", x, 3 + x[:, 0], None)
    classes = "ab" if kind == "binary" else "abc"
    return Task("t", x, x[:, : len(classes)].argmax(dim=1), tuple(classes))


def adapt(task, target, body=None, algorithm=None, **changes):
    """The model, and the ledger of its fit."""
    loss = "squared" if task.classes is None else "logistic"
    algorithm = {"target": {"objective": "certified", **target}, **(algorithm or {})}
    job = prepare(small(**{"loss": loss, "threat": {"eps": EPS}, **changes}, algorithm=algorithm))
    fit = Fitter(job.setup, job.registry, 0, "adapt")
    transferred = MultiTask(body or network(), [task], job.setup.head)
    return job.config.algorithm.adapt(transferred, task, fit), fit.ledger


@torch.no_grad()
def boxes(task, eps):
    lower, upper = task.x - eps, task.x + eps
    for layer in network()[::2]:
        centre, radius = layer((lower + upper) / 2), (upper - lower) / 2 @ layer.weight.abs().T
        lower, upper = (centre - radius).relu(), (centre + radius).relu()
    centre, radius = ((lower + upper) / 2).numpy(), ((upper - lower) / 2).numpy()
    return np.c_[centre, np.ones(len(task))], np.c_[radius, np.zeros(len(task))]


def certified_losses(task, w, eps=EPS):
    (centre, radius), y = boxes(task, eps), task.y.numpy()
    if task.kind == "regression":
        return cp.square(cp.abs(centre @ w[0] - y) + radius @ cp.abs(w[0]))
    if task.kind == "binary":
        return cp.logistic(radius @ cp.abs(w[0]) - cp.multiply(2 * y - 1, centre @ w[0]))
    gaps = (w - np.ones((3, 1)) @ w[label : label + 1] for label in y)
    worst = [gap @ c + cp.abs(gap) @ r for gap, c, r in zip(gaps, centre, radius, strict=True)]
    return cp.log_sum_exp(cp.vstack(worst), axis=1)


def weights(model):
    return torch.cat([model[1].weight, model[1].bias[:, None]], dim=1).detach().double().numpy()


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize(("limit", "clean"), [(None, 0.0), (0.5, 0.3)])
def test_the_certified_head_is_the_minimiser(kind, limit, clean):
    task = rows(kind, 18)
    model, ledger = adapt(task, {"lam": 0.003, "clean_weight": clean}, head={"norm_limit": limit})
    w = cp.Variable((task.outputs, 9))
    losses = (1 - clean) * certified_losses(task, w) + clean * certified_losses(task, w, 0.0)
    objective = cp.sum(losses) / len(task) + 0.003 * cp.sum_squares(w)
    within = [cp.norm(w, "fro") <= limit] if limit else []
    optimum = cp.Problem(cp.Minimize(objective), within).solve()
    w.value = weights(model)
    assert ledger.facts["solver"] == "convex" and not ledger.warnings
    assert objective.value == pytest.approx(optimum, abs=1.1e-4)
    assert ledger.fits["adapt/target"].objective == pytest.approx(objective.value, abs=1e-5)
    assert np.linalg.norm(w.value) <= (limit or np.inf) * (1 + 1e-6)


def test_cross_validation_scores_each_row_under_a_head_that_never_saw_it():
    task, lams = rows("regression", 8), [1.0, 0.01]
    _, ledger = adapt(task, {"lam": "cv"}, algorithm={"folds": 8, "lam_grid": lams})
    expected = []
    for lam in lams:
        held = []
        for row in range(8):
            w, out = cp.Variable((1, 9)), torch.arange(8) == row
            loss = cp.sum(certified_losses(task.select(~out), w)) / 7
            cp.Problem(cp.Minimize(loss + lam * cp.sum_squares(w))).solve()
            held.append(certified_losses(task.select(out), w).value)
        expected.append(np.mean(held))
    found = [entry["loss"] for entry in ledger.facts["cross_validation"]]
    assert found == pytest.approx(expected, rel=0.02)
    assert (ledger.facts["lam"], ledger.facts["lam_chosen_by"]) == (lams[np.argmin(expected)], "cv")


def test_by_default_noise_gets_a_stronger_penalty_than_signal():
    signal = rows("binary", 100)
    orders = (torch.randperm(100, generator=torch.Generator().manual_seed(s)) for s in range(5))
    tasks = [signal, *(replace(signal, y=order % 2) for order in orders)]
    chosen = [adapt(task, {}, threat={"eps": 0.01})[1].facts["lam"] for task in tasks]
    assert chosen[0] <= 0.001 and np.median(chosen[1:]) >= 0.1  # some noise fits by chance


def test_a_rows_augmented_copies_are_trained_on_and_held_out_with_it():
    task = rows("binary", 12)
    same, shifted = (replace(task, augment=lambda x, _, by=by: x + by) for by in (0.0, 1.0))
    plain, copied = (adapt(each, {})[1].facts["cross_validation"] for each in (task, same))
    assert [e["loss"] for e in copied] == pytest.approx([e["loss"] for e in plain], abs=1e-3)
    by_hand = Task("t", torch.cat([task.x, *[task.x + 1] * 8]), task.y.repeat(9), task.classes)
    ours, theirs = (weights(adapt(each, {"lam": 0.01})[0]) for each in (shifted, by_hand))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def secretly_affine():
    """Its ReLU never acts, so the worst case is at a corner, but only attacks can find that out."""
    body = network()[:2]
    body[0].bias.data += 4
    return body.append(nn.Linear(10, 8))


def corner_losses(task, w):
    """Each row's largest loss over all 64 corners of its box."""
    corners = EPS * torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 6)
    losses = []
    for x, y in zip(task.x, task.y.tolist(), strict=True):
        outputs = np.c_[secretly_affine()(x + corners).detach().numpy(), np.ones(64)] @ w.T
        if task.kind == "multiclass":
            losses.append(cp.max(cp.log_sum_exp(outputs, axis=1) - outputs[:, y]))
        elif task.kind == "binary":
            losses.append(cp.logistic(cp.max((1 - 2 * y) * outputs)))
        else:
            losses.append(cp.square(cp.max(cp.abs(outputs - y))))
    return cp.hstack(losses)


ADVERSARIAL = {"threat": {"eps": EPS}, "attack": {"steps": 10}}


@pytest.mark.parametrize(
    ("kind", "limit"),
    [("binary", None), ("binary", 1.0), ("multiclass", None), ("regression", 1.0)],
)
def test_the_bank_reaches_the_optimum_of_the_exact_robust_loss(kind, limit):
    task, target = rows(kind, 10), {"objective": "adversarial", "lam": 0.003}
    model, ledger = adapt(
        task, target, secretly_affine(), head={"norm_limit": limit}, **ADVERSARIAL
    )
    w = cp.Variable((task.outputs, 9))
    objective = cp.sum(corner_losses(task, w)) / len(task) + 0.003 * cp.sum_squares(w)
    problem = cp.Problem(cp.Minimize(objective), [cp.norm(w, "fro") <= (limit or 99)])
    optimum = problem.solve("SCS" if kind == "binary" else "CLARABEL")  # each fails on the other
    w.value = weights(model)
    assert ledger.facts["solver"] == "bank" and not ledger.warnings
    assert objective.value == pytest.approx(optimum, rel=0.015)
    assert ledger.fits["adapt/target"].objective == pytest.approx(objective.value, rel=0.005)
    assert np.linalg.norm(w.value) <= (limit or np.inf) * (1 + 1e-6)


def test_the_bank_cross_validates_to_near_the_exact_figure():
    task, settings = rows("binary", 24), {"folds": 3, "lam_grid": [0.1, 0.001]}
    first, _, last = secretly_affine()
    found = [
        adapt(task, {"objective": "adversarial", "lam": "cv"}, body, settings, **ADVERSARIAL)[1]
        for body in (secretly_affine(), nn.Sequential(first, last))
    ]
    assert [ledger.facts["solver"] for ledger in found] == ["bank", "convex"]
    banked, exact = ([e["loss"] for e in ledger.facts["cross_validation"]] for ledger in found)
    assert banked == pytest.approx(exact, rel=0.1)


def test_the_bank_learns_labels_of_any_size():
    task = rows("regression")
    task = replace(task, y=300_000 + 50_000 * task.x[:, 0])
    target, free = {"objective": "adversarial", "lam": 1e-6}, {"free_bias": True}
    _, ledger = adapt(task, target, secretly_affine(), head=free, threat={"eps": 0.01})
    assert ledger.fits["adapt/target"].objective ** 0.5 < 2000


@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("certified", {"loss": "sigmoid"}),
        ("certified", {"algorithm": {"solver": "gradient"}}),
        ("adversarial", {"regularizer": "l1"}),
        ("trades", {}),
    ],
)
def test_gradient_steps_take_over_and_keep_a_given_penalty(objective, changes):
    _, ledger = adapt(rows("binary"), {"objective": objective, "epochs": 4, "lam": 0.02}, **changes)
    assert ledger.fits["adapt/target"].steps == 4
    facts = [ledger.facts[key] for key in ("solver", "lam", "lam_chosen_by")]
    assert facts == ["gradient", 0.02, "fixed"]


@pytest.mark.parametrize(
    ("objective", "solver", "used"),
    [
        ("certified", "auto", "convex"),
        ("adversarial", "auto", "bank"),
        ("certified", "gradient", "gradient"),
    ],
)
def test_every_solver_cross_validates_and_extends_the_default_grid(objective, solver, used):
    """Large features that say nothing of the labels need a far stronger penalty."""
    body = nn.Sequential(network(), nn.Linear(8, 8))
    body[1].weight.data *= 1000
    task = rows("binary", 12)
    task = replace(task, x=task.x[:6].repeat(2, 1), y=torch.arange(12) // 6)
    target = {"objective": objective, "epochs": 20, "learning_rate": 0.002}
    settings = {"solver": solver, "folds": 2}
    facts = adapt(task, target, body, settings, threat={"eps": 1e-3})[1].facts
    assert (facts["solver"], facts["lam_chosen_by"]) == (used, "cv") and facts["lam"] >= 100
    own_grid = {**settings, "lam_grid": [0.1, 0.01]}
    facts = adapt(task, target, body, own_grid, threat={"eps": 1e-3})[1].facts
    assert [entry["lam"] for entry in facts["cross_validation"]] == [0.1, 0.01]


def test_a_single_row_gets_the_usual_penalty():
    facts = adapt(rows("regression", 1), {})[1].facts
    assert (facts["lam"], facts["lam_chosen_by"]) == (0.001, "fixed")


def test_folds_need_no_validation_rows():
    target = {"epochs": 2, "keep": "best", "patience": 1}
    config = small(data={"validation_size": 10}, algorithm={"target": target, "lam_grid": [0.1]})
    facts = learn(config)[0].ledger.facts
    assert (facts["solver"], facts["lam_chosen_by"]) == ("gradient", "cv")


@pytest.mark.parametrize("steps", [{}, {"optimizer": "sgd", "learning_rate": 0.5, "momentum": 0.7}])
def test_gradient_steps_cross_validate_to_the_solvers_figures(steps):
    task, target = rows("binary", 16), {"lam": "cv", "epochs": 60, **steps}
    found = [
        adapt(task, target, algorithm={"solver": solver, "folds": 2, "lam_grid": [0.1]})[1].facts
        for solver in ("auto", "gradient")
    ]
    exact, stepped = (facts["cross_validation"][0]["loss"] for facts in found)
    assert stepped == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("objective", ["certified", "adversarial"])
def test_a_solve_that_was_stopped_resumes_to_the_same_head(objective):
    def stop(path, stage, epoch, *_):
        if path == "adapt/target" and epoch == 2:
            raise RuntimeError("stopped")

    def learned(observer=None, folder=None):
        return Learner(job, World(checkpoint_seconds=0), Ledger(), observer, folder).learn()

    stages = {"source": {"objective": "standard"}, "target": {"objective": objective, "lam": 0.01}}
    job = prepare(small(representation={"name": "mlp", "features": 8}, algorithm=stages))
    with pytest.raises(RuntimeError, match="stopped"):
        learned(stop, Path())
    np.testing.assert_array_equal(weights(learned(folder=Path())), weights(learned()))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.target.lam=-1", "cannot be negative"),
        ("algorithm.target.lam=inf", "must be finite"),
        ("algorithm.target.epochs=0", "epochs must be positive"),
        ("algorithm.lam_grid=[]", "lam_grid is empty"),
        ("algorithm.lam_grid=[1,-1]", "not negative"),
        ("algorithm.folds=1", "at least 2"),
    ],
)
def test_bad_settings_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        prepare(small(), [override])


@pytest.mark.parametrize("objective", ["adversarial", "certified"])
@pytest.mark.parametrize("kind", ["binary", "multiclass"])
@pytest.mark.parametrize("balanced", [False, True])
def test_a_hopeless_threat_gives_a_constant_class_and_not_a_tie(objective, kind, balanced):
    task = rows(kind)
    task = replace(task, y=torch.arange(30) % len(task.classes)) if balanced else task
    model, _ = adapt(task, {"objective": objective, "lam": 0.01}, threat={"eps": 30})
    report = robust_transfer.evaluate(model, task.x, task.y, threat={"name": "linf", "eps": 0})
    assert report.clean_error <= 1 - task.y.bincount().min() / 30 + 1e-6
