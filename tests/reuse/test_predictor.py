"""Probabilities, radii and labels, against closed forms and brute force."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import robust_transfer
from clinic import EPS, linear_config, trained, visits
from oracle import rows
from small import plugin_file

NEW = visits(25, seed=1).drop(columns="ill").assign(dose=np.linspace(0, 3, 25))


def test_probabilities_and_radii_are_those_of_the_linear_model():
    predictor = trained(linear_config(visits()), folder="model")
    found = robust_transfer.predict("model", NEW.set_index(NEW.index + 100), radius=True)
    columns = ["row", "label", "stable", "probability_0", "probability_1", "radius", "notes"]
    assert list(found) == columns
    assert found.index.tolist() == found.row.tolist() == list(range(100, 125))
    x, model = predictor.read(NEW).x, robust_transfer.load("model")
    logits = model(x).detach()[:, 0].numpy()
    np.testing.assert_allclose(found.probability_1, 1 / (1 + np.exp(-logits)), atol=1e-6)
    np.testing.assert_allclose(found.probability_0 + found.probability_1, 1)
    slopes = torch.autograd.functional.jacobian(model, x[:1]).flatten().abs()
    exact = np.abs(logits) / float(slopes @ torch.tensor(predictor.threat.scale))
    assert (found.radius <= exact).all() and (found.radius > 0.985 * exact).all()
    assert found.stable.equals(found.radius >= EPS) and set(found.stable) == {True, False}


def test_no_point_within_a_networks_radius_changes_its_label():
    x, y = rows("multiclass", 120)
    config = linear_config(
        {"name": "arrays", "x": x[:, :2], "y": y},
        {"name": "linf", "eps": 0.02, "domain": [0, 1]},
        representation={"name": "mlp", "hidden": [8], "features": 8},
        algorithm={"name": "scratch", "target": {"epochs": 40, "objective": "standard"}},
        evaluation={"attacks": []},
    )
    predictor, new = trained(config), torch.tensor(rows("binary", 6, seed=3)[0][:, :2]).float()
    found = predictor.predict(new, radius=True)
    np.testing.assert_allclose(found.filter(like="probability").sum(axis=1), 1)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 41)] * 2)
    for row, label, radius in zip(new, found.label, found.radius, strict=True):
        assert set(predictor.labels((row + radius * grid).clamp(0, 1))) == {label}
        assert len(set(predictor.labels((row + (2 * radius + 0.01) * grid).clamp(0, 1)))) > 1


def test_a_regression_has_a_radius_only_with_a_tolerance():
    x, y = rows("regression")
    config = linear_config({"name": "arrays", "x": x, "y": y}, {"name": "l2", "eps": 0.05})
    with pytest.raises(robust_transfer.InputError, match=r"evaluation\.tolerance"):
        trained(config).predict(x, radius=True)
    predictor = trained(config, "evaluation.tolerance=0.5")
    slopes = torch.autograd.functional.jacobian(predictor.model, torch.zeros(1, 5))
    exact, found = 0.5 / float(slopes.norm()), predictor.predict(x, radius=True)
    assert found.radius.between(0.985 * exact, exact).all()


@pytest.mark.parametrize("names", [(-1, 1), (False, True), (0.5, 2.5), ("a 1", "no")])
def test_labels_come_back_in_their_own_type(names):
    frame = visits()
    frame["ill"] = np.array(names)[frame.ill]
    trained(linear_config(frame), folder="model")
    found = robust_transfer.predict("model", frame, certify=False)
    assert found.label.dtype == frame.ill.dtype
    assert (found.label == frame.ill).mean() > 0.8


def test_a_predictor_is_pickled_and_reads_every_form_of_the_same_rows():
    predictor = trained(linear_config(visits()))
    expected = predictor.predict(NEW).drop(columns="row")
    again = pickle.loads(pickle.dumps(predictor))
    NEW.to_csv("new.csv", index=False)
    forms = [NEW.iloc[:, ::-1], NEW.to_numpy(), NEW.to_dict("records"), "new.csv"]
    for form in [*forms, NEW.astype({"smoker": int})]:
        pd.testing.assert_frame_equal(again.predict(form).drop(columns="row"), expected)
    encoded = again.predict(predictor.read(NEW).x)
    pd.testing.assert_frame_equal(encoded.iloc[:, 1:-1], expected.iloc[:, :-1])


def test_an_array_model_finds_its_columns_by_name_and_names_no_temporary_file():
    x, y = rows("binary")
    frame = pd.DataFrame(x, columns=list("abcde"))
    predictor = trained(linear_config({"name": "arrays", "x": frame, "y": y}))
    assert predictor.predict(frame.iloc[:, ::-1]).equals(predictor.predict(x))
    for wrong, message in [
        (frame.drop(columns="c"), "lack the columns 'c'"),
        (x[:, :3], r"^The array has shape \(40, 3\)"),
        (x[0], r"shape \(5,\)"),
        ([[1, 2], [3]], "rectangular"),
        (frame.assign(a="high"), "array of numbers"),
    ]:
        with pytest.raises(robust_transfer.InputError, match=message):
            predictor.predict(wrong)


def test_an_enclosing_autocast_changes_nothing():
    predictor = trained(linear_config(visits()))
    expected = predictor.predict(NEW)
    for context in (torch.autocast("cpu"), torch.inference_mode()):
        with context:
            pd.testing.assert_frame_equal(predictor.predict(NEW), expected, check_exact=True)


@pytest.mark.parametrize(
    ("start", "eps", "precision"),
    [(1_700_000_000, 30, "32-true"), (-900_000_000, 20, "32-true"), (2**31, 100, "64-true")],
)
def test_rounding_large_values_makes_no_row_falsely_stable(start, eps, precision):
    random = np.random.default_rng(0)
    sent = start + random.integers(-3600, 3600, 400)
    frame = pd.DataFrame({"sent": sent, "size": random.normal(size=400), "ill": sent > start + 60})
    config = linear_config(frame, {"name": "linf", "eps": eps, "fixed": ["size"]})
    predictor = trained(config, f"trainer.precision={precision}")
    found = predictor.predict(pd.DataFrame({"sent": start + np.arange(-1200, 1200), "size": 0}))
    near = found.label.astype(int).rolling(2 * eps + 1, center=True, min_periods=1)
    changes = near.min() != near.max()
    assert changes.any() and not (found.stable & changes).any()
    assert found.stable.mean() > 0.4


def test_a_regressions_interval_holds_despite_rounding():
    start, random = 1_700_000_000, np.random.default_rng(0)
    offsets = random.integers(-3600, 3600, 200)
    frame = pd.DataFrame({"sent": start + offsets, "ill": offsets / 1000 + random.normal(size=200)})
    predictor = trained(linear_config(frame, {"name": "linf", "eps": 30}))
    found = predictor.predict(pd.DataFrame({"sent": start + np.arange(400)}))
    for shift, end in itertools.product((-30, 30), ("lower", "upper")):
        gap = (found.prediction.shift(shift) - found[end]).dropna()
        assert (gap >= 0).all() if end == "lower" else (gap <= 0).all()


def test_named_features_in_an_array_bypass_a_datasets_own_reader():
    body = """
    def load(self, generator):
        x = torch.randn(40, 2, generator=generator)
        task = Task("target", x, (x[:, 0] > 0).long(), ("no", "yes"))
        parts = task.select(slice(20)), task.select(slice(20, None))
        return Tasks((), *parts, inputs=Inputs((2,), ("a", "b")))

    @staticmethod
    def read_inputs(path, inputs):
        return torch.tensor([[*map(float, path.read_text().split())]]), ["only"]
    """
    plugins = [plugin_file(body, "register_datasets")]
    predictor = trained(linear_config({"name": "mine"}), plugins=plugins)
    Path("new.txt").write_text("2 0")
    for form in ("new.txt", np.array([[2.0, 0]]), pd.DataFrame({"b": [0], "a": [2]})):
        assert predictor.predict(form).label.tolist() == ["yes"]
