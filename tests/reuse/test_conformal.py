"""Robust conformal sets and intervals: coverage under the exact worst case, and their refusals."""

import csv
import io
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import robust_transfer
from clinic import EPS, linear_config, visits
from robust_transfer import InputError, RobustTransferClassifier, RobustTransferRegressor
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.calibration import store_calibration
from robust_transfer.experiment.results.findings import held_out_plan
from robust_transfer.experiment.reuse.conformal import Calibration
from robust_transfer.experiment.reuse.predictor import Predictor
from robust_transfer.experiment.running.saving import store_model
from robust_transfer.nn.affine import linear_layer
from small import command, learn, small

LINF = {"name": "linf", "eps": 0.3}
WEIGHTS = {
    "regression": torch.tensor([[1.0, -2.0]]),
    "binary": torch.tensor([[1.0, -2.0]]),
    "multiclass": torch.tensor([[1.0, -2.0], [0.0, 1.0], [-1.0, 0.5]]),
}
CORNERS = 0.3 * torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])


@pytest.mark.parametrize("kind", WEIGHTS)
def test_coverage_under_the_worst_change_is_exactly_that_of_the_rank(kind):
    """With 9 rows the coverage is 8 / 10. Another rank gives 0.7 or 0.9, and clean scores less."""
    torch.manual_seed(0)
    model, x = linear_layer(WEIGHTS[kind], torch.zeros(len(WEIGHTS[kind]))), torch.randn(20_000, 2)
    model.requires_grad_(False)
    noisy = model(x) + 9 * torch.randn(len(x), len(WEIGHTS[kind]))
    y, classes = {
        "regression": (model(x)[:, 0] + torch.randn(len(x)), None),
        "binary": ((noisy[:, 0] > 0).long(), ["a", "b"]),
        "multiclass": (noisy.argmax(1), ["a", "b", "c"]),
    }[kind]
    predictor = Predictor(model, {"classes": classes, "threat": LINF, "plugin_files": []})
    scores = predictor.scores(x[:18_000], y[:18_000]).view(-1, 9)
    covered = []
    for own, row, label in zip(scores, x[18_000:], y[18_000:], strict=True):
        outputs = model(row + CORNERS)  # a linear model's worst case lies at a corner
        if classes:
            covered.append(Calibration(own).sets(outputs, 0.75)[:, label].all())
        else:
            lower, upper = Calibration(own).intervals(outputs, 0.75).T
            covered.append(((lower <= label) & (label <= upper)).all())
    assert np.mean(covered) == pytest.approx(0.8, abs=0.03)


def test_the_quantile_and_its_limits():
    ranks = torch.arange(1.0, 100.0)
    assert [Calibration(ranks).quantile(level) for level in (0.07, 0.9, 0.901)] == [7, 90, 91]
    assert Calibration(ranks, doubtful_share=0.015).quantile(0.9) == 92
    assert Calibration(-ranks).quantile(0.9) == 0
    assert Calibration(ranks[:19]).quantile(0.95) == 19
    for scores, coverage, message in [
        (ranks[:18], 0.95, "at least 19 calibration rows, and there are 18"),
        (ranks, 90, "between 0 and 1"),
        (ranks.where(ranks < 80, torch.inf), 0.9, "20 of the 99"),
    ]:
        with pytest.raises(InputError, match=message):
            Calibration(scores).quantile(coverage)


def stored(*overrides):
    """A model's folder as a run leaves it, and the run's test rows."""
    learner, model = learn(linear_config(visits()), *overrides)
    store_model(Path("model"), job := learner.job, model)
    store_calibration(Path("model"), job, model, assess(model, job.tasks.test, held_out_plan(job)))
    return job.tasks.test


