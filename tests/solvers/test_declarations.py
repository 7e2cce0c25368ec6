"""A plugin's solver follows from what it declares and computes, never from its type or name."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn

from copied import copy_out
from robust_transfer import InputError, PluginError
from robust_transfer.conformance.learning import check_loss, check_regularizer
from robust_transfer.contracts import Scoring, Task, Training, kinds_of
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.theory import bounds_of
from robust_transfer.registry import discover
from robust_transfer.solvers.declarations import (
    confirmed_constants,
    confirmed_convexity,
    is_exact_on_linear,
)
from robust_transfer.solvers.heads import Penalty, head_solver
from robust_transfer.training.fitter import Fitter
from robust_transfer_plugins.attacks.gradient import PGD
from robust_transfer_plugins.attacks.linear import ExactLinear
from robust_transfer_plugins.attacks.region import norm_of
from robust_transfer_plugins.losses.margin import Logistic
from robust_transfer_plugins.losses.residual import Squared
from robust_transfer_plugins.regularizers.norms import L1, SquaredL2
from robust_transfer_plugins.threats.balls import L2
from small import ROOT, learn, small

PARTS = [(e.kind, e.name) for e in discover().entries if e.kind in ("loss", "regularizer")]
LOSSES = [name for kind, name in PARTS if kind == "loss"]


def findings(kind, name, plugins=()):
    config = small(
        data={"train_size": 16, "test_size": 20},
        algorithm={"source": {"epochs": 1}, "target": {"epochs": 2}, "lam_grid": [0.1, 0.01]},
        bounds=["mtrl_theorem_2", "margin"],
    )
    learner, model = learn({**config, kind: name}, plugins=plugins)
    values = [(r["name"], r["theoretical"]) for r in bounds_of(learner, model)[0]]
    return learner.ledger.facts, [w.tolist() for w in model.parameters()], values


QUICK = ("logistic", "elastic_net")


@pytest.mark.parametrize(
    ("kind", "name"),
    [pytest.param(*p, marks=[] if p[1] in QUICK else pytest.mark.slow) for p in PARTS],
)
def test_a_copy_under_another_name_gets_the_same_figures_and_bounds(kind, name):
    file, renamed = copy_out(kind, name)
    original = findings(kind, name)
    assert original[0]["solver"] == ("gradient" if name in ("ramp", "sigmoid") else "convex")
    assert any(value is not None for _, value in original[2])
    assert findings(kind, renamed, [file]) == original


def fitted(objective, task=None, body=None, **parts):
    """The solver's name and the head, with these parts in place of the usual ones."""
    torch.manual_seed(0)
    x = torch.randn(20, 6)
    task = task or Task("t", x, (x[:, 0] > 0).long(), ("a", "b"))
    job = prepare(small())
    fit = Fitter(replace(job.setup, **parts), job.registry, 0, "adapt")
    training = Training(objective, epochs=2 if body is None else 150, learning_rate=0.1)
    body = body or nn.Sequential(nn.Linear(6, 5), nn.ReLU())
    solver = head_solver(body, task, training, fit)
    return solver.name, solver.fit("target", Penalty(0.01), fit).weights.tolist()


@pytest.mark.parametrize(
    ("objective", "solver"), [("certified", "convex"), ("adversarial", "bank")]
)
def test_empty_subclasses_get_their_parents_solver_and_head(objective, solver):
    parents = {"loss": Logistic, "regularizer": SquaredL2, "attack": PGD}
    ours = {key: type("Mine", (parent,), {})() for key, parent in parents.items()}
    ours["threat"] = type("Mine", (L2,), {})(0.1)
    theirs = {key: parent() for key, parent in parents.items()} | {"threat": L2(0.1)}
    found = fitted(objective, **ours)
    assert found == fitted(objective, **theirs) and found[0] == solver


def changed(parent, change):
    def value(self, *given):
        return change(parent.value(self, *given))

    return type("Mine", (parent,), {"value": value})()


@pytest.mark.parametrize("change", [lambda v: 1.01 * v, lambda v: v.clamp(max=50), torch.square])
def test_a_subclass_with_its_own_value_is_not_solved_as_its_parent(change):
    assert fitted("certified", loss=changed(Logistic, change))[0] == "gradient"
    for objective in ("certified", "adversarial"):
        assert fitted(objective, regularizer=changed(SquaredL2, change))[0] == "gradient"


def test_the_bank_refuses_a_subclass_that_is_no_longer_convex():
    assert fitted("adversarial", loss=changed(Logistic, torch.tanh))[0] == "gradient"


