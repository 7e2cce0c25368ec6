from datetime import time, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from robust_transfer import InputError

ROWS = np.arange(24)
FRAME = pd.DataFrame({"dose": [1.125, 2.375, 4.625] * 8, "y": ["ill", "well"] * 12})
DAYS = pd.date_range("2024-01-25", periods=24)[::-1]


@pytest.fixture
def read(load):
    """Load a frame as it is, or from a file with the given suffix."""

    def read(frame, form, **settings):
        source = {"frame": frame} if form == "frame" else {"path": f"t.{form}"}
        if form == "xlsx":
            book = openpyxl.Workbook()
            for row in [frame.columns, *frame.itertuples(index=False)]:
                book.active.append(list(row))
            book.save("t.xlsx")
        elif form == "parquet":
            frame.to_parquet("t.parquet")
        elif form == "csv":
            frame.to_csv("t.csv", index=False)
        return load("table", **source, label_column="y", **settings)

    return read


@pytest.mark.parametrize("form", ["xlsx", "frame"])
@pytest.mark.parametrize("decimal", ["auto", "comma"])
def test_the_decimal_mark_applies_only_to_text(read, in_file_order, form, decimal):
    frame = FRAME.assign(cost=[4.625, "1,5", 2] * 8, bmi=[20.5, 31.25] * 12)
    x, _ = in_file_order(read(frame, form, decimal=decimal))
    assert x[:3].tolist() == [[1.125, 4.625, 20.5], [2.375, 1.5, 31.25], [4.625, 2, 20.5]]


def test_the_time_format_leaves_stored_dates_alone(read):
    mixed = [day.strftime("%d/%m/%Y") if day.day % 2 else day for day in DAYS]
    for days, form, spelling in (
        (DAYS, "xlsx", "%d/%m/%Y"),
        (DAYS, "parquet", "%d/%m/%Y"),
        (mixed, "xlsx", "%d/%m/%Y"),
        (mixed, "frame", "%d/%m/%Y"),
        (DAYS.strftime("%d%m%Y").astype(int), "xlsx", "%d%m%Y"),
    ):
        frame = FRAME.assign(day=days)[:8]
        tasks = read(frame, form, time_column="day", time_format=spelling)
        assert sorted(tasks.positions["train"].tolist()) == [4, 5, 6, 7]


@pytest.mark.parametrize("form", ["csv", "xlsx"])
@pytest.mark.parametrize("column", ["dose", "y", "site", "smoker"])
def test_error_values_are_refused(read, form, column):
    frame = FRAME.assign(site="north", smoker=["yes", "no", "no"] * 8).astype(object)
    for error in ("#REF!", "#DIV/0!", "#NAME?", "#WERT!"):
        frame.loc[3:, column] = error
        with pytest.raises(InputError, match=f"row 5, column '{column}': '#.*spreadsheet's error"):
            read(frame, form, task_column="site")


def test_error_values_can_be_missing_or_dropped(read):
    for error, settings in (("#N/A", {}), ("#REF!", {"missing_values": ["#REF!"]})):
        frame = FRAME.assign(y=[error, *FRAME.y[1:]], broken="#NUM!")
        tasks = read(frame, "xlsx", missing="drop", drop="broken", **settings)
        assert "1 of 24 rows are dropped" in tasks.warnings[0]


def test_formulas_need_saved_values(read, load):
    frame = FRAME.assign(twice=[f"=A{row + 2}*2" for row in ROWS])
    with pytest.raises(InputError, match="row 2, column 'twice': the formula has no saved value"):
        read(frame, "xlsx")
    book = openpyxl.load_workbook("t.xlsx")
    book.active["D3"].number_format = "0.00"
    book.save("t.xlsx")
    assert load("table", path="t.xlsx", label_column="y", drop="twice").inputs.names == ("dose",)


def test_an_empty_task_column_is_named(read):
    with pytest.raises(InputError, match="task_column: the column 'site' is empty"):
        read(FRAME.assign(site=""), "csv", task_column="site", target_task="north")


def test_intervals_are_categories(read):
    tasks = read(FRAME.assign(band=pd.cut(ROWS % 4, [-1, 1, 3]), y=pd.qcut(ROWS, 2)), "frame")
    assert tasks.inputs.names == ("dose", "band=(-1, 1]", "band=(1, 3]")
    assert len(tasks.train.classes) == 2


@pytest.mark.parametrize("form", ["frame", "parquet"])
def test_a_named_index_is_no_feature(read, form):
    tasks = read(FRAME.set_axis(pd.Index(ROWS * 7 % 24, name="record")), form)
    assert tasks.inputs.names == ("dose",)
    assert "'record' is no feature" in tasks.warnings[0]


def test_identifiers_are_no_features(read):
    distinct = dict.fromkeys(["patient_id", "VisitID", "ID card", "lipid"], ROWS * 7 % 24 + 100)
    frame = FRAME.assign(**distinct, ward_id=ROWS % 2)
    tasks = read(frame, "csv")
    assert (tasks.inputs.names, len(tasks.warnings)) == (("dose", "lipid", "ward_id"), 3)
    assert read(frame, "csv", columns=["patient_id"]).inputs.names == ("patient_id",)


@pytest.mark.parametrize("form", ["frame", "parquet", "xlsx"])
def test_periods_and_durations_are_no_features(read, form):
    stays = [timedelta(hours=9 * (24 - row)) for row in range(24)]
    months = DAYS if form == "xlsx" else pd.period_range("2024-01", periods=24, freq="M")[::-1]
    frame = FRAME.assign(month=months, stay=stays, hour=[time(8), time(9)] * 12)
    tasks = read(frame, form)
    assert (tasks.inputs.names, len(tasks.warnings)) == (("dose",), 3)
    assert read(frame, form, time_column="month").positions["train"].min() == 12
    with pytest.raises(InputError, match="'stay' holds durations"):
        read(frame, form, columns=["stay"])
    with pytest.raises(InputError, match="label 'y' holds durations"):
        read(FRAME.assign(y=stays), form)


def test_files_that_a_folder_skips_are_named(load):
    Path("sites").mkdir()
    for name in ("north.csv", "south.csv", "sites.names", "README.txt"):
        FRAME.to_csv(f"sites/{name}", index=False)
    settings = {"path": "sites", "label_column": "y", "target_task": "north"}
    tasks = load("table", **settings)
    assert not tasks.warnings
    assert "'README.txt', 'sites.names'" in " ".join(tasks.notes)
    for name in ("east.txt", "south.csv.gz"):
        FRAME.to_csv(f"sites/{name}", index=False)
    assert "not read as tasks: 'east.txt', 'south.csv.gz'." in load("table", **settings).warnings[0]


def test_other_kinds_of_file_are_named(load):
    FRAME.to_csv("gzip.csv", compression="gzip")
    FRAME.to_csv("zip.csv", compression="zip")
    FRAME.to_parquet("parts", partition_cols=["y"])
    np.save("x.npy", ROWS)
    for path, cause in (
        ("gzip.csv", "is compressed"),
        ("zip.csv", "is a zip, but no Excel file"),
        ("parts", "is a partitioned Parquet table"),
        ("x.npy", "is an array"),
    ):
        with pytest.raises(InputError, match=cause):
            load("table", path=path, label_column="y")
    with pytest.raises(InputError, match=r"not an \.npz file\. Give \.npy"):
        load("arrays", path="x.npy")
