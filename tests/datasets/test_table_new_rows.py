import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from robust_transfer import InputError
from robust_transfer.contracts.data import Inputs, ReadsInputs, ReadsNewRows
from robust_transfer_plugins.datasets.arrays import Arrays
from robust_transfer_plugins.datasets.images import Images
from robust_transfer_plugins.datasets.table import Table

ROWS = np.arange(60)
FRAME = pd.DataFrame(
    {
        "site": np.repeat(["north", "south"], 30),
        "age": pd.array([None if row % 11 == 3 else 30 + row % 40 for row in ROWS], "Int64"),
        "dose": pd.array([None if row % 13 == 5 else row % 7 / 8 for row in ROWS], "Float64"),
        "smoker": pd.array([None if row % 17 == 2 else row % 3 == 0 for row in ROWS], "boolean"),
        "insured": ROWS % 5 > 0,
        "flag": ROWS // 2 % 2,
        "ward": pd.Categorical([None if row == 9 else "abc"[row % 3] for row in ROWS]),
        "town": pd.array(
            [None if row == 40 else ["Ulm", "Köln"][row % 2] for row in ROWS], "string"
        ),
        "seen": pd.date_range("2024-01-01", periods=60),
        "y": ROWS % 4 < 2,
    }
)
SETTINGS = {"label_column": "y", "task_column": "site", "target_task": "north", "missing": "impute"}


@pytest.fixture
def inputs(load):
    return load("table", path=FRAME, **SETTINGS).inputs


def test_a_dataframe_gives_the_result_of_its_csv(load):
    untouched = FRAME.copy()
    FRAME.to_csv("t.csv", index=False)
    expected = load("table", path="t.csv", **SETTINGS)
    by_site = {site: part.drop(columns="site") for site, part in FRAME.groupby("site")}
    for source in ({"path": FRAME}, {"frame": FRAME}, {"path": by_site, "task_column": None}):
        tasks = load("table", **SETTINGS | source)
        assert tasks.inputs == expected.inputs
        assert (tasks.train.classes, tasks.labels) == (("False", "True"), (False, True))
        for ours, theirs in zip(
            *([*t.sources, t.train, t.test] for t in (tasks, expected)), strict=True
        ):
            assert torch.equal(ours.x, theirs.x)
            assert torch.equal(ours.y, theirs.y)
    assert FRAME.equals(untouched)


def test_every_row_can_train():
    tasks = Table(path=FRAME, **SETTINGS).load_for_training(torch.Generator())
    assert tasks.train.y.tolist() == FRAME.y[:30].tolist()


@pytest.mark.parametrize(
    ("values", "from_frame", "from_csv"),
    [
        ([3, 10], (3, 10), (3, 10)),
        ([-1.0, 1.0], (-1.0, 1.0), (-1.0, 1.0)),
        ([0.5, 2.0], (0.5, 2.0), (0.5, 2.0)),
        ([False, True], (False, True), (False, True)),
        (["1", "2"], ("1", "2"), (1, 2)),
        (["01", "02"], ("01", "02"), ("01", "02")),
        (["ill", "well"], ("ill", "well"), ("ill", "well")),
    ],
)
def test_labels_keep_their_type(load, values, from_frame, from_csv):
    frame = FRAME.assign(y=values * 30)
    frame.to_csv("t.csv", index=False)
    for path, expected in ((frame, from_frame), ("t.csv", from_csv)):
        assert json.dumps(load("table", path=path, **SETTINGS).labels) == json.dumps(expected)
    tasks = load("arrays", x=np.ones((60, 2)), y=np.array(values * 30))
    assert json.dumps(tasks.labels) == json.dumps(from_frame)


def test_true_and_false_are_one_and_zero(load, inputs):
    digits = FRAME.assign(smoker=FRAME.smoker.astype("Int64"), insured=FRAME.insured * 1.0)
    words = FRAME.assign(flag=np.where(FRAME.flag, "TRUE", "false"))
    expected = Table.read_new_rows(FRAME, inputs).x
    for frame in (digits, words, FRAME.assign(flag=FRAME.flag > 0)):
        frame.to_csv("new.csv", index=False)
        for source in (frame, Path("new.csv")):
            rows = Table.read_new_rows(source, inputs)
            assert torch.equal(rows.x, expected)
            assert {doubt.kind for doubt in rows.doubts} == {"imputed"}
    mixed = pd.concat([FRAME[:20], digits[20:].assign(y=FRAME.y * 1)]).astype(str)
    mixed.to_csv("t.csv", index=False)
    tasks, clean = (load("table", path=path, **SETTINGS) for path in ("t.csv", FRAME))
    assert torch.equal(tasks.test.x, clean.test.x)
    assert torch.equal(tasks.test.y, clean.test.y)


def test_doubts_are_marked_by_row_and_column(inputs):
    new = FRAME[[*FRAME][1:8]].iloc[[0, 1, 4, 6]].reset_index(drop=True).astype(object)
    new.loc[1, ["age", "ward"]] = 200, "z"
    new.loc[2, "age"] = 75  # outside the range, but not far
    new.loc[3] = None
    rows = Table.read_new_rows(new, inputs)
    everything = "; ".join(f"imputed: {column}" for column in new)
    assert rows.marks() == ["", "far: age; unknown: ward", "", everything]
    new[:2].to_csv("new.csv", index=False)
    message = Table.read_new_rows("new.csv", inputs).doubts[0].message
    assert message.startswith("new.csv, row 3, column 'age': '200' lies far outside")
    new.to_csv("new.csv", index=False)
    rows = Table.read_new_rows("new.csv", inputs)
    assert rows.names == ["2", "3", "4"]
    assert "1 empty rows, such as row 5, were skipped" in rows.doubts[-1].message


def test_an_encoding_without_ranges_is_read(inputs):
    columns = [{k: v for k, v in c.items() if k != "range"} for c in inputs.encoding["columns"]]
    older = Inputs(inputs.shape, encoding={**inputs.encoding, "columns": columns})
    assert Table.read_new_rows(FRAME[:1].assign(age=200), older).marks() == [""]


def test_resized_images_are_marked():
    Path("new").mkdir()
    for name, side in (("a", 8), ("b", 4)):
        Image.new("L", (side, side)).save(f"new/{name}.png")
    assert Images.read_new_rows(Path("new"), Inputs((1, 8, 8))).marks() == ["", "resized"]
    assert issubclass(Images, ReadsNewRows)
    assert issubclass(Arrays, ReadsInputs)


def test_very_many_categories_are_refused_or_capped(load):
    codes = [f"c{code}" for code in [*range(50_000), *[7] * 100]]
    frame = pd.DataFrame({"code": pd.Categorical(codes), "y": np.arange(len(codes)) % 2})
    with pytest.raises(InputError, match=r"'code' has 25,\d+ categories.*max_categories"):
        load("table", path=frame, label_column="y")
    tasks = load("table", path=frame, label_column="y", max_categories=1)
    assert tasks.inputs.names == ("code=c7",)
    assert tasks.train.x.sum() + tasks.test.x.sum() == 101
