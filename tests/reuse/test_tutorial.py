"""The table tutorial's files and commands, taken from its page and run in order."""

import io
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from services import served_model
from small import ROOT, command

PAGE = (ROOT / "docs" / "tutorials" / "table.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_tutorial_leads_to_a_served_model(test_data, capsys, no_pictures):
    pytest.importorskip("onnxruntime")
    shutil.copy(test_data / "tables" / "heart.csv", ".")
    for name, text in re.findall(
        r"Save [^`]+ as `(\S+)`[^`]*(?:`null`[^`]*)?```\w+\n(.*?)```", PAGE, re.S
    ):
        Path(name).write_text(text)
    run_id, tables = "", []
    lines = re.findall(r"^\$ (.*)", PAGE, re.M)
    for line in (line for line in lines if line.startswith("robust-transfer")):
        words = shlex.split(line.replace("RUN_ID", run_id))[1:]
        code, out, errors = command(capsys, *words)
        assert code == 0, errors
        if ran := re.search(r"^Run (\w+)", out, re.M):
            run_id = ran[1]
        if words[0] == "predict":
            tables.append(pd.read_csv(io.StringIO(out), keep_default_na=False))
    from_run, from_folder = tables
    pd.testing.assert_frame_equal(from_run.drop(columns="radius"), from_folder)
    assert from_run.label.tolist()[:2] == [0, 1] and from_run.notes[2] == "far: age"

    (serve,) = (shlex.split(line)[3:] for line in lines if line.startswith("mlflow models serve"))
    with served_model(serve[: serve.index("--host")]) as ask:
        (answer,) = ask(Path("patient.json").read_text())["predictions"]
    assert answer == pytest.approx(from_folder.drop(columns="row").iloc[1].to_dict())
