import itertools
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from robust_transfer import InputError, RobustTransferClassifier, RobustTransferRegressor

RAW = {"name": "linf", "eps": 0.2}


def visits(rows, seed=0, clinics=("north", "south", "east")):
    """A table with text and gaps, its clinics, and a score that decides the label."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["age", "dose"])
    table["ward"] = rng.choice(["a", "b", None], rows, p=[0.45, 0.45, 0.1])
    score = table.age - table.dose + (table.ward == "b") + rng.normal(size=rows) / 4
    table.loc[::13, "dose"] = np.nan
    table.index = rng.permutation(rows) + 1000
    return table, pd.Series(rng.choice(clinics, rows), table.index), score.to_numpy()


def corners(table, eps):
    for signs in itertools.product((-1, 0, 1), repeat=2):
        yield table.assign(age=table.age + eps * signs[0], dose=table.dose + eps * signs[1])


@pytest.mark.slow
@parametrize_with_checks([RobustTransferClassifier(), RobustTransferRegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("labels", [(3, 10), (False, True), ("NA", "na"), (0.0, 1.0)], ids=str)
def test_labels_come_back_in_their_own_type(labels):
    (table, _, score), (new, _, truth) = visits(80), visits(200, seed=1)
    y, expected = (np.array(labels)[(values > 0.5).astype(int)] for values in (score, truth))
    model = RobustTransferClassifier().fit(table, y)
    found = model.predict(new)
    assert found.dtype == y.dtype and (found == expected).mean() > 0.8
    assert (model.classes_[model.predict_proba(new).argmax(axis=1)] == found).all()
    assert not list(Path().iterdir())


def test_sources_teach_a_class_that_the_target_has_no_label_for():
    (table, clinic, score), (new, _, truth) = visits(500), visits(300, seed=1)
    y, expected = (np.digitize(values, [-0.5, 1.5]) for values in (score, truth))
    ours = np.flatnonzero((clinic == "north") & (y < 2))[:12]
    kept = np.union1d(ours, np.flatnonzero(clinic != "north"))
    model = RobustTransferClassifier(target_task="north")
    model.fit(table.iloc[kept], y[kept], task=clinic.iloc[kept])
    alone = LogisticRegression().fit(table.iloc[ours, :2].fillna(0), y[ours])
    assert model.score(new, expected) > alone.score(new.iloc[:, :2].fillna(0), expected) + 0.1
    assert 2 in model.predict(new)


@pytest.mark.parametrize("threshold", [None, 0.15])
def test_no_certified_row_changes_within_the_threat(threshold):
    (table, clinic, score), (new, *_) = visits(200), visits(100, seed=1)
    model = RobustTransferClassifier(RAW, target_task="north", threshold=threshold)
    model = pickle.loads(pickle.dumps(model.fit(table.assign(at=clinic), score > 0.5, task="at")))
    labels, certified = model.predict(new), model.certify(new)
    assert (labels == (model.predict_proba(new)[:, 1] > (threshold or 0.5))).all()
    changed = np.any([model.predict(rows) != labels for rows in corners(new, 0.2)], axis=0)
    assert certified.dtype == bool and certified.mean() > 0.6
    assert changed.any() and not (certified & changed).any()
    assert (model.certified_radius(new[changed]) < 0.2).all()
    assert [("dose" in note) for note in model.notes(new)] == new.dose.isna().tolist()


def test_a_regressions_interval_holds_every_allowed_change():
    (table, clinic, score), (new, _, truth) = visits(300), visits(100, seed=1)
    model = RobustTransferRegressor(RAW, target_task="north").fit(table, 50 * score, task=clinic)
    assert model.score(new, 50 * truth) > 0.75
    moved = np.stack([model.predict(rows) for rows in corners(new, 0.2)])
    lower, upper = model.certified_interval(new).T
    assert (lower <= moved).all() and (moved <= upper).all()
    assert model.certify(new, tolerance=40).all() and not model.certify(new, tolerance=1).any()


def test_pipelines_cross_validation_and_searches():
    table, clinic, score = visits(150, clinics=(1, 2))
    scale = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    pipeline = make_pipeline(scale, RobustTransferClassifier(target_task=2))
    task = {"robusttransferclassifier__task": clinic}
    assert cross_val_score(pipeline, table, score > 0.5, cv=2, params=task).min() > 0.75
    threats = [{"name": "linf", "eps": eps} for eps in (3, 0.01)]
    search = GridSearchCV(RobustTransferRegressor(), {"threat": threats}, cv=2).fit(table, score)
    assert search.best_params_["threat"]["eps"] == 0.01


@pytest.mark.parametrize(
    ("settings", "task", "message"),
    [
        ({"target_task": "north"}, None, "Give both"),
        ({"target_task": "nort"}, "clinic", "Did you mean 'north'"),
        ({"target_task": "north"}, "site", "no column 'site'"),
        ({"threshold": 0.2, "pos_label": "yes"}, None, "pos_label='yes'"),
        ({"config": {"los": "hinge"}}, None, "Unknown key los"),
    ],
)
def test_a_mistake_is_named(settings, task, message):
    table, clinic, score = visits(60)
    with pytest.raises(InputError, match=message):
        RobustTransferClassifier(**settings).fit(table.assign(clinic=clinic), score > 0, task)


def test_labels_that_single_precision_would_blur_are_refused():
    table, _, score = visits(60)
    with pytest.raises(InputError, match=r"steps of 64\. Subtract a constant"):
        RobustTransferRegressor().fit(table, 1e9 + score)


@pytest.mark.slow
def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[1] / "docs" / "estimators.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert len(names["scores"]) == 3
