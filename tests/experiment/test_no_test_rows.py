"""A run that trains on every label, and estimates its errors by cross-validation."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import robust_transfer
from clinic import linear_config, visits
from robust_transfer.config.convert import to_yaml
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.cross_validation import cross_validate
from small import command, learn, small


def test_run_compare_and_predict(capsys, store, no_pictures):
    config = linear_config(visits(60), experiment="no-test-rows", bounds=["auto"])
    config["data"] |= {"path": "visits.csv", "test_size": 0}
    config["baselines"] = {"stiff": {"algorithm": {"lam": 10}}}
    Path("all.yaml").write_text(to_yaml(config))
    code, out, _ = command(capsys, "run", "all.yaml", store)
    text = " ".join(out.split())
    assert code == 0 and "60 labels, 0 test rows" in text and "Cross-validated error" in text
    assert "estimates, not guarantees" in text and "true error" not in text
    run = text.split("Run ")[-1][:32]
    tested = robust_transfer.run("all.yaml", [store, "data.test_size=null", "baselines={}"])

    uri = ("--tracking-uri", store.partition("=")[2])
    code, out, _ = command(capsys, "compare", run, tested.run_id, *uri, "--json")
    rows = {row["run_ids"][0]: row for row in json.loads(out)["rows"]}
    ours = rows[run]
    assert code == 0 and ours["block"] != rows[tested.run_id]["block"] and not ours["bracket"]
    assert 0 < ours["metrics"]["target/cv/certified_error"]["mean"] < 0.6
    assert not any(key.startswith(("target/test", "guarantee")) for key in ours["metrics"])
    code, out, _ = command(capsys, "compare", run, *uri, "--html", "page.html")
    assert code == 0 and "estimates from cross-validation" in " ".join(out.split())
    assert "estimates from cross-validation" in Path("page.html").read_text()
    assert command(capsys, "predict", run, "visits.csv", *uri)[0] == 0
    code, _, errors = command(capsys, "evaluate", run, "threat.eps=0.1", store)
    assert code == 2 and "no test rows" in errors


def test_the_estimate_is_not_the_training_error():
    """With random labels and more features than rows, training is perfect and a guess is not."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(40, 60))).add_prefix("x").assign(ill=[0, 1] * 20)
    config = linear_config(frame, {"name": "linf", "eps": 0.001})
    learner, model = learn(config, "data.train_fraction=1")
    rows = learner.job.tasks.train
    assert len(rows) == 40 and ((model(rows.x)[:, 0] > 0) == rows.y).all()
    assert cross_validate(learner)[0]["target/cv/certified_error"] > 0.3


def test_regression_is_close_to_what_test_rows_measure():
    data = {"kind": "regression", "train_size": 200, "test_size": 2000}
    learner, model = learn(small(data=data, evaluation={"attacks": []}))
    test = learner.job.tasks.test
    rmse = float((model(test.x)[:, 0].detach() - test.y).square().mean().sqrt())
    assert cross_validate(learner)[0]["target/cv/clean_rmse"] == pytest.approx(rmse, rel=0.15)


def test_copies_and_groups_that_would_flatter_it_are_reported():
    frame = pd.concat([visits(41).fillna(0.5)] * 2)
    job = prepare(linear_config(frame), ["data.test_size=0"])
    assert any("In a fold of cross-validation" in caveat for caveat in job.tasks.caveats)
    config = linear_config(visits(60).assign(patient=np.arange(60) // 3))
    assert "'patient'" in prepare(config, ["data.test_size=0"]).tasks.caveats[0]
    job = prepare(config, ["data.test_size=0", "data.group_column=patient"])
    assert len(job.tasks.train) == 60 and "tied by group" in job.tasks.caveats[0]


def test_other_kinds_of_data_can_go_without_test_rows():
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(12, 8, 8), dtype=np.uint8)
    for index, image in enumerate(pixels):
        (folder := Path("images", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    np.savez("rows.npz", x=pixels[:, None], y=np.arange(12) % 2)
    for data in (
        {"name": "images", "path": "images"},
        {"name": "arrays", "path": "rows.npz"},
        {"name": "arrays", "path": "rows.npz", "stream": True},
        {"name": "digits", "sources": 0, "train_size": 12},
        {"name": "synthetic", "train_size": 12},
    ):
        config = {"data": data | {"test_size": 0}, "threat": {"name": "linf", "eps": 0.01}}
        tasks = prepare(config).tasks
        assert (len(tasks.train), len(tasks.test)) == (12, 0)
    with pytest.raises(InputError, match="curve needs test rows"):
        prepare(config, ["evaluation.curve=true"])
