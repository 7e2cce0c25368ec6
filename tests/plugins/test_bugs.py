"""A bug in a plugin is reported by name, file and line."""

import sys
from pathlib import Path

import pytest

from robust_transfer.tracebacks import VARIABLE
from robust_transfer.tracking.store import Store
from small import command, plugin_file, small_file
from trouble import runs_of, uri_of

pytestmark = pytest.mark.usefixtures("no_pictures")
NETWORK = """
def build(self, shape):
    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x[:, :2])  # here
    return Net(shape[0], 3)
"""
BUGS = {
    "attack": ("attack", "def perturb(self, problem):\n    return problem.x @ problem.x  # here"),
    "parameters": ("attack", "def perturb(self):  # here\n    pass"),
    "dataset": ("data", "def load(self, generator):\n    open('nowhere.csv')  # here"),
    "representation": ("representation", NETWORK),
}


def line_of(file):
    return next(
        n for n, text in enumerate(Path(file).read_text().split("\n"), 1) if "# here" in text
    )


@pytest.mark.parametrize(("key", "body"), BUGS.values(), ids=BUGS)
def test_a_bug_is_named_in_place_of_its_traceback(capsys, store, key, body):
    kind = key.replace("data", "dataset")
    file = plugin_file(body, f"register_{kind}s")
    code, _, err = command(capsys, "run", small_file(), "--plugin", file, f"{key}=mine", store)
    assert code == 1 and "Traceback" not in err and VARIABLE in err
    assert f"error: The {kind} 'mine' failed in mine.py, line {line_of(file)}: " in err


def test_the_traceback_is_kept_and_can_be_asked_for(capsys, store, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    file, config = plugin_file(BUGS["attack"][1]), small_file(experiment=tmp_path.name)
    _, _, err = command(capsys, "run", config, "--plugin", file, "attack=mine", store)
    (run,) = runs_of(uri_of(store), tmp_path.name)
    with Store(uri_of(store)).artifact(run.info.run_id, "traceback.txt") as kept:
        for text in (err, kept.read_text()):
            assert "Traceback" in text and f'mine.py", line {line_of(file)}, in perturb' in text


def test_an_installed_plugin_is_named_too(capsys, tmp_path, monkeypatch):
    (package := tmp_path / "site" / "theirs").mkdir(parents=True)
    (package / "reading.py").write_text("def read():\n    return {}['rows']")
    body = "def load(self, generator):\n    from theirs.reading import read\n    read()"
    plugin_file(body, "register_datasets", name=package / "__init__.py")
    (info := package.with_name("theirs-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[robust_transfer]\ntheirs = theirs\n")
    monkeypatch.syspath_prepend(package.parent)
    _, _, err = command(capsys, "run", small_file(), "data=mine")
    del sys.modules["theirs"], sys.modules["theirs.reading"]
    assert "The dataset 'mine' failed in reading.py, line 2: KeyError: 'rows'" in err
