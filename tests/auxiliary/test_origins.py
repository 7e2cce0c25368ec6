"""Each origin gives the function that its owner computes, or says why it cannot."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from torch import nn

import robust_transfer
from oracle import rows
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.nn import is_affine, unknown_layers
from small import command, learn
from transfer import FACTORIES, GOOD, linear, on_rows

X = torch.tensor(rows("binary", seed=3)[0]).float()


def function(config):
    """The auxiliary model as the algorithms see it, and the job's warnings."""
    job = prepare({**config, "algorithm": "auxiliary"})
    (model,) = job.setup.auxiliary
    return nn.Sequential(model.inputs, model.body, model.head), " ".join(job.warnings)


def named(names, **settings):
    config = on_rows("multiclass" if len(names) > 2 else "binary", **settings)
    config["data"]["y"] = np.array(names)[config["data"]["y"]]
    return config


@pytest.fixture
def nets(monkeypatch):
    """A module of factories in the working directory."""
    Path("nets.py").write_text(FACTORIES)
    monkeypatch.delitem(sys.modules, "nets", raising=False)
    namespace = {"__name__": "nets"}
    exec(FACTORIES, namespace)
    yield namespace
    sys.modules.pop("nets", None)


SAVES = {
    "state dict": torch.save,
    "safetensors": save_file,
    "checkpoint": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "parallel": lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("factory", ["plain", "unusual"])
def test_a_factory_and_its_weights(nets, factory, save):
    own = nets[factory]().eval()
    SAVES[save](own.state_dict(), "weights.bin")
    entry = {"factory": f"nets:{factory}", "weights": "weights.bin"}
    found, warnings = function(on_rows("binary", auxiliary=entry))
    torch.testing.assert_close(found(X), own(X))
    assert bool(unknown_layers(found)) == ("will need its factory" in warnings)
    assert bool(unknown_layers(found)) == (factory == "unusual")


def test_a_file_that_needs_unpickling_is_refused_before_a_run_exists(nets, capsys):
    torch.save(nn.Linear(5, 1), "whole.pt")
    setting = "auxiliary={factory: 'nets:plain', weights: whole.pt}"
    code, _, errors = command(capsys, "run", "quickstart", setting)
    assert code == 2 and "torch.save(model.state_dict()" in " ".join(errors.split())
    assert not Path("mlruns").exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"factory": "nets:plain", "weights": "other.pt"}, "does not fit the model: it lacks"),
        ({"factory": "nets:plain", "weights": "nets.py"}, "not a state dict or a safetensors"),
        ({"factory": "nets:plain", "weights": "gone.pt"}, "Cannot read"),
        ({"factory": "nets:plane"}, "no callable 'plane'.*plain"),
        ({"factory": "gone:plain"}, "cannot be imported"),
        ({"factory": "nets.py"}, "module:callable"),
        ({"weights": "other.pt"}, "needs the factory"),
        ({"model": nn.Linear(4, 1)}, r"fails on inputs of shape \(5,\)"),
        ({"model": nn.Linear(5, 10)}, "it has 10 classes, but the target has 2"),
        ({"model": nn.Linear(5, 1), "size": 8}, "are for images"),
        ({"model": nn.Linear(5, 3), "outputs": {"0": [0], "1": [3]}}, "has no class '3'"),
        ({"model": LogisticRegression()}, "is not fitted"),
        ({"model": Ridge().fit(*rows("regression"))}, "is a regression, but the target has"),
        ({"model": RandomForestClassifier(2).fit(*rows("binary"))}, "is not linear"),
        ({"sources": "all"}, "the data has none"),
    ],
)
def test_mistakes_are_explained(nets, entry, message):
    torch.save(nn.Linear(5, 1).state_dict(), "other.pt")
    with pytest.raises(InputError, match=message):
        prepare(on_rows("binary", auxiliary=entry))


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
def test_a_scikit_learn_pipeline_brings_its_scaler(kind):
    last = Ridge() if kind == "regression" else LogisticRegression()
    own = make_pipeline(StandardScaler(), last).fit(*rows(kind))
    found, _ = function(on_rows(kind, auxiliary=own))
    expected = (own.predict if kind == "regression" else own.decision_function)(X.numpy())
    np.testing.assert_allclose(found(X), expected.reshape(len(X), -1), atol=1e-5)


