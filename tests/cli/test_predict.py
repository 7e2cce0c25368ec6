"""`predict` and the MLflow model, against the closed form of a linear model's worst case."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import robust_transfer
from oracle import rows
from small import command
from transfer import quick

COLUMNS, EPS = list("abcde"), 0.1


def table(kind, **settings):
    x, y = rows(kind, **settings)
    names = {"binary": ["no", "yes"], "multiclass": ["010", "très bien", "x, y"]}.get(kind)
    return pd.DataFrame(x, columns=COLUMNS).assign(label=np.array(names)[y] if names else y)


@pytest.fixture(scope="module")
def runs(store, tmp_path_factory):
    found = {}
    for kind in ("binary", "multiclass", "regression"):
        path = tmp_path_factory.mktemp("tables") / "rows.csv"
        table(kind, count=120).to_csv(path, index=False)
        data = {"name": "table", "path": path, "label_column": "label", "train_size": 60}
        settings = quick(store, data=data, threat={"name": "linf", "eps": EPS}, algorithm="arerm")
        run_id, uri = robust_transfer.run(settings).run_id, settings["tracking"]["uri"]
        path.unlink()
        model, new = robust_transfer.load(run_id, tracking_uri=uri), table(kind, seed=7)
        x = torch.tensor(new[COLUMNS].to_numpy()).float()
        slopes = torch.autograd.functional.jacobian(model, x[:1]).view(-1, 5)
        outputs = model(x).detach()
        found[kind] = SimpleNamespace(id=run_id, uri=uri, new=new, outputs=outputs, slopes=slopes)
    return found


def predict(capsys, run, *arguments):
    return command(capsys, "predict", run.id, *arguments, "--tracking-uri", run.uri)


def answers(capsys, run, *options):
    run.new[COLUMNS[::-1]].to_csv("new.csv", index=False, sep=";")
    code, out, errors = predict(capsys, run, "new.csv", *options)
    assert code == 0, errors
    return pd.read_csv(io.StringIO(out), dtype={"label": str}, keep_default_na=False)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_labels_keep_their_names_and_stable_is_the_truth(runs, kind, capsys):
    run = runs[kind]
    found, outputs, slopes = answers(capsys, run), run.outputs, run.slopes
    if kind == "binary":
        outputs, slopes = torch.cat([0 * outputs, outputs], 1), torch.cat([0 * slopes, slopes])
    top, chosen = outputs.max(dim=1)
    worst = top[:, None] - outputs - EPS * (slopes[chosen, None] - slopes).abs().sum(dim=2)
    assert found.label.tolist() == np.array(sorted(set(run.new.label)))[chosen].tolist()
    assert (found.label == run.new.label).mean() > 0.55
    assert found.stable.tolist() == (worst >= 0).all(dim=1).tolist()
    assert set(found.stable) == {True, False}
    assert found.row.tolist() == list(range(2, 42))


def test_a_regression_gets_the_exact_range_of_its_output(runs, capsys):
    run = runs["regression"]
    found, centre, reach = answers(capsys, run), run.outputs[:, 0], EPS * run.slopes.abs().sum()
    np.testing.assert_allclose(found.prediction, centre, atol=1e-6)
    for spare in ((centre - reach).numpy() - found.lower, found.upper - (centre + reach).numpy()):
        assert spare.min() >= 0 and spare.max() < 1e-4


def test_other_formats_in_and_out(runs, capsys):
    run = runs["binary"]
    expected = answers(capsys, run)
    assert list(answers(capsys, run, "--no-certify")) == [*expected.columns.drop("stable")]
    np.save("new.npy", run.new[COLUMNS].to_numpy())
    assert predict(capsys, run, "new.npy", "--json", "-o", "out.json")[:2] == (0, "")
    found = pd.DataFrame(json.loads(Path("out.json").read_text())["rows"])
    assert found[["label", "stable"]].equals(expected[["label", "stable"]])


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("a,b,c,d\n1,1,1,1\n", [], "'e'"),
        ("a,b,c,d,e\n1,1,,1,1\n", [], "missing value"),
        ("a,b,c,d,e\n1,1,high,1,1\n", [], "'high'"),
        ("a,b,c,d,e\n", [], "new.csv"),
        ("a,b,c,d,e\n1,1,1,1,1\n", ["-o", "new.csv"], "would overwrite"),
    ],
)
def test_mistakes_are_explained(runs, capsys, text, arguments, message):
    Path("new.csv").write_text(text)
    code, out, errors = predict(capsys, runs["binary"], "new.csv", *arguments)
    assert (code, out) == (2, "") and message in errors
    assert Path("new.csv").read_text() == text


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_mlflow_opens_the_model_and_agrees(runs, kind, capsys, monkeypatch):
    import mlflow.pyfunc

    run = runs[kind]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.uri)
    model = mlflow.pyfunc.load_model(f"runs:/{run.id}/model")
    expected = answers(capsys, run).drop(columns="row")
    backwards = run.new[::-1]
    pd.testing.assert_frame_equal(model.predict(backwards), expected[::-1], check_dtype=False)
    found = model.predict(run.new[COLUMNS].to_numpy())
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)