@pytest.mark.parametrize("regression", [False, True])
def test_a_run_is_calibrated_on_its_test_rows_worst_cases(regression, capsys):
    changes = ["data={label_column: age, kind: regression}", "evaluation.tolerance=5"]
    test = stored(*changes * regression, "threat.fixed=[]")
    model, x = robust_transfer.load("model").requires_grad_(False), test.x
    reach = EPS * (model(torch.eye(x.shape[1])) - model(0 * x[:1])).abs().sum()
    outputs = model(x)[:, 0]
    worst = reach + ((outputs - test.y).abs() if regression else (1 - 2 * test.y) * outputs)
    quantile = float(worst.sort().values[int(np.ceil(0.9 * (len(x) + 1))) - 1])
    table = robust_transfer.predict("model", x, certify=False, coverage=0.9)
    if regression:
        for half in (
            table.conformal_upper - table.prediction,
            table.prediction - table.conformal_lower,
        ):
            assert half.tolist() == pytest.approx([quantile] * len(x), rel=1e-3)
        return
    expected = [[0, 1] if abs(z) <= quantile else [int(z > 0)] for z in outputs.tolist()]
    assert table.conformal_set.tolist() == expected and [0, 1] in expected and [0] in expected
    _, out, err = command(capsys, "predict", "model", "visits.csv", "--coverage", 0.9)
    cells = {row["conformal_set"] for row in csv.DictReader(io.StringIO(out))}
    assert '["0", "1"]' in cells and f"{len(x)} test rows" in err
    code, _, err = command(capsys, "predict", "model", "visits.csv", "--coverage", 0.999)
    assert code == 2 and "needs at least 999" in err


def test_a_model_without_calibration_says_why():
    x = stored().x
    stored("evaluation.certifiers=[]")  # the earlier scores must not stay
    with pytest.raises(InputError, match="a certifier that applies"):
        robust_transfer.predict("model", x, coverage=0.9)


def test_tight_calibration_lowers_a_networks_scores_but_not_below_an_attacks():
    job, scores = prepare(small(threat={"eps": 0.2}, data={"test_size": 20})), []
    torch.manual_seed(0)
    layers = (nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 1))
    model, test = nn.Sequential(*layers).requires_grad_(False), job.tasks.test
    report = assess(model, test, held_out_plan(job))
    for tight in (False, True):
        evaluation = replace(job.config.evaluation, tight_calibration=tight)
        asked = replace(job, config=replace(job.config, evaluation=evaluation))
        store_calibration(Path(), asked, model, report)
        scores.append(Calibration.read(Path()).scores)
    attacked = ((1 - 2 * test.y) * model(report.adversarial)[:, 0]).sort().values
    assert (attacked <= scores[1]).all() and scores[1][-1] < scores[0][-1]


def test_a_calibration_stored_in_format_1_still_loads():
    calibration = Calibration.read(Path(__file__).parent / "calibration1")
    assert calibration.quantile(0.5) == 3 and calibration.caveats == ("The rows are in order.",)


def test_the_estimators_cover_attacked_rows_and_refuse_rows_that_they_learnt_from():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(3100, 2)), columns=["a", "b"])
    y = (X.a + 0.5 * random.normal(size=len(X))).to_numpy()
    settings = {"threat": LINF, "algorithm": "linear"}
    regressor = RobustTransferRegressor(**settings).fit(X[:100], y[:100])
    with pytest.raises(InputError, match="need calibrate"):
        regressor.predict_interval(X)
    with pytest.raises(InputError, match="10 of the 30 calibration rows"):
        regressor.calibrate(X[90:120], y[90:120])
    regressor = pickle.loads(pickle.dumps(regressor.calibrate(X[100:1600], y[100:1600])))
    new, truth = X[1600:], y[1600:]
    ends = np.stack([regressor.predict_interval(new + corner) for corner in CORNERS.numpy()])
    covered = ((ends[..., 0] <= truth) & (truth <= ends[..., 1])).all(axis=0)
    assert covered.mean() == pytest.approx(0.9, abs=0.03)

    labels = np.array(["z", "y", "x"])[np.digitize(y, [-0.5, 0.5])]
    labels[100::25] = "unseen"
    classifier = RobustTransferClassifier(**settings).fit(X[:100], labels[:100])
    classifier.calibrate(X[100:1600], labels[100:1600])
    sets = np.stack([classifier.predict_set(new + corner) for corner in CORNERS.numpy()])
    covered = (sets.all(axis=0) & (labels[1600:, None] == classifier.classes_)).any(axis=1)
    assert covered.mean() == pytest.approx(0.9, abs=0.03)