@pytest.mark.parametrize(
    "own", [PoissonRegressor(), make_pipeline(PolynomialFeatures(2), Ridge())], ids=["link", "poly"]
)
def test_coefficients_do_not_make_a_model_linear(own):
    x, y = rows("regression")
    with pytest.raises(InputError, match="is not linear"):
        prepare(on_rows("regression", auxiliary=own.fit(x, np.exp(y))))


def test_columns_and_classes_are_paired_by_name():
    x, y = rows("multiclass", count=90)
    frame = pd.DataFrame(x, columns=list("abcde"))
    frame.assign(label=np.array(["ant", "bee", "Cat"])[y]).to_csv("rows.csv", index=False)
    own = LogisticRegression().fit(frame[list("eba")], np.array(["ant", "bee", "cat"])[y])
    data = {"name": "table", "path": "rows.csv", "label_column": "label", "train_size": 30}
    config = on_rows("multiclass", auxiliary=own) | {"data": data}
    order = [list(own.classes_).index(name.lower()) for name in prepare(config).tasks.train.classes]
    expected = own.decision_function(frame[list("eba")])[:, order]
    np.testing.assert_allclose(function(config)[0](torch.tensor(x).float()), expected, atol=1e-5)


def test_outputs_are_paired_with_the_targets_classes():
    one, many = linear(GOOD), nn.Linear(5, 4)

    def paired(**entry):
        found, warnings = function(named(["no", "yes"], auxiliary=entry))
        return found(X)[:, 0], "no names for its classes" in warnings

    logits = many(X)
    cases = [
        (paired(model=one), one(X)[:, 0], True),
        (paired(model=one, classes=["yes", "no"]), -one(X)[:, 0], False),
        (paired(model=many, classes=["a", "yes", "b", "no"]), logits[:, 1] - logits[:, 3], False),
        (
            paired(model=many, outputs={"no": [0, 1], "yes": [2]}),
            logits[:, 2] - logits[:, :2].mean(dim=1),
            False,
        ),
    ]
    for (found, warned), expected, doubtful in cases:
        torch.testing.assert_close(found, expected)
        assert warned == doubtful
    with pytest.raises(InputError, match=r"its classes are 'a', 'b'.*match: position"):
        paired(model=one, classes=["a", "b"])


def test_cropping_resizing_and_normalisation_go_inside_the_model():
    x = np.random.default_rng(0).random((30, 1, 12, 14), dtype=np.float32)
    own = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(2 * 4 * 3, 1))
    mean, std = [0.1, 0.2, 0.3], [0.5, 1, 2]
    entry = {"model": own, "crop": 10, "size": [6, 5], "channels": 3, "mean": mean, "std": std}
    data = {"name": "arrays", "x": x, "y": np.arange(30) % 2, "train_size": 10}
    found, _ = function(on_rows("binary", auxiliary=entry) | {"data": data})
    cropped = torch.tensor(x)[..., 1:11, 2:12]
    resized = nn.functional.interpolate(cropped, (6, 5), mode="bilinear", antialias=True)
    expected = own((resized - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1))
    torch.testing.assert_close(found(torch.tensor(x)), expected)
    assert is_affine(found)


def test_attacks_and_certificates_go_through_the_whole_sum():
    config = on_rows("binary", auxiliary=linear(GOOD), algorithm={"lam": 0.1})
    learner, model = learn(config)
    test = learner.job.tasks.test
    slopes = torch.autograd.functional.jacobian(model, test.x[:1]).flatten()
    margins = (2 * test.y - 1) * model(test.x)[:, 0] - 0.05 * slopes.abs().sum()
    report = robust_transfer.evaluate(
        model, test.x, test.y, threat=config["threat"], attacks=["pgd"], certifiers=["auto"]
    )
    assert report.certified.tolist() == (margins > 0).tolist()
    assert report.clean_error < report.attacked_error == report.certified_error


def test_features_serve_as_mtrls_frozen_representation():
    own = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 10)).eval()
    algorithm = {"name": "mtrl", "target": {"epochs": 3}}
    config = on_rows("binary", auxiliary=own, representation="pretrained", algorithm=algorithm)
    learner, model = learn(config)
    assert list(learner.ledger.fits) == ["adapt/target"]
    torch.testing.assert_close(model[0](X), own[:3](X))


def test_doubtful_models_are_warned_of(nets):
    def warnings(kind, entry):
        return function(on_rows(kind, auxiliary=entry))[1]

    assert "has no `weights`" in warnings("binary", {"factory": "nets:plain"})
    assert "will not load" in warnings("binary", nets["unusual"]())
    assert "auxiliary" not in warnings("binary", nets["plain"]())
