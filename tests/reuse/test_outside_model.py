"""`evaluate CONFIG`, on a linear model whose robust error has a closed form."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import robust_transfer
from robust_transfer.auxiliary.classes import misordered
from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.config.layers import read
from robust_transfer.contracts import Task
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.reuse.outside_model import _prepared
from robust_transfer.registry import discover
from robust_transfer.tracking.store import Store
from small import command

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 3)).astype(np.float32)
WEIGHT = np.array([[1, -2, 0.5], [-1, 1, 0], [0, 0.5, -2]], dtype=np.float32)
Y = (X @ WEIGHT.T + RANDOM.normal(size=X.shape)).argmax(1)
CLASSES, EPS = ["oak", "elm", "ash"], 0.2


@pytest.fixture
def config():
    """In a folder of its own, to which its paths are relative."""
    (folder := Path("project")).mkdir()
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(tree=np.take(CLASSES, Y))
    table.to_csv(folder / "rows.csv", index=False)
    table.assign(use=["train", "test", "test"] * 40).to_csv(folder / "marked.csv", index=False)
    (folder / "trees.py").write_text("import torch\ndef net(): return torch.nn.Linear(3, 3, False)")
    torch.save({"weight": torch.tensor(WEIGHT)}, folder / "net.pt")
    settings = {
        "data": {"name": "table", "path": "rows.csv", "label_column": "tree"},
        "threat": {"name": "linf", "eps": EPS, "units": "raw"},
        "model": {"factory": "trees:net", "weights": "net.pt", "classes": CLASSES},
    }
    (folder / "trees.yaml").write_text(yaml.safe_dump(settings))
    return "project/trees.yaml"


def robust_error(eps, rows=slice(None)):
    gaps = WEIGHT[Y][:, None] - WEIGHT
    margins = (gaps * X[:, None]).sum(2) - eps * np.abs(gaps).sum(2)
    return (margins < 0).any(1)[rows].mean()


def job_of(config, *overrides):
    return _prepared(read(config, overrides), discover())[0]


def test_every_row_is_tested_and_the_run_can_be_used_again(config, store, capsys, no_pictures):
    code, out, errors = command(capsys, "evaluate", config, store, "--json")
    assert code == 0, errors
    result = json.loads(out)
    for level, eps in (("clean", 0), ("attacked", EPS), ("certified", EPS)):
        assert result["metrics"][f"target/test/{level}_error"] == pytest.approx(robust_error(eps))
    assert not result["warnings"] and "Nothing is known" in result["details"]["caveats"][0]

    uri, name = store.partition("=")[2], result["details"]["outside_model"]
    out = command(capsys, "compare", result["run_id"], "--tracking-uri", uri, "--json")[1]
    assert json.loads(out)["rows"][0]["method"] == name
    description = Store(uri).get(result["run_id"]).data.tags["mlflow.note.content"]
    assert description.startswith(f"{name} on ") and "with 120 test rows." in description

    Path("project/net.pt").unlink()
    code, out, errors = command(
        capsys, "evaluate", result["run_id"], "threat.eps=0.4", store, "--json"
    )
    metrics = json.loads(out)["metrics"]
    assert metrics["target/test/attacked_error"] == pytest.approx(robust_error(0.4))
    assert not any("/train/" in key for key in {*metrics, *result["metrics"]})
    shutil.rmtree("project")
    model = robust_transfer.load(result["run_id"], tracking_uri=store.partition("=")[2])
    assert not len(SeenRows.carried_by(model).digests)


def test_a_split_that_the_config_or_the_data_give_is_kept(config):
    assert len(job_of(config, "data.test_size=30").tasks.test) == 30
    assert len(job_of(config, "data.train_size=20").tasks.test) == 100
    marked = job_of(config, "data.path=project/marked.csv", "data.split_column=use")
    assert len(marked.tasks.test) == 80
    data = {"name": "arrays", "x": X, "y": Y, "test_only": True}
    with pytest.raises(InputError, match="no rows to train on"):
        prepare({"data": data, "threat": {"name": "linf", "eps": EPS}})


@pytest.mark.parametrize("present", [[0, 2], [1]])
def test_a_class_that_no_row_has_can_still_win(config, store, capsys, no_pictures, present):
    kept = np.isin(Y, present)
    pd.read_csv("project/rows.csv")[kept].to_csv("project/rows.csv", index=False)
    listed = "data.classes=[oak,elm,ash]"
    code, out, errors = command(capsys, "evaluate", config, listed, store, "--json")
    assert code == 0, errors
    for level in ("attacked", "certified"):
        found = json.loads(out)["metrics"][f"target/test/{level}_error"]
        assert found == pytest.approx(robust_error(EPS, kept))
    with pytest.raises(InputError, match="there is no class"):  # a misspelling drops no rows
        job_of(config, "data.classes=[oak,elms,ashes]")


def test_doubts_about_classes_and_settings_are_stated(config):
    assert "cannot err by choosing another" in job_of(config, "data.classes=[oak,elm]").warnings[-1]
    assert "'ash', 'elm', 'oak', in that order" in job_of(config, "model.classes=null").warnings[0]
    assert "attack had no effect" in job_of(config, "attack=fgsm").warnings[0]
    with pytest.raises(InputError, match="'oak' names several"):
        job_of(config, "model.classes=[oak,oak,elm]")
    with pytest.raises(InputError, match="needs one model"):
        job_of(config, "model=null")

    task, outputs = Task("", torch.tensor(X), torch.tensor(Y), tuple(CLASSES)), X @ WEIGHT.T
    (warning,) = misordered(torch.tensor(outputs[:, [1, 0, 2]]), task)
    assert "'oak' as 'elm', 'elm' as 'oak'" in warning
    for honest in (outputs, RANDOM.normal(size=X.shape), np.ones_like(X)):
        assert not misordered(torch.tensor(honest), task)