def test_the_certified_objective_minimises_a_subclasss_own_loss():
    class Lopsided(Squared):
        def value(self, scores, kind):
            return (scores.square() * (1 + 9 * (scores > 0)))[:, 0]

    y = torch.linspace(-1, 1, 20)
    nothing = nn.Linear(6, 1)
    nn.init.zeros_(nothing.weight), nn.init.zeros_(nothing.bias)
    _, ((_, bias),) = fitted(
        "certified", Task("t", torch.zeros(20, 6), y, None), nothing, loss=Lopsided()
    )
    best = minimize_scalar(
        lambda b: float(Lopsided().value(b - y[:, None], "").mean()) + 0.01 * b * b
    )
    assert bias == pytest.approx(best.x, abs=0.02) and best.x < -0.4


def test_a_subclass_that_no_longer_decreases_is_certified_at_both_ends_or_not_at_all():
    class Smoothed(Logistic):
        def value(self, scores, kind):
            return 0.9 * super().value(scores, kind) + 0.1 * super().value(-scores, kind)

    between = torch.tensor([[2.0, -30.0]])  # a margin from 2 to 30
    assert Scoring("binary", Smoothed()).worst_losses(between) == pytest.approx([3.0])
    assert Scoring("binary", changed(Logistic, torch.cos)).worst_losses(between) is None


@pytest.mark.parametrize("name", LOSSES)
def test_true_constants_are_kept(name):
    loss = discover().find("loss", name)()
    for kind in kinds_of(loss):
        for reach in (0.0, 1e-6, 0.3, 7.0, math.inf):
            given = (reach, kind, 4 if kind == "multiclass" else 1)
            assert confirmed_constants(loss, *given) == loss.constants(*given)


@pytest.mark.parametrize(("kind", "outputs"), [("binary", 1), ("multiclass", 3)])
def test_inherited_constants_that_are_false_are_dropped(kind, outputs):
    found = confirmed_constants(changed(Logistic, lambda v: 3 * v), 5.0, kind, outputs)
    assert (found.lipschitz, found.smoothness, found.bound) == (None, None, None)
    assert found.convex and found.decreasing


def test_a_regularizers_inherited_modulus_and_proximal_map_are_checked():
    halved, same = changed(SquaredL2, lambda v: v / 2), changed(SquaredL2, lambda v: v)
    assert (confirmed_convexity(halved), confirmed_convexity(same)) == (0, 2)
    job = prepare(small(algorithm="psat", representation="identity"))
    given = (job.tasks.sources, job.tasks.train)
    job.config.algorithm.check(*given, replace(job.setup, regularizer=same))
    with pytest.raises(InputError, match="`proximal` of its own"):
        job.config.algorithm.check(*given, replace(job.setup, regularizer=halved))


def test_an_outside_attack_gets_the_bank_and_is_the_attack_that_runs():
    class Idle(PGD):
        def perturb(self, problem):
            return problem.x

    @dataclass
    class Outside:
        def perturb(self, problem):
            return problem.x

    name, head = fitted("adversarial", attack=Outside(), threat=L2(0.5))
    assert name == "bank" and fitted("adversarial", attack=Idle(), threat=L2(0.5)) == (name, head)
    clean, robust = fitted("standard")[1], fitted("adversarial", threat=L2(0.5))[1]
    assert math.dist(*head, *clean) < math.dist(*robust, *clean) / 2


def test_the_bank_checks_an_attacks_answer():
    class Cheat:
        def perturb(self, problem):
            return problem.x + 1

    with pytest.raises(PluginError, match="left the threat set"):
        fitted("adversarial", attack=Cheat())


def test_a_subclass_keeps_an_ability_until_it_replaces_the_method_behind_it():
    assert is_exact_on_linear(type("Mine", (ExactLinear,), {})())
    assert not is_exact_on_linear(type("Mine", (ExactLinear,), {"perturb": lambda *_: None})())
    assert norm_of(type("Mine", (L2,), {"project": lambda *_: None})(0.1)) is None


def test_plugins_check_refuses_a_false_declaration():
    class Halved(Logistic):
        def value(self, scores, kind):
            return super().value(scores, kind) / 2

    class Mislabelled(L1):
        l1_ratio, value, proximal = 0.0, L1().value, L1().proximal
        strong_convexity = 0.0

    with pytest.raises(Exception, match="differs from its formula 'logistic'"):
        check_loss(Halved(), discover())
    with pytest.raises(Exception, match="differs from what l1_ratio says"):
        check_regularizer(Mislabelled(), discover())


def test_the_example_in_the_docs_runs():
    page = (ROOT / "docs" / "solvers.md").read_text(encoding="utf-8")
    file = Path("near_sources.py")
    file.write_text(page.split("```python")[1].split("```")[0], encoding="utf-8")
    config = small(algorithm={"name": "near_sources", "source": {"epochs": 3}})
    learner, model = learn(config, plugins=[file])
    train = learner.job.tasks.train
    assert learner.ledger.facts["solver"] == "convex"
    assert ((model(train.x)[:, 0] > 0) == train.y).float().mean() > 0.5
