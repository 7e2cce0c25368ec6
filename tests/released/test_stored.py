"""What a release stored opens whole. `write_fixtures.py` made the archive with that release."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from robust_transfer.experiment.loading import load_folder
from robust_transfer.experiment.runner import stored_result

import robust_transfer
from robust_transfer.experiment import resume
from robust_transfer.registry import discover
from robust_transfer.tracking.store import Store
from small import command


@pytest.fixture
def stored(empty_folder, no_pictures):
    """The release's working folder, unpacked here, and what the release computed from it."""
    with tarfile.open(Path(__file__).with_name("0.1") / "stored.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_bytes())


def as_json(capsys, *words):
    code, out, err = command(capsys, *words, "--json")
    assert code == 0, err
    return json.loads(out)


def assert_holds(found, expected, where="the document"):
    """Everything that was there is there still. More may have been added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} lacks {key}"
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_holds(ours, theirs, where)
    else:
        close = pytest.approx(expected, abs=1e-5) if isinstance(expected, float) else expected
        assert found == close, where


def test_every_stored_layer_computes_what_it_did(stored):
    x = torch.from_numpy(np.load("new.npy"))
    opaque = robust_transfer.load(stored["opaque"]["run_id"], plugins=["softsign.py"])
    assert_holds(opaque(x).tolist(), stored["opaque"]["outputs"])
    assert_holds(load_folder(Path("every_layer"))(x).tolist(), stored["every_layer"]["outputs"])


def test_its_experiments_get_views_with_their_figures(stored):
    store = Store(None)
    store.save_views()
    run = store.get(stored["table"]["run_id"])
    tags = store.client.get_experiment(run.info.experiment_id).tags
    assert "attacked error" in tags["mlflow.sharedViewState.robust-transfer"]
    full = run.data.metrics["target/test/attacked_error"]
    assert run.data.metrics["attacked error"] == pytest.approx(full, abs=5e-4)


def test_a_table_model_predicts_what_it_did(capsys, stored):
    import mlflow.pyfunc

    run_id, expected = stored["table"]["run_id"], stored["table"]["predictions"]
    rows = as_json(capsys, "predict", run_id, "new.csv")["rows"]
    assert list(rows[0])[:3] == ["row", "label", "stable"]
    assert [(r["row"], r["label"]) for r in rows] == [(r["row"], r["label"]) for r in expected]
    table = pd.read_csv("new.csv", dtype={"ward": str, "smoker": str})
    for row, earlier, whole in zip(rows, expected, table.notna().all(axis=1), strict=True):
        assert row["stable"] == earlier["stable"] or not whole
    with Store().artifact(run_id, "model") as folder:
        served = mlflow.pyfunc.load_model(str(folder)).predict(table)
    assert served["label"].tolist() == [row["label"] for row in expected]
    code, _, err = command(capsys, "predict", run_id, "new.csv", "--coverage", 0.5)
    assert code == 2 and "earlier release" in err


def test_a_result_is_read_whole_and_its_model_is_evaluated_again(capsys, stored):
    run_id, expected = stored["table"]["run_id"], stored["table"]["result"]
    found = json.loads(stored_result(Store(), run_id).to_json())
    assert_holds(found, {key: value for key, value in expected.items() if key != "format"})
    evaluated = as_json(capsys, "evaluate", run_id, "data.path=visits.csv")
    again = evaluated["metrics"]
    sets = robust_transfer.predict(evaluated["run_id"], "new.csv", certify=False, coverage=0.5)
    assert all(row.label in row.conformal_set for row in sets.itertuples())
    for level in ("clean", "attacked", "certified"):
        key = f"target/test/{level}_error"
        assert again[key] == pytest.approx(expected["metrics"][key])


def test_an_interrupted_run_goes_on_from_its_checkpoint(stored, monkeypatch):
    pgd, calls = discover().find("attack", "pgd"), []
    perturb = pgd.perturb
    monkeypatch.setattr(pgd, "perturb", lambda *given: calls.append(1) or perturb(*given))
    result = resume(stored["interrupted"]["run_id"], ["data.path=visits.csv"])
    assert len(calls) < stored["interrupted"]["attacks_left"] + 15  # starting again costs 30
    whole = stored["table"]
    ours, theirs = (robust_transfer.load(run) for run in (result.run_id, whole["run_id"]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=5e-3)
    names = {name for name in whole["result"]["metrics"] if not name.startswith("bounds/")}
    withheld = {b["name"] for b in result.bounds if "task diversity" in (b["reason"] or "")}
    assert {name.split("/")[1] for name in names - result.metrics.keys()} <= withheld


def test_a_sweep_and_a_study_are_compared(capsys, stored):
    rows = as_json(capsys, "compare", stored["sweep"]["run_id"])["rows"]
    assert_holds(rows, stored["comparison"]["rows"])
    runs = [stored[name]["run_id"] for name in ("sweep", "study", "table")]
    code, out, err = command(capsys, "compare", *runs, "--html", "page.html")
    assert code == 0, err
    assert stored["study"]["verdict"] in out.lower()
    assert "data:image/png" in Path("page.html").read_text(encoding="utf-8")


def test_a_sweep_grows_under_its_parent(capsys, stored):
    grown = as_json(capsys, "sweep", "small.yaml", "experiment=sweep", "seed=2,3")
    assert grown["run_id"] == stored["sweep"]["run_id"]
