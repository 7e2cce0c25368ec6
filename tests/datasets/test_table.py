import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from robust_transfer import InputError
from robust_transfer.text import csv_safe, read_text
from robust_transfer_plugins.datasets import limits
from robust_transfer_plugins.datasets.table import Table

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "site": np.repeat(["01", "no", "NA", "Zürich"], 12),
        "dose mg": (RANDOM.random(48) * 3000).round(2),
        "jitter": [3.38e-5, *RANDOM.normal(size=47).round(4)],
        "smoker": ["yes", "no", "no"] * 16,
        "outcome": ["ill", "well"] * 24,
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
SETTINGS = {"label_column": "outcome", "task_column": "site", "target_task": "NA", "train_size": 6}


def csv(frame=FRAME, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def changed(row, column, value):
    frame = FRAME.astype(object)
    frame.loc[row, column] = value
    return csv(frame)


@pytest.fixture
def read(load):
    def read(content=CLEAN, **settings):
        Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load("table", **{"path": "t.csv", **SETTINGS, **settings})

    return read


@pytest.fixture
def assert_clean(in_file_order):
    def assert_clean(tasks):
        numbers = [FRAME["dose mg"], FRAME.jitter, FRAME.smoker == "no", FRAME.smoker == "yes"]
        expected = np.stack(numbers, axis=1).astype("f4")
        x, labels = in_file_order(tasks)
        assert np.array_equal(x, expected[24:36])
        assert labels == list(FRAME.outcome[24:36])
        assert [task.name for task in tasks.sources] == ["01", "no", "Zürich"]
        assert np.array_equal(tasks.sources[0].x, expected[:12])
        assert tasks.inputs.fixed == (2, 3)

    return assert_clean


FORMS = {
    "clean": CLEAN,
    "decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "thousands": csv(FRAME.assign(**{"dose mg": FRAME["dose mg"].map("{:,.2f}".format)})),
    "tabs": csv(sep="\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": csv(sep="\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "end-of-file mark": CLEAN + "\x1a",
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Visits, by outcome\n\n" + CLEAN,
    "padded title": "Outcome,,,,\n,,,,\n" + CLEAN,
    "sep line": "sep=;\n" + csv(sep=";"),
    "empty rows": CLEAN.replace("\nno,", "\n\n,,,,\n  \n,,\nno,") + "\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "case": CLEAN.replace("outcome", "OutCome").replace(",ill", ",ILL", 3).replace("NA,", "na,", 1),
    "quotes": csv(quoting=1),
    "spaces before quotes": csv(quoting=1).replace('","', '", "'),
    "long exponent": CLEAN.replace("3.38e-05", "3.38e-005"),
    "minus sign": CLEAN.replace(",-", ",−"),
    "index": FRAME.to_csv(),
    "named index": FRAME.to_csv(index_label="ID"),
    "index from R": FRAME.set_axis(range(1, 49)).to_csv(index_label=False),
    "trailing delimiters": CLEAN.replace("ill\n", "ill,\n"),
    "no final newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_files_give_the_clean_result(read, assert_clean, form):
    assert_clean(read(FORMS[form]))


def test_other_formats(load, read, assert_clean):
    FRAME.iloc[::-1].iloc[::-1].set_axis(RANDOM.permutation(48)).to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"about": ["x"], "by": ["y"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="visits", startrow=2, startcol=1)
    for source in ({"path": "t.parquet"}, {"path": "t.xlsx"}, {"frame": FRAME.set_index("site")}):
        assert_clean(load("table", **source, **SETTINGS))
    assert_clean(read(csv(header=False), header=list(FRAME)))
    assert_clean(read(csv(sep=" ").replace(" no", "   no"), delimiter="space"))


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zip"])
def test_compressed_files(load, assert_clean, ending, monkeypatch):
    path = Path(f"t.csv.{ending}")
    FRAME.to_csv(path, sep=";", decimal=",", encoding="cp1252", index=False)
    assert_clean(load("table", path=path, **SETTINGS))
    Path("sites").mkdir()
    for site, frame in FRAME.groupby("site"):
        frame.drop(columns="site").to_csv(f"sites/{site}.csv.{ending}", index=False)
    assert_clean(load("table", path="sites", label_column="outcome", target_task="NA"))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="limit of 1,000 bytes"):
        patch.setattr(limits, "MAX_TEXT_BYTES", 1000)
        load("table", path=path, **SETTINGS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=f"t.csv.{ending} cannot be read"):
        load("table", path=path, **SETTINGS)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file(encoding):
    text = "1.25,no\n" * 100_000 + "2,Köln\n"
    Path("t.csv").write_bytes(text.encode(encoding))
    assert read_text(Path("t.csv"), max_bytes=10**7) == text


def test_one_file_a_task(load, assert_clean):
    Path("sites").mkdir()
    for index, (site, frame) in enumerate(FRAME.groupby("site")):
        columns = frame.drop(columns="site")
        text = csv(columns.iloc[:, ::-1], sep=";", decimal=",") if index else csv(columns)
        Path(f"sites/{site}.csv").write_text(text, "utf-8")
    settings = {"label_column": "outcome", "target_task": "NA"}
    named = {site: f"sites/{site}.csv" for site in FRAME.site}
    for path in ("sites", named, list(named.values())):
        assert_clean(load("table", path=path, **settings))
    Path("sites/no.csv").write_text(csv(FRAME.drop(columns=["site", "jitter"])))
    with pytest.raises(InputError, match=r"no\.csv has no column 'jitter'"):
        load("table", path="sites", **settings)


def test_columns_are_chosen_dropped_and_never_lost_silently(read):
    assert read(columns=["Jitter", "dose mg"]).inputs.names == ("jitter", "dose mg")
    assert read(drop="smoker").inputs.names == ("dose mg", "jitter")
    extra = FRAME.assign(who=[f"p{i}" for i in range(48)], day="2024-01-31", ward=[7, 10] * 24)
    tasks = read(csv(extra), categorical="ward", drop="smoker")
    assert tasks.inputs.names == ("dose mg", "jitter", "ward=7", "ward=10")
    assert [re.search("'(.*?)'", warning)[1] for warning in tasks.warnings] == ["who", "day"]


def test_labels(read):
    for labels, classes in (
        (["1", "1.0", "2", "10"], ("1", "2", "10")),
        (["01", "1", "02", "02"], ("01", "1", "02")),
        (["none", "mild", "none", "None"], ("mild", "none")),
    ):
        assert read(csv(FRAME.assign(outcome=labels * 12))).train.classes == classes
    cased = csv(FRAME.assign(outcome=["a", "A"] * 24))
    assert read(cased, match_case=True).train.classes == ("A", "a")
    assert read(label_column="jitter").train.kind == "regression"
    cut = read(label_column="jitter", threshold=0).sources[0]
    assert cut.y.tolist() == (FRAME.jitter[:12] >= 0).tolist()


def test_splits_by_column(read):
    days = pd.date_range("2024-01-25", periods=48)[::-1]
    for spelt, form in ((days, None), (days.strftime("%d/%m/%Y"), "%d/%m/%Y")):
        tasks = read(csv(FRAME.assign(day=spelt)), time_column="day", time_format=form)
        assert sorted(tasks.positions["train"].tolist()) == list(range(30, 36))
    marks = [""] * 24 + ["Train"] * 8 + ["test"] * 4 + [""] * 12
    tasks = read(csv(FRAME.assign(use=marks)), split_column="use")
    assert sorted(tasks.positions["test"].tolist()) == [32, 33, 34, 35]
    tasks = read(csv(FRAME.assign(who=np.arange(48) // 3)), group_column="who")
    assert len(set((tasks.positions["train"] // 3).tolist())) == 2


def test_imputation_reads_only_source_rows(read, in_file_order):
    tasks = read(changed(25, "dose mg", "n/a"), missing="impute")
    median = FRAME["dose mg"][FRAME.site != "NA"].median()
    assert in_file_order(tasks)[0][1, 0] == pytest.approx(median)
    assert "1 missing values in 'dose mg'" in tasks.warnings[0]
    alone = read(changed(25, "jitter", ""), missing="impute", source_tasks=[])
    rows = [row for row in alone.positions["train"].tolist() if row != 25]
    assert in_file_order(alone)[0][1, 1] == pytest.approx(FRAME.jitter[rows].median())


@pytest.mark.parametrize("cell", ["", "?"])
def test_a_gap_names_the_setting_that_fills_it_and_no_impossible_cure(read, cell):
    with pytest.raises(InputError, match=r"row 27, .*Add data\.missing=impute") as error:
        read(changed(25, "dose mg", cell))
    assert ("data.missing_values" in str(error.value)) == bool(cell)


def test_dropped_rows_are_counted(read):
    tasks = read(changed(25, "jitter", -999), missing="drop", missing_values=["-999"])
    assert set(torch.cat(list(tasks.positions.values())).tolist()) == set(range(24, 36)) - {25}
    assert "1 of 48 rows" in tasks.warnings[0]
    copies = pd.concat([FRAME, FRAME[24:27], FRAME[30:32].assign(site="no")])
    tasks = read(csv(copies), duplicates="drop")
    assert [len(task) for task in (*tasks.sources, tasks.test)] == [12, 12, 12, 6]
    assert "5 of 53 rows" in tasks.warnings[0]


def test_noise_leaves_categories_alone(read):
    source = read(augment={"noise": 0.1}).sources[0]
    noisy = source.augment(source.x, torch.Generator().manual_seed(0))
    assert torch.equal(noisy[:, 2:], source.x[:, 2:])
    assert 0.03 < (noisy - source.x)[:, 0].std() / FRAME["dose mg"].std() < 0.2


def test_new_rows_are_read_like_the_old(read):
    inputs = read(missing="impute").inputs
    assert json.loads(json.dumps(inputs.encoding)) == inputs.encoding
    Path("t.csv").unlink()
    Path("new.csv").write_text("Smoker;extra;JITTER;dose mg\nYES;a;0,5;7\n\n;b;1;8\nex;c;2;9\n")
    with pytest.warns(UserWarning, match="new.csv") as doubts:
        x, names = Table.read_inputs(Path("new.csv"), inputs)
    assert "row 5, column 'Smoker': 'ex' is a new category" in str(doubts[1].message)
    assert x.tolist() == [[7, 0.5, 0, 1], [8, 1, 1, 0], [9, 2, 0, 0]]
    assert names == ["2", "4", "5"]
    with pytest.raises(InputError, match="row 4, column 'Smoker'"), pytest.warns(UserWarning):
        Table.read_inputs(Path("new.csv"), read().inputs)


AMBIGUOUS = "a;outcome\n" + "1.234;x\n2.345;y\n" * 9
ALONE = {"task_column": None, "target_task": None}


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CLEAN, {"label_column": "outcom"}, "no column 'outcom'. Did you mean 'outcome'"),
        (CLEAN, {"drop": "jiter"}, "Did you mean 'jitter'"),
        (CLEAN, {"target_task": "Zurich"}, "Did you mean 'Zürich'"),
        (CLEAN, {"kind": "regression"}, "row 2, column 'outcome': 'ill' is not a number"),
        (CLEAN, {"time_column": "smoker"}, "not a date"),
        (CLEAN, {"path": "t.cvs"}, "Did you mean 't.csv'"),
        ("Title\n\n" + changed(3, "jitter", ""), {}, "row 7, column 'jitter': an empty cell"),
        (changed(3, "outcome", "NA"), {}, "row 5, column 'outcome': 'NA' is a missing"),
        (changed(3, "jitter", "-inf"), {}, "row 5, column 'jitter': '-inf' is infinite"),
        (changed(3, "jitter", "1e60"), {}, "too large"),
        (changed(3, "jitter", "O.5"), {}, "row 5, column 'jitter': 'O.5' is not a number"),
        (changed(3, "jitter", "0,5"), {}, "'0,5' is not a number"),
        (csv(FRAME.assign(jitter="5%")), {}, "'5%' is not a plain number"),
        (csv(FRAME.assign(outcome="ill")), {}, "only one class"),
        (CLEAN[:-12], {}, "row 49: 3 cells under a header of 5"),
        (CLEAN.replace("3.38e-05", "0,5"), {}, "row 2: 6 cells"),
        (CLEAN.replace(",well", ',"well', 1), {}, "quotation mark"),
        (CLEAN.replace("jitter", "smoker"), {}, "more than one column 'smoker'"),
        (csv(header=False), {}, "no column 'outcome'"),
        (CLEAN.split("\n")[0], {}, "no rows"),
        ("", {}, "is empty"),
        (" \n\n", {}, "is empty"),
        (bytes(range(256)), {}, "not text"),
        (CLEAN.replace("yes", "yes\0", 1), {}, "not text"),
        (b"PK\3\4junk", {}, "cannot be read as Excel"),
        (b"PAR1junk", {}, "cannot be read as Parquet"),
        (AMBIGUOUS, ALONE, "row 2, column 'a': '1.234' could have a decimal mark"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_mistakes_are_named(read, content, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content, **settings)


def test_a_setting_settles_the_decimal_mark(read):
    assert read(AMBIGUOUS, **ALONE, decimal="comma").test.x.max() == 2345
    assert read(AMBIGUOUS, **ALONE, decimal="point").test.x.max() == pytest.approx(2.345)


@pytest.mark.parametrize("limit", ["MAX_TEXT_BYTES", "MAX_BYTES", "MAX_FEATURES"])
def test_limits(read, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(InputError, match="limit of 3"):
        read()


def test_text_stays_text_in_a_spreadsheet():
    for formula in ("=1+1", " @SUM(A1)", "-2+3", "+cmd", "\t=1"):
        assert csv_safe(formula) == f"'{formula}"
    for plain in ("-1", "+2.5e-3", "a=b", ""):
        assert csv_safe(plain) == plain
