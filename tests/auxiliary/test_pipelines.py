"""A scikit-learn pipeline gives its own decision values on the table's rows, or is refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    RobustScaler,
    StandardScaler,
)
from torch import nn

from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare

NUMBERS, CATEGORIES = ["age", "income"], ["town", "grade", "smoker"]


def table(seed, towns=("Leeds", "York", "Hull")):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 80, 90),
            "town": rng.choice(towns, 90),
            "income": rng.normal(5e4, 1e4, 90).round(),
            "grade": rng.integers(1, 5, 90),
            "smoker": rng.random(90) < 0.4,
        }
    )
    score = frame.age / 20 + (frame.town == "York") - frame.grade % 2 + frame.smoker
    return frame, score + rng.normal(size=90)


OLD, OLD_SCORE = table(0)
NEW, NEW_SCORE = table(1)
LABELS = {
    "binary": lambda score: np.where(score > 2.7, "ill", "well"),
    "multiclass": lambda score: np.digitize(score, [2, 3.5]),
    "regression": lambda score: score,
}


def fitted(*steps, kind="binary", rows=OLD):
    last = Ridge() if kind == "regression" else LogisticRegression()
    return make_pipeline(*steps, last).fit(rows, LABELS[kind](OLD_SCORE))


def outputs(own, frame=NEW, kind="binary", **data):
    """The auxiliary model's outputs on every row of the frame, in its order, and the warnings."""
    frame.assign(y=LABELS[kind](NEW_SCORE)).to_csv("rows.csv", index=False)
    data = {
        "name": "table",
        "path": "rows.csv",
        "label_column": "y",
        "categorical": ["grade"],
        **data,
    }
    job = prepare(
        {"data": data, "threat": {"name": "linf", "eps": 0.1}, "auxiliary": own, "baselines": {}}
    )
    (model,), tasks = job.setup.auxiliary, job.tasks
    order = torch.cat([tasks.positions["train"], tasks.positions["test"]]).argsort()
    x = torch.cat([tasks.train.x, tasks.test.x])[order]
    found = nn.Sequential(model.inputs, model.body, model.head)(x).detach().numpy()
    return found.squeeze(), " ".join(job.warnings)


def columns(numbers="passthrough", encoder=None, **settings):
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer((numbers, NUMBERS), (encoder, CATEGORIES), **settings)


def imputed(step, strategy):
    return make_pipeline(SimpleImputer(strategy=strategy, add_indicator=True), step)


STEPS = {
    "scaled": lambda: [columns(StandardScaler())],
    "drop first": lambda: [columns(RobustScaler(), OneHotEncoder(drop="first"))],
    "infrequent": lambda: [
        columns(MinMaxScaler(), OneHotEncoder(max_categories=2, drop="if_binary"))
    ],
    "ordinal": lambda: [columns(encoder=OrdinalEncoder()), StandardScaler()],
    "imputers": lambda: [
        columns(imputed(StandardScaler(), "median"), imputed(OneHotEncoder(), "most_frequent"))
    ],
    "positions": lambda: [
        make_column_transformer(
            (OneHotEncoder(), [1, -2]), (StandardScaler(), slice(0, 3, 2)), remainder="passthrough"
        )
    ],
    "selector": lambda: [
        make_column_transformer(
            (StandardScaler(), make_column_selector(dtype_include="number")),
            (OneHotEncoder(), make_column_selector(dtype_exclude="number")),
        )
    ],
    "two transformers": lambda: [
        make_column_transformer((StandardScaler(), NUMBERS), remainder="passthrough").set_output(
            transform="pandas"
        ),
        make_column_transformer((OneHotEncoder(), [2, 3]), remainder="passthrough"),
    ],
}


@pytest.mark.parametrize("name", STEPS)
def test_a_pipeline_gives_its_own_outputs_whatever_the_column_order(name):
    own = fitted(*STEPS[name]())
    found, warnings = outputs(own, NEW[NEW.columns[::-1]])
    np.testing.assert_allclose(found, own.decision_function(NEW), atol=1e-4)
    assert "auxiliary" not in warnings


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_other_kinds_of_label_and_a_search(kind):
    own = fitted(columns(StandardScaler()), kind=kind)
    own = GridSearchCV(own, {}, cv=2).fit(OLD, LABELS[kind](OLD_SCORE))
    expected = own.predict(NEW) if kind == "regression" else own.decision_function(NEW)
    np.testing.assert_allclose(outputs(own, kind=kind)[0], expected, atol=1e-4)


def test_a_pipeline_fitted_on_an_array_takes_columns_in_order():
    own = fitted(*STEPS["positions"](), rows=OLD.to_numpy())
    np.testing.assert_allclose(outputs(own)[0], own.decision_function(NEW.to_numpy()), atol=1e-4)


def test_the_target_need_not_have_a_column_that_is_dropped():
    own = fitted(columns(StandardScaler()), rows=OLD.assign(note="x"))
    np.testing.assert_allclose(outputs(own)[0], own.decision_function(NEW), atol=1e-4)


def test_two_values_may_be_numbers_to_the_target_and_categories_to_the_pipeline():
    own = fitted(columns(StandardScaler()), rows=OLD.astype({"smoker": int}))
    new = NEW.astype({"smoker": int})
    np.testing.assert_allclose(outputs(own, new)[0], own.decision_function(new), atol=1e-4)


def test_a_new_category_is_named_and_treated_as_the_pipeline_treats_it():
    new, own = table(1, ("Leeds", "York", "Bath"))[0], fitted(columns(StandardScaler()))
    found, warnings = outputs(own, new)
    np.testing.assert_allclose(found, own.decision_function(new), atol=1e-4)
    assert "not fitted on the categories ['Bath'] of the column 'town'" in warnings
    with pytest.raises(InputError, match="Bath"):
        outputs(fitted(columns(StandardScaler(), OneHotEncoder())), new)


@pytest.mark.parametrize(
    ("steps", "settings", "message"),
    [
        ([columns(FunctionTransformer(np.log))], {}, "not linear.*bends in the column 'age'"),
        ([columns(MinMaxScaler(clip=True))], {}, "not linear.*bends in the column 'age'"),
        (
            [columns(StandardScaler()), PolynomialFeatures(interaction_only=True)],
            {},
            "columns interact",
        ),
        (
            [columns(StandardScaler())],
            {"categorical": []},
            "'grade' as categories.*data.categorical",
        ),
        ([columns(StandardScaler())], {"drop": ["income"]}, "needs the features 'income'"),
    ],
)
def test_what_is_not_linear_in_the_targets_inputs_is_refused(steps, settings, message):
    with pytest.raises(InputError, match=message):
        outputs(fitted(*steps), **settings)
