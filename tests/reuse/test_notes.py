"""`predict` says, and marks by row, what it had to change or has not seen before."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from clinic import linear_config, trained, visits
from oracle import rows
from small import command


def predicted(capsys, file):
    code, out, errors = command(capsys, "predict", "model", file)
    assert code == 0, errors
    return pd.read_csv(io.StringIO(out), keep_default_na=False), errors


def test_a_table_marks_what_was_imputed_unknown_or_far(capsys):
    trained(linear_config(visits()), folder="model")
    lines = ["50,east,0.1,TRUE", ",east,0.1,0", "50,roof,0.1,1", "5000,west,0.1,no", "NA,NA,NA,NA"]
    Path("new.csv").write_text("\n".join(["age,ward,dose,smoker", *lines]).replace("no", "FALSE"))
    found, said = predicted(capsys, "new.csv")
    assert found.notes.tolist()[:4] == ["", "imputed: age", "unknown: ward", "far: age"]
    assert found.notes[4] == "imputed: age; imputed: ward; imputed: dose; imputed: smoker"
    assert all(word in said for word in ("'age'", "'roof'", "new.csv", "4 of 5 rows have notes"))


def test_a_dataframes_empty_row_is_kept_and_marked(caplog):
    predictor = trained(linear_config(visits()))
    new = visits(4, seed=2)[1:].reindex([1, 7, 3])
    found = predictor.predict(new)
    assert found.notes.to_dict() == {
        1: "",
        7: "imputed: age; imputed: ward; imputed: dose; imputed: smoker",
        3: "",
    }
    assert "'dose'" in caplog.text


@pytest.mark.parametrize("shape", [(5,), (1, 5, 1)])
def test_arrays_far_outside_the_training_range_are_marked(capsys, shape):
    x, y = rows("binary")
    data = {"name": "arrays", "x": x.reshape(-1, *shape), "y": y, "layout": "as_is"}
    trained(linear_config(data), folder="model")
    new = np.full((4, 5), 0.5)
    new[1, 2], new[2, 0], new[3] = 1.2, -40, 255 * new[3]
    np.save("new.npy", new.reshape(-1, *shape))
    found, said = predicted(capsys, "new.npy")
    assert found.notes.tolist() == ["", "", "far", "far"]
    assert "2 of 4 rows have values far outside the training range" in said


def test_resized_images_are_marked(capsys):
    random = np.random.default_rng(0)

    def save(path, level, size=(8, 8)):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.normal(level, 20, size).clip(0, 255).astype("uint8")).save(path)

    for index in range(10):
        save(f"images/dark/{index}.png", 100)
        save(f"images/light/{index}.png", 156)
    for name, size in {"a": (8, 8), "b": (4, 4), "c": (8, 20)}.items():
        save(f"new/{name}.png", 150, size)
    threat = {"name": "l2", "eps": 0.1, "domain": [0, 1]}
    trained(linear_config({"name": "images", "path": "images"}, threat), folder="model")
    found, said = predicted(capsys, "new")
    assert found.row.tolist() == ["a.png", "b.png", "c.png"]
    assert found.notes.tolist() == ["", "resized", "resized"] and "resized" in said
    assert set(found.label) == {"light"}
