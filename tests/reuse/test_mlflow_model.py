"""The MLflow model: its signature, its environment, and a real server on loopback."""

import json
from importlib import metadata
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from mlflow.pyfunc.scoring_server import invocations

import robust_transfer
from clinic import linear_config, trained, visits
from oracle import rows
from robust_transfer.experiment.reuse.conformal import Calibration
from services import served_model


def test_the_signature_and_environment_describe_the_model():
    predictor = trained(linear_config(visits()), folder="model")
    new = visits(20, seed=1).drop(columns="ill")
    Calibration(torch.ones(9)).save(Path("model"))
    model, options = mlflow.pyfunc.load_model("model"), {"radius": True, "coverage": 0.9}
    signature, found = model.metadata.signature, model.predict(new, params=options)
    assert signature.inputs.input_names()[-4:] == list(new)
    assert signature.outputs.input_names() == list(found)
    assert signature.outputs.inputs[0].type.to_pandas() == found.label.dtype == "int64"
    expected = predictor.predict(new, radius=True).drop(columns="row")
    pd.testing.assert_frame_equal(found.drop(columns="conformal_set"), expected)
    served = answer(
        model, json.dumps({"inputs": predictor.read(new).x.tolist(), "params": options})
    )
    assert served.conformal_set.tolist() == found.conformal_set.tolist()
    pins = Path(mlflow.pyfunc.get_model_dependencies("model")).read_text().split()
    assert f"robust-transfer=={metadata.version('robust-transfer')}" in pins
    assert yaml.safe_load(Path("model/conda.yaml").read_text())["dependencies"][-1] == {"pip": pins}


def test_an_image_model_takes_any_type_of_array_but_no_file_name():
    x = np.random.default_rng(0).integers(0, 256, (40, 6, 6, 3), dtype="uint8")
    data = {"name": "arrays", "x": x, "y": rows("binary")[1]}
    expected = trained(linear_config(data), folder="model").predict(x).probability_1
    model = mlflow.pyfunc.load_model("model")
    for form in (x, x / 255, (x / 255).astype("float32").transpose(0, 3, 1, 2)):
        np.testing.assert_allclose(model.predict(form).probability_1, expected, atol=1e-5)
    np.save("new.npy", x)
    with pytest.raises(robust_transfer.InputError, match="has shape"):
        model._model_impl.predict("new.npy")


def answer(model, body, kind="application/json"):
    """What a server would say, without starting one."""
    response = invocations(body, kind, model, model.metadata.get_input_schema()).response
    return pd.DataFrame(json.loads(response)["predictions"])


def test_a_table_model_takes_raw_or_encoded_arrays_of_the_right_width_only():
    predictor = trained(linear_config(visits()), folder="model")
    model, new = mlflow.pyfunc.load_model("model"), visits(20, seed=1).drop(columns="ill")
    expected, x = predictor.predict(new).probability_1, predictor.read(new).x.numpy()
    for form in (new[new.columns[::-1]], new.to_numpy(), x, x.tolist()):
        np.testing.assert_allclose(model.predict(form).probability_1, expected)
    served = answer(model, json.dumps({"inputs": x.tolist()}))
    np.testing.assert_allclose(served.probability_1, expected)
    with pytest.raises(robust_transfer.InputError, match="shape"):
        model.predict(np.hstack([x, x]))
    with pytest.raises(robust_transfer.InputError, match="ward"):
        model.predict(new.drop(columns="ward"))


def test_a_model_of_arrays_takes_frames_lists_and_csv():
    x, y = (np.asarray(part) for part in rows("binary"))
    predictor = trained(linear_config({"name": "arrays", "x": x, "y": y}), folder="model")
    model, expected = mlflow.pyfunc.load_model("model"), predictor.predict(x).probability_1
    frame = pd.DataFrame(x).add_prefix("sensor")
    found = [model.predict(form) for form in (frame, pd.DataFrame(x), x.tolist())]
    for table in (*found, answer(model, frame.to_csv(index=False), "text/csv")):
        np.testing.assert_allclose(table.probability_1, expected, atol=1e-6)


@pytest.mark.slow
def test_a_served_model_takes_text_and_gaps_and_follows_its_threshold():
    predictor = trained(linear_config(visits(), decision={"threshold": 0.1}), folder="model")
    new = visits(30, seed=1).drop(columns="ill")
    new.loc[3, "ward"], new.loc[4, "ward"] = None, "roof"
    expected = predictor.predict(new).drop(columns="row")
    records = json.loads(new.to_json(orient="records"))
    split = json.loads(new.to_json(orient="split", index=False))
    with served_model(["-m", "model", "--env-manager", "local"]) as ask:
        for body in ({"dataframe_records": records}, {"dataframe_split": split}):
            found = pd.DataFrame(ask(json.dumps(body))["predictions"])
            pd.testing.assert_frame_equal(found, expected)
        blank = ask(json.dumps({"dataframe_records": [dict.fromkeys(new)]}))["predictions"]
        assert blank[0]["notes"] == "imputed: age; imputed: ward; imputed: dose; imputed: smoker"
        refused = ask(json.dumps({"dataframe_records": [{**records[1], "age": "old"}]}))
        assert "'old'" in json.dumps(refused)
