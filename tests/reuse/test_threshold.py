"""Rare classes: the decision threshold, AUC and balanced error."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

import robust_transfer
from clinic import EPS, linear_config, trained, visits
from robust_transfer.contracts import Task
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.rare_classes import auc, rare_class_metrics
from robust_transfer.experiment.running.decision import cut_for_recall, decide, settle
from small import command, learn
from transfer import linear

NEW = visits(200, seed=1)


def test_everything_follows_the_threshold_but_the_probabilities(store, no_pictures, capsys):
    config = linear_config(visits(), decision={"threshold": 0.1}, bounds=["auto", "margin"])
    result, uri = robust_transfer.run(config, [store]), store.partition("=")[2]
    plain, test = trained(config, "decision=null"), prepare(config).tasks.test
    found = robust_transfer.predict(result.run_id, NEW, tracking_uri=uri)
    np.testing.assert_allclose(found.probability_1, plain.predict(NEW).probability_1, atol=1e-6)
    assert found.label.tolist() == (found.probability_1 > 0.1).tolist()
    assert found.probability_1.between(0.1, 0.5).any()

    slopes = torch.autograd.functional.jacobian(plain.model, test.x[:1]).flatten().abs()
    reach, cut = EPS * float(slopes @ torch.tensor(plain.threat.scale)), np.log(0.1 / 0.9)
    distance = np.abs(plain.outputs(plain.read(NEW).x)[:, 0] - cut)
    assert found.stable.tolist() == (distance > reach).tolist()
    y, clean = test.y.numpy(), plain.outputs(test.x)[:, 0]
    worst = clean - reach * (2 * y - 1)
    for level, scores in {"clean": clean, "attacked": worst, "certified": worst}.items():
        for name, expected in {
            "error": np.mean((scores > cut) != y),
            "balanced_error": 1 - balanced_accuracy_score(y, scores > cut),
            "auc": roc_auc_score(y, scores),
        }.items():
            assert result.metrics[f"target/test/{level}_{name}"] == pytest.approx(
                expected, abs=1e-3
            )
    (holdout,) = result.bounds
    assert "'margin' is left out" in result.warnings[-1]
    assert holdout["empirical"] == pytest.approx(np.mean((worst > cut) != y))

    words = ("evaluate", result.run_id, "decision.threshold=0.7", "--tracking-uri", uri)
    again = json.loads(command(capsys, *words, "--json")[1])
    assert again["metrics"]["target/test/clean_error"] == np.mean((clean > np.log(7 / 3)) != y)
    moved = robust_transfer.predict(again["run_id"], NEW, tracking_uri=uri)
    np.testing.assert_allclose(moved.probability_1, found.probability_1, atol=1e-6)
    assert moved.label.tolist() == (moved.probability_1 > 0.7).tolist()
    assert "'1' when its probability is above 0.7" in " ".join(command(capsys, *words)[1].split())


def test_the_first_class_may_be_the_positive_one():
    frame = visits().assign(ill=lambda rows: np.where(rows.ill, "fraud", "ok"))
    config = linear_config(frame, decision={"threshold": 0.15, "positive": "Fraud"})
    found = trained(config).predict(NEW)
    assert ((found.label == "fraud") == (found.probability_fraud > 0.15)).all()
    assert found.probability_fraud.between(0.15, 0.5).any()


@pytest.mark.parametrize("validation", [0, 300])
def test_a_recall_is_reached_on_new_rows_and_ignores_the_test_rows(validation):
    config = linear_config(visits(900), decision={"recall": 0.9})
    sizes = ["data.train_size=400", f"data.validation_size={validation}"]
    predictor, new = trained(config, *sizes), visits(4000, seed=5)
    recall = predictor.predict(new[new.ill == 1], certify=False).label.mean()
    assert 0.82 < recall < 0.99
    learner, model = learn(config, *sizes)
    learner.job = replace(learner.job, tasks=replace(learner.job.tasks, test=None))
    assert decide(learner, model)[1] == predictor.decision
    assert ("validation" in predictor.decision.chosen_on) == bool(validation)


def test_the_cut_reaches_its_recall_on_average():
    generator, is_positive = torch.Generator().manual_seed(0), torch.arange(40) < 12
    draws = torch.rand(2000, 40, generator=generator, dtype=torch.float64)
    recalls = [1 - cut_for_recall(scores, is_positive, 0.8) for scores in draws]
    assert 0.8 <= np.mean(recalls) < 0.88


def test_too_few_positive_rows_are_reported():
    learner, model = learn(linear_config(visits(80), decision={"recall": 0.99}))
    decide(learner, model)
    assert any("needs at least 99 rows" in warning for warning in learner.ledger.warnings)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("decision.threshold=1", "between 0 and 1"),
        ("decision={threshold: 0.2, recall: 0.9}", "either threshold or recall"),
        ("decision={recall: 0.9, positive: sick}", "no class 'sick'"),
        ("data.label_column=ward", "has 3 classes"),
    ],
)
def test_mistakes_are_found_before_training(override, message):
    config = linear_config(visits(), decision={"threshold": 0.3, "recall": None})
    config["decision"] = None if "decision" in override else config["decision"]
    with pytest.raises(robust_transfer.InputError, match=message):
        prepare(config, [override])


def test_auc_counts_ties_as_scikit_learn_does():
    scores, y = torch.tensor([0.0, 1, 1, 2, 2, 3]), torch.tensor([0, 1, 0, 0, 1, 1])
    assert auc(scores[y == 1], scores[y == 0]) == pytest.approx(roc_auc_score(y, scores))


@pytest.mark.parametrize("seed", range(3))
def test_a_networks_certified_figures_bound_those_of_brute_force(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1)).requires_grad_(False)
    x = torch.randn(80, 2)
    model[2].bias -= model(x).quantile(0.8)
    y = (model(x)[:, 0] + 0.05 * torch.randn(80) > 0).long()
    threat = {"name": "linf", "eps": 0.1}
    report = robust_transfer.evaluate(model, x, y, threat=threat, attacks=["pgd"], loss="logistic")
    metrics = rare_class_metrics(report, Task("test", x, y, ("0", "1")), model)
    steps = itertools.product(np.linspace(-0.1, 0.1, 21, dtype="float32"), repeat=2)
    scores = torch.stack([model(x + torch.tensor(step))[:, 0] for step in steps])
    worst = scores.amin(dim=0).where(y == 1, scores.amax(dim=0))
    certified, attacked, clean = (
        metrics[f"target/test/{level}_auc"] for level in ("certified", "attacked", "clean")
    )
    assert 0.3 < certified <= roc_auc_score(y, worst) <= attacked + 0.01 < clean + 0.01
    truth = 1 - balanced_accuracy_score(y, worst > 0)
    assert truth - 1e-9 <= metrics["target/test/certified_balanced_error"] < truth + 0.2


@pytest.mark.parametrize(("split", "message"), [("validation", "no validation"), ("test", "two")])
def test_a_recall_without_positive_rows_is_refused_before_training(split, message):
    y, uses = [1, 0, 0, 0, 0, 0, 1, 0], ["train"] * 4 + [split] * 2 + ["test"] * 2
    data = {"name": "arrays", "x": np.arange(8.0)[:, None], "y": y, "split": uses}
    with pytest.raises(robust_transfer.InputError, match=message):
        prepare(linear_config(data, decision={"recall": 0.5}))


def test_a_recall_does_not_depend_on_the_scale_of_the_folds_logits():
    learner, model = learn(linear_config(visits(), decision={"recall": 0.8}))
    stretched = nn.Sequential(model, linear(np.array([[30.0, -4.0]])))
    same, other = (settle(learner.job, model, [], lambda *_, m=m: m) for m in (model, stretched))
    assert other.threshold == pytest.approx(same.threshold, abs=1e-4)
