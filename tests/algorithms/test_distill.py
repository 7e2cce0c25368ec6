"""A teacher labels rows, and a robust student learns from them."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import nn

import robust_transfer
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.reuse.outside_model import evaluate_config
from robust_transfer_plugins.algorithms.teaching.teachers import averaged_with_neighbours
from small import learn

RANDOM = np.random.default_rng(0)
X, MORE, OLD = RANDOM.uniform(-1, 1, (3, 400, 2)).astype(np.float32)
BRIEF = {"epochs": 1, "objective": "standard"}


def xor(x):
    return (x[:, 0] * x[:, 1] > 0) * 1


def config(labels=xor, data=None, **changes):
    rows = {"name": "arrays", "x": X, "y": labels(X), "train_size": 12, "unlabelled": MORE}
    return {
        "data": rows | (data or {}),
        "threat": {"name": "linf", "eps": 0.02},
        "attack": "fgsm",
        "algorithm": {"name": "distill", "target": BRIEF},
        "baselines": {},
        **changes,
    }


def taught(settings, *overrides):
    """The labels that the student got for the other rows, and what the run recorded."""
    learner, _ = learn(settings, *overrides)
    (task,), train = learner.ledger.fits["adapt/target"].stage.tasks, learner.job.tasks.train
    assert torch.equal(task.y[: len(train)], train.y)
    return task.y[len(train) :].numpy(), learner.ledger.facts


def test_trees_teach_a_certified_student_that_is_stored_without_them(store, no_pictures):
    trees = HistGradientBoostingClassifier(max_iter=20, min_samples_leaf=5).fit(OLD, xor(OLD))
    student = {"objective": "certified", "epochs": 25, "min_steps": 1}
    evaluation = {"attacks": ["fgsm"], "certifiers": ["interval"]}
    settings = config(auxiliary=trees, algorithm={"target": student}, evaluation=evaluation)
    settings |= {"representation": {"name": "mlp", "hidden": [], "features": 32}}
    result = robust_transfer.run({**settings, "bounds": ["holdout"]}, [store])
    assert result.metrics["target/test/certified_error"] < 0.25
    assert result.bounds[0]["guaranteed"]
    model = robust_transfer.load(result.run_id, tracking_uri=store.partition("=")[2])
    assert all("scikit" not in type(part).__module__ for part in model.modules())
    assert ((model(torch.tensor(OLD))[:, 0] > 0).numpy() == xor(OLD)).mean() > 0.85


@pytest.mark.parametrize("own", [SVC(), KNeighborsClassifier(), RandomForestRegressor(3)], ids=repr)
def test_a_fitted_model_gives_its_own_answers(own):
    names = np.array(["cat", "ant", "bee"])
    regression = isinstance(own, RandomForestRegressor)

    def labels(x):
        return x[:, 0] * x[:, 1] if regression else names[np.digitize(x[:, 0], [-0.3, 0.3])]

    found, facts = taught(config(labels, auxiliary=own.fit(OLD, labels(OLD))))
    if regression:
        np.testing.assert_allclose(found, own.predict(MORE), atol=1e-6)
    else:
        assert np.array_equal(np.sort(names)[found], own.predict(MORE))
    assert facts["teacher"] == "outputs"


def test_boosted_trees_get_a_tables_categories_as_they_are_spelt():
    towns = np.array(["Leeds", "York", "Bath"])[np.arange(400) % 3]
    frame = pd.DataFrame({"a": X[:, 0], "town": pd.Categorical(towns)})
    y = (towns == "York") * 1
    trees = HistGradientBoostingClassifier(max_iter=10).fit(frame, y)
    more = frame.assign(a=MORE[:, 0])[["town", "a"]]
    data = {"name": "table", "frame": frame.assign(y=y), "label_column": "y", "unlabelled": more}
    settings = {**config(auxiliary=trees), "data": data}
    assert np.array_equal(taught(settings, "algorithm.teacher=outputs")[0], y)


class Products(nn.Module):
    """Features in which `xor` is linear, behind a step that passes no gradient."""

    def forward(self, x):
        return torch.stack([x[:, 0] * x[:, 1] > 0, x[:, 0] > 2, x[:, 0] > 3], dim=1).float()


@pytest.mark.parametrize("stream", [False, True])
def test_a_head_is_fitted_on_an_extractors_features(stream):
    found, facts = taught(config(auxiliary=Products(), data={"stream": stream}))
    assert np.array_equal(found, xor(MORE)) and facts["teacher_error"] == 0


def test_folds_and_baselines_do_not_ask_about_the_unlabelled_rows_again(monkeypatch):
    learner, _ = learn(config(auxiliary=Products()))
    asked, forward = [], Products.forward
    monkeypatch.setattr(Products, "forward", lambda _, x: asked.append(len(x)) or forward(_, x))
    learner.refit(learner.job.tasks.train.select(slice(9)), "fold")
    assert asked == [9]


def test_outputs_that_are_wrong_lose_to_a_fitted_head():
    def right(x):
        return (x[:, 0] > 0) * 1

    backwards = LogisticRegression().fit(OLD, 1 - right(OLD))
    found, facts = taught(config(right, {"train_size": 60}, auxiliary=backwards))
    assert facts["teacher"] != "outputs" and (found == right(MORE)).mean() > 0.9


def test_averaging_with_neighbours_stays_within_clusters():
    centres = 10 * torch.eye(4).repeat(50, 1)
    noise = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    assert (averaged_with_neighbours(centres + noise) - centres).std() < 0.85 * noise.std()


@pytest.mark.parametrize("live", [True, False])
def test_an_unfitted_estimator_learns_from_the_labels(live):
    teacher = DecisionTreeRegressor() if live else "sklearn.tree:DecisionTreeRegressor"
    algorithm = {"name": "distill", "teacher": teacher, "target": BRIEF}
    settings = config(lambda x: x[:, 0], {"train_size": 50}, algorithm=algorithm)
    train = prepare(settings).tasks.train
    expected = DecisionTreeRegressor(max_depth=2).fit(train.x, train.y).predict(MORE)
    found, _ = taught(settings, "algorithm.teacher_settings.max_depth=2")
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not hasattr(teacher, "tree_")


def test_the_default_teacher_learns_from_the_sources_too():
    x = np.concatenate([X, OLD])
    data = {"x": x, "y": xor(x), "task": ["new"] * 400 + ["old"] * 400, "target_task": "new"}
    found, facts = taught(config(data=data))
    assert facts["teacher"] == "boosted_trees" and (found == xor(MORE)).mean() > 0.9


def test_validation_rows_can_choose_the_students_epoch():
    settings = config(auxiliary=Products(), data={"validation_size": 20})
    assert taught(settings, "algorithm.target.keep=best")[1]["best_epoch_of_target"] == 1


def test_on_a_table_it_is_the_default_only_with_a_model_to_teach():
    frame = pd.DataFrame(X, columns=["a", "b"])
    data = {"name": "table", "frame": frame.assign(y=xor(X)), "label_column": "y"}
    data |= {"test_size": 50, "unlabelled": "rest"}
    plain = {"data": data, "threat": config()["threat"], "baselines": {}}
    trees = DecisionTreeClassifier().fit(frame, xor(X))
    assert prepare(plain).outline().algorithm == "pooled"
    assert prepare({**plain, "auxiliary": trees}).outline().algorithm == "distill"
    assert prepare(plain, ["algorithm=distill", "baselines.pooled.algorithm=pooled"]).baselines


def test_other_algorithms_point_here():
    trees = DecisionTreeClassifier().fit(OLD, xor(OLD))
    with pytest.raises(InputError, match=r"not linear.*algorithm=distill"):
        prepare(config(auxiliary=trees, algorithm="arerm"))
    outside = {key: config()[key] for key in ("data", "threat")}
    with pytest.raises(InputError, match=r"not linear.*algorithm=distill"):
        evaluate_config({**outside, "model": {"model": trees}})
    for frequency, fragile in ((1, False), (300, True)):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(2, 50), Sine(frequency), nn.Linear(50, 1))
        warnings = " ".join(prepare(config(auxiliary=layers, algorithm="finetune")).warnings)
        assert ("is not robust to this threat" in warnings) == fragile
        assert "robust" not in " ".join(prepare(config(auxiliary=layers)).warnings)


class Sine(nn.Module):
    def __init__(self, frequency):
        super().__init__()
        self.frequency = frequency

    def forward(self, x):
        return (self.frequency * x).sin()


@pytest.mark.parametrize(
    ("teacher", "data", "message"),
    [
        ("auto", {"unlabelled": None}, "data.unlabelled"),
        ("boosted", {}, "boosted_trees"),
        ("outputs", {}, "needs a model under `auxiliary`"),
        ("sklearn.tree:Gone", {}, "cannot be built"),
        (DecisionTreeRegressor(), {}, "does not suit a binary"),
        (DecisionTreeClassifier().fit(OLD, xor(OLD)), {}, "give it as `auxiliary`"),
        (Products(), {}, "goes under `auxiliary`"),
    ],
)
def test_mistakes_are_explained(teacher, data, message):
    with pytest.raises(InputError, match=message):
        prepare(config(data=data, algorithm={"name": "distill", "teacher": teacher}))
