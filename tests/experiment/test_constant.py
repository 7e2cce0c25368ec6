import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error

from robust_transfer.contracts import Scoring, Task
from robust_transfer.experiment.results.constant import constant_metrics
from robust_transfer_plugins.losses.margin import Logistic
from robust_transfer_plugins.losses.residual import Absolute, Squared


def task(y, classes=None):
    return Task("t", torch.zeros(len(y), 1), torch.tensor(y), classes)


@pytest.mark.parametrize("shares", [[0.3, 0.7], [0.2, 0.5, 0.3]])
def test_classification_matches_scikit_learns_dummy(shares):
    rng = np.random.default_rng(0)
    train, test = (
        task(rng.choice(len(shares), n, p=shares), tuple("abc"[: len(shares)])) for n in (51, 200)
    )
    dummy = DummyClassifier().fit(train.x, train.y)
    metrics = constant_metrics(train, test, Scoring(train.kind, Logistic()))
    assert metrics["constant/test/error"] == pytest.approx(1 - dummy.score(test.x, test.y))
    assert metrics["constant/test/loss"] == pytest.approx(
        log_loss(test.y, dummy.predict_proba(test.x))
    )


@pytest.mark.parametrize(
    ("loss", "strategy", "score"),
    [(Squared(), "mean", mean_squared_error), (Absolute(), "median", mean_absolute_error)],
)
def test_regression_matches_scikit_learns_dummy(loss, strategy, score):
    rng = np.random.default_rng(0)
    train, test = (task(rng.exponential(10, n)) for n in (51, 200))
    expected = score(
        test.y, DummyRegressor(strategy=strategy).fit(train.x, train.y).predict(test.x)
    )
    metrics = constant_metrics(train, test, Scoring("regression", loss))
    assert metrics["constant/test/loss"] == pytest.approx(expected, rel=1e-6)


def test_with_a_tolerance_the_constant_covers_the_most_training_labels():
    rows = task([0.0, 5.0, 5.5, 6.0, 100.0])
    assert (
        constant_metrics(rows, rows, Scoring("regression", Squared(), 0.5))["constant/test/error"]
        == 0.4
    )
