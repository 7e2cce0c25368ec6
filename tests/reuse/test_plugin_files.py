"""Editing a plugin file does not block the models that were made with it."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import robust_transfer
from small import command, plugin_file, small

THREAT = """
eps: float = 0.02

def contains(self, x, candidate):
    return ((candidate - x).abs() <= self.eps + 1e-6).all(dim=1)

def sample(self, x, generator):
    return x

def enclosure(self, x):
    return x - self.eps, x + self.eps

def project(self, x, candidate):
    return candidate.clamp(*self.enclosure(x))

def ascent(self, point, gradient):
    return self.eps * gradient.sign()
"""
SINE = """
def build(self, shape):
    return type("Sine", (torch.nn.Module,), {"forward": lambda _, x: x.sin()})()
"""
PLAIN = "def build(self, shape):\n    return torch.nn.Linear(shape[0], 3)"
EDITED = "raise SystemExit('The edited file ran.')"


@pytest.fixture
def run_and_edit(no_pictures, store, monkeypatch):
    def run(body, hook, **changes):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store.partition("=")[2])
        config = small(evaluation={"attacks": ["fgsm"]}, **changes)
        result = robust_transfer.run(config, plugins=[plugin_file(body, hook)])
        np.save("new.npy", np.random.default_rng(0).uniform(-0.3, 0.3, (5, 6)))
        before = robust_transfer.predict(result.run_id, "new.npy")
        Path("mine.py").write_text(EDITED)
        return result, before

    return run


def followed(capsys, *words):
    """The output of the command that the refusal prints."""
    code, _, errors = command(capsys, *words)
    assert code == 2 and "edited file ran" not in errors
    program, *again = shlex.split(errors.splitlines()[-1])
    code, out, errors = command(capsys, *again)
    assert (program, code) == ("robust-transfer", 0), errors
    return json.loads(out)


def test_a_model_of_known_layers_needs_no_plugin_file(run_and_edit, capsys):
    result, before = run_and_edit(PLAIN, "register_representations", representation="mine")
    assert robust_transfer.predict(result.run_id, "new.npy").equals(before)
    code, out, errors = command(capsys, "evaluate", result.run_id, "--json")
    assert code == 0, errors
    key = "target/test/attacked_error"
    assert json.loads(out)["metrics"][key] == result.metrics[key]


def test_the_printed_command_uses_the_runs_copy(run_and_edit, capsys):
    result, before = run_and_edit(THREAT, "register_threats", threat={"name": "mine"})
    assert command(capsys, "predict", result.run_id, "new.npy", "--no-certify")[0] == 0
    rows = followed(capsys, "predict", result.run_id, "new.npy", "--json")["rows"]
    assert [row["stable"] for row in rows] == before.stable.tolist()
    key = "target/test/certified_error"
    again = followed(capsys, "evaluate", result.run_id, "--json")
    assert again["metrics"][key] == result.metrics[key]


def test_a_folder_never_runs_code_unasked(run_and_edit, capsys):
    result, before = run_and_edit(SINE, "register_representations", representation="mine")
    with pytest.raises(robust_transfer.InputError, match=r"add plugins=\[") as refusal:
        robust_transfer.load(result.run_id)
    (copy,) = refusal.value.copies
    model = robust_transfer.load(result.run_id, plugins=[copy])
    logits = model(torch.from_numpy(np.load("new.npy")).float()).detach()
    np.testing.assert_allclose(logits.sigmoid()[:, 0], before.iloc[:, -2], atol=1e-6)

    shutil.copytree(Path(copy).parents[1] / "model", "handed on")
    shutil.copy(copy, "mine.py")  # the very file that the folder names
    rows = followed(capsys, "predict", "handed on", "new.npy", "--json")["rows"]
    assert [row["label"] for row in rows] == before.label.tolist()
