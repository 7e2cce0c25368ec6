"""An export is used as a stranger would: with onnxruntime and `encoding.json` alone."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import robust_transfer
from clinic import linear_config, trained, visits
from oracle import rows
from robust_transfer.experiment.reuse import export
from small import command

onnxruntime = pytest.importorskip("onnxruntime")


def exported(capsys, *options):
    code, out, errors = command(capsys, "export", "model", "out", *options)
    assert (code, errors) == (0, "") and "onnxruntime differs" in out
    session = onnxruntime.InferenceSession("out/model.onnx", providers=["CPUExecutionProvider"])
    return json.loads(Path("out/encoding.json").read_bytes()), lambda x: session.run(None, {"x": x})


def encoded(row, feature):
    value = row[feature["column"]]
    if pd.isna(value):
        return feature["if_missing"]
    return str(value).lower() == feature["equals"].lower() if "equals" in feature else value


def test_a_table_is_encoded_from_the_description_and_follows_the_threshold(capsys):
    trained(linear_config(visits(), decision={"threshold": 0.1}), folder="model")
    encoding, run = exported(capsys)
    new = visits(50, seed=1)
    new.loc[3, "ward"], new.loc[4, "ward"] = None, "roof"
    x = [[encoded(row, each) for each in encoding["features"]] for row in new.to_dict("records")]
    _, probabilities, indices = run(np.array(x, encoding["input"]["type"]))
    expected = robust_transfer.predict("out", new)
    np.testing.assert_allclose(probabilities[:, 1], expected.probability_1, atol=1e-5)
    assert [encoding["labels"][index] for index in indices] == expected.label.tolist()
    assert indices.tolist() == (probabilities[:, 1] > 0.1).tolist()
    assert not Path("out/rows.safetensors").exists()
    assert "already exists" in command(capsys, "export", "model", "out")[2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["images", "kernel"])
def test_other_models_are_exported(capsys, kind):
    x, y = rows("multiclass" if kind == "images" else "regression")
    settings = {"algorithm": {"name": "arerm", "hypothesis": "kernel", "target": {"epochs": 2}}}
    if kind == "images":
        x = np.random.default_rng(0).integers(0, 256, (40, 3, 8, 8), dtype="uint8")
        settings = {"algorithm": {"name": "scratch", "target": {"epochs": 1}}}
        settings["representation"] = {"name": "resnet", "channels": [4, 4], "batch_norm": True}
    data = {"name": "arrays", "x": x, "y": y}
    predictor = trained(linear_config(data, evaluation={"attacks": []}, **settings), folder="model")
    np.save("new.npy", x[:7])
    encoding, run = exported(capsys, "--rows", "new.npy")
    inputs = (x / 255 if kind == "images" else x).astype("float32")
    expected = predictor.model(torch.from_numpy(inputs)).detach()
    np.testing.assert_allclose(run(inputs)[0], expected, atol=1e-4)
    assert encoding["check"]["rows"] == 7


@pytest.mark.slow
def test_an_export_that_differs_is_not_written(capsys, monkeypatch):
    trained(linear_config(visits()), folder="model")
    forward = export._Outputs.forward
    monkeypatch.setattr(export._Outputs, "forward", lambda self, x: forward(self, x + 0.01))
    code, _, errors = command(capsys, "export", "model", "out")
    assert code == 2 and "differs from the stored one" in errors and not Path("out").exists()
