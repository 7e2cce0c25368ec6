"""The default for tables, and the linear baselines that it has to beat."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch

from robust_transfer import solvers
from robust_transfer.contracts import Scoring, Task
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.theory import bounds_of
from robust_transfer_plugins.algorithms.pooling.network import Hidden, Rows, WorstCase
from robust_transfer_plugins.algorithms.pooling.ramps import Ramps
from robust_transfer_plugins.losses.margin import Logistic
from robust_transfer_plugins.losses.residual import Squared
from small import learn

QUICK = ("algorithm.steps=60", "algorithm.width=4", "algorithm.episodes=4")


def table(label, rows=400, sites=4, **data):
    """A config whose label is a function of two numeric columns and of the site, 0 the target."""
    random = np.random.default_rng(0)
    a, b, site = random.normal(size=rows), random.normal(size=rows), np.arange(rows) % sites
    frame = pd.DataFrame({"a": a, "b": 100 + 10 * b, "site": site, "y": label(a, b, site)})
    frame["colour"] = random.choice(["red", "blue"], rows)
    roles = {"label_column": "y", "task_column": "site", "target_task": 0, "train_size": 30}
    return {
        "data": {"name": "table", "frame": frame, **roles, **data},
        "threat": {"name": "linf", "eps": 0.1, "units": "std"},
    }


def sign(a, b, site):
    return a + b > 0


def outputs(config, *overrides):
    learner, model = learn({**config, "baselines": {}}, *overrides)
    test = learner.job.tasks.test
    return model(test.x).detach(), test.y


@pytest.mark.parametrize(
    ("override", "algorithm"),
    [
        ("seed=1", "pooled"),
        ("threat.name=l2", "pooled"),
        ("algorithm.target.class_weight=balanced", "pooled"),
        ("baselines.scratch=null", "pooled"),
        ("algorithm.source.epochs=2", "mtrl"),
        ("algorithm.solver=gradient", "mtrl"),
        ("algorithm.target.lam=0.1", "mtrl"),
        ("representation=identity", "mtrl"),
        ("baselines.scratch.algorithm.target.epochs=2", "mtrl"),
        ("loss=sigmoid", "mtrl"),
        ("data.augment.noise=0.1", "mtrl"),
    ],
)
def test_it_is_the_default_unless_the_config_needs_mtrl(override, algorithm):
    job = prepare(table(sign), [override, "threat.eps=0.1", "threat.units=std"])
    assert job.registry.name_of(job.config.algorithm) == algorithm
    if algorithm == "pooled":
        assert list(job.baselines) == ["target_linear", "pooled_linear"]


@pytest.mark.parametrize(
    ("override", "algorithm"), [("seed=1", "pooled"), ("algorithm.target.epochs=2", "scratch")]
)
def test_the_default_for_a_table_with_no_sources(override, algorithm):
    job = prepare(table(sign, sites=1), [override])
    assert job.registry.name_of(job.config.algorithm) == algorithm


def test_tasks_with_their_own_labels_get_mtrl_and_no_pooled_baseline():
    job = prepare(table(lambda a, b, site: [f"c{s}{v > 0}" for v, s in zip(a, site, strict=True)]))
    assert job.registry.name_of(job.config.algorithm) == "mtrl"
    assert list(job.baselines) == ["target_linear", "scratch"]


def test_the_threat_cannot_move_a_common_value():
    generator = torch.Generator().manual_seed(0)
    amount = torch.randn(300, generator=generator).exp() * (torch.arange(300) % 2)
    x = torch.stack([amount, torch.arange(300.0) % 5], dim=1)
    budgets = 0.1 * x.std(dim=0)
    ramps = Ramps.fitted(x, budgets)
    zeros = x[amount == 0]
    assert torch.equal(ramps.values(zeros - budgets), ramps.values(zeros + budgets))
    assert len(ramps.values(zeros).unique(dim=0)) == 5
    layers = ramps.module(torch.full((len(ramps),), 0.25))
    torch.testing.assert_close(layers(x), ramps.values(x) - 0.25, atol=1e-4, rtol=0)


@pytest.mark.parametrize("units", [0, 5])
@pytest.mark.parametrize(
    "scoring", [Scoring("binary", Logistic()), Scoring("regression", Squared())]
)
def test_the_training_loss_bounds_the_worst_case_and_is_exact_without_units(scoring, units):
    torch.manual_seed(0)
    centre, radius, head = torch.randn(50, 3), torch.rand(50, 3) / 2, torch.randn(1, 4 + units)
    y = torch.randn(50) if scoring.kind == "regression" else torch.arange(50) % 2
    hidden = Hidden(torch.randn(1, units, 3), torch.randn(1, units))
    worst = WorstCase(scoring, math.inf)
    bands = worst.bands(Rows(centre, radius, y, torch.ones(50)), hidden)
    bound = worst.losses(*worst.outputs(bands, head[None, None]), y).flatten()

    def loss(x):
        features = torch.cat(
            [x, (x @ hidden.weight[0].T + hidden.bias).relu(), torch.ones(50, 1)], 1
        )
        return scoring.losses(features @ head.T, y)

    grid = itertools.product([-1, -0.5, 0, 0.5, 1], repeat=3)
    found = torch.stack([loss(centre + radius * torch.tensor(p)) for p in grid]).amax(dim=0)
    assert (bound >= found - 1e-3).all()
    assert bound.mean() <= found.mean() * (1.5 if units else 1.0001)


def test_a_class_with_no_target_label_is_kept():
    config = table(lambda a, b, site: np.array(["low", "mid", "high"])[np.digitize(a, [-0.5, 0.5])])
    learner, _ = learn({**config, "baselines": {}}, *QUICK)
    train, test = learner.job.tasks.train, learner.job.tasks.test
    model = learner.refit(train.select((train.y != 0).nonzero()[:8, 0]), "without")
    assert (model(test.x[test.y == 0]).argmax(dim=1) == 0).float().mean() > 0.6


def test_a_regression_takes_its_curve_from_the_sources_and_its_level_from_the_target():
    config = table(lambda a, b, site: 1000 * (abs(a) + 0.2 * site + 5 * (site == 0)), rows=800)
    predicted, y = outputs(config, *QUICK)
    assert (predicted[:, 0] - y).square().mean().sqrt() < 0.4 * y.std()


def test_a_target_that_contradicts_the_sources_overrules_them():
    predicted, y = outputs(table(lambda a, b, site: (a > 0) ^ (site == 0)), *QUICK)
    assert ((predicted[:, 0] > 0) == y).float().mean() > 0.8


@pytest.mark.parametrize(
    ("data", "overrides"),
    [
        ({"sites": 2}, ["threat={name: l1, eps: 0.2}"]),
        ({"sites": 1}, []),
        ({"sites": 1, "rows": 12, "train_size": 2}, []),
        ({"sites": 3, "train_size": 1, "source_size": 2}, []),
        ({"train_size": 150, "rows": 800}, ["trainer.precision=64-true"]),
        ({}, ["threat.eps=0"]),
    ],
)
@pytest.mark.parametrize("label", [sign, lambda a, b, site: a + b])
def test_few_rows_and_few_sources(data, overrides, label):
    config = {**table(label, **data), "algorithm": "pooled", "baselines": {}}
    learner, model = learn(config, *QUICK, *overrides)
    test = learner.job.tasks.test
    predicted = model(test.x.to(next(model.parameters()))).detach()[:, 0]
    assert predicted.isfinite().all()
    if len(learner.job.tasks.train) >= 30:
        assert np.corrcoef(predicted, test.y)[0, 1] > 0.7


@pytest.mark.parametrize("rows", ["target", "pooled"])
def test_the_linear_baseline_reaches_the_convex_optimum(rows):
    config = table(lambda a, b, site: a + b + np.sin(50 * a) > 0)
    learner, _ = learn({**config, "algorithm": {"name": "linear", "rows": rows}})
    job, lam = learner.job, learner.ledger.facts["lam"]
    used: list[Task] = [job.tasks.train, *(job.tasks.sources if rows == "pooled" else ())]
    x, y = torch.cat([t.x for t in used]).double(), torch.cat([t.y for t in used])
    deviation = torch.cat([x.std(dim=0, correction=0)[:2], torch.ones(2)])
    radii = job.config.threat.ball(x).radii / deviation
    region = solvers.Region.boxes(((x - x.mean(dim=0)) / deviation)[None], radii)
    ridge = x.new_tensor([[lam] * 4 + [1e-9]])
    best = solvers.solve(solvers.Problem(region, y[None], "binary", "logistic", ridge)).objective
    assert learner.ledger.fits["adapt/target"].objective == pytest.approx(float(best), rel=0.01)


def test_a_fixed_penalty_gets_the_bounds_of_both_papers():
    config = {**table(sign), "baselines": {}, "evaluation": {"attacks": ["fgsm"]}}
    learner, model = learn(config, *QUICK, "algorithm.lam=0.5")
    records, warnings = bounds_of(learner, model)
    values = {record["name"]: record["theoretical"] for record in records}
    assert not warnings
    assert values["mtrl_theorem_3"] > 0
    assert values["htl_lemma_a3"] > 0
    assert learner.ledger.facts["suboptimality"] < 1e-4
