"""A stored model needs nothing that it was built from, but for a factory of unknown layers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression

import robust_transfer
from oracle import rows
from robust_transfer.errors import InputError
from robust_transfer.experiment.reuse.loading import load_folder
from robust_transfer.experiment.running import training
from robust_transfer.experiment.running.saving import store_model
from small import learn
from transfer import FACTORIES, GOOD, linear, on_rows, quick

X = torch.tensor(rows("binary", seed=3)[0]).float()
BRIEF = {"target": {"epochs": 2}}
LOAD_AGAIN = """
import json, sys
import mlflow.pyfunc, robust_transfer
from safetensors.torch import load_file, save_file

uri, *runs = sys.argv[1:]
x = load_file("x.safetensors")["x"].clone()
outputs = {run: robust_transfer.load(run, tracking_uri=uri)(x).detach() for run in runs}
save_file(outputs, "outputs.safetensors")
mlflow.set_tracking_uri(uri)
models = {run: mlflow.pyfunc.load_model(f"runs:/{run}/model") for run in runs}
print(json.dumps({run: list(model.predict(x.numpy())["label"]) for run, model in models.items()}))
"""


@pytest.fixture
def nets():
    Path("nets.py").write_text(FACTORIES)
    namespace = {"__name__": "nets"}
    exec(FACTORIES, namespace)
    for name in ("plain", "unusual"):
        torch.save(namespace[name]().state_dict(), f"{name}.pt")
    yield namespace
    sys.modules.pop("nets", None)


@pytest.fixture
def trained(monkeypatch):
    """The outputs of each run's model as it was in memory, before it was stored."""
    outputs = []

    def store(folder, job, model, decision):
        outputs.append(model(X).detach())
        store_model(folder, job, model, decision)

    monkeypatch.setattr(training, "store_model", store)
    return outputs


def entry(factory):
    return {"factory": f"nets:{factory}", "weights": f"{factory}.pt"}


@pytest.mark.parametrize("factory", ["plain", "unusual"])
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": {"beta": "learned", **BRIEF}},
        {"algorithm": {"biased": True, **BRIEF}},
        {"algorithm": {"hypothesis": "two_layer", **BRIEF}},
        {"algorithm": {"hypothesis": "kernel", **BRIEF}},
        {"algorithm": {"name": "psat", "batch_size": 20, "hypothesis": "kernel"}},
        {"algorithm": {"name": "finetune", **BRIEF}},
        {"algorithm": {"name": "mtrl", **BRIEF}, "representation": "pretrained"},
    ],
)
def test_every_kind_of_model_is_rebuilt_exactly(nets, factory, settings):
    learner, model = learn(on_rows("binary", auxiliary=entry(factory), attack="fgsm", **settings))
    store_model(Path("model"), learner.job, model)
    Path(f"{factory}.pt").unlink()
    if factory == "unusual":
        assert torch.equal(load_folder(Path("model"))(X), model(X))
    Path("nets.py").unlink()
    del sys.modules["nets"]
    if factory == "plain":
        assert torch.equal(load_folder(Path("model"))(X), model(X))
    else:
        with pytest.raises(InputError, match=f"'nets:{factory}' cannot be imported"):
            load_folder(Path("model"))


def test_an_earlier_run_is_a_source_and_its_rows_are_not_fresh(store, trained):
    first = robust_transfer.run(on_rows("binary", **quick(store, algorithm="arerm")))
    config = on_rows("binary", **quick(store, auxiliary=first.run_id, algorithm="auxiliary"))
    second = robust_transfer.run(config)
    torch.testing.assert_close(*trained)
    assert "40 of the 40 training rows" in " ".join(second.warnings)
    with pytest.raises(InputError, match=r"auxiliary: .*no run"):
        robust_transfer.run({**config, "auxiliary": "0" * 32})


def test_baselines_reuse_the_models_trained_on_sources(store):
    data = {"name": "synthetic", "dimension": 6, "sources": 1, "source_size": 40, "test_size": 40}
    settings = quick(store, auxiliary="sources", baselines={"auxiliary": {}})
    algorithm = {"source": {"epochs": 2}, **BRIEF}
    result = robust_transfer.run(
        on_rows("binary", algorithm=algorithm, **settings) | {"data": data}
    )
    from robust_transfer.tracking.store import Store

    baseline = Store(settings["tracking"]["uri"]).get(result.baselines["auxiliary"]["run_id"])
    assert baseline.data.tags["reused.pretrain/source"] == result.run_id


@pytest.mark.slow
def test_a_new_process_needs_neither_the_weights_nor_the_earlier_run(
    nets, store, trained, tmp_path
):
    old_store = f"sqlite:///{tmp_path}/old/mlflow.db"
    settings = quick(f"={old_store}", auxiliary=entry("unusual"), algorithm=BRIEF)
    earlier = robust_transfer.run(on_rows("binary", **settings))
    kernel = {"name": "polynomial", "approximation": "random", "features": 8}
    cases = [
        ({"run": earlier.run_id, "store": old_store}, {"name": "finetune", **BRIEF}),
        (entry("plain"), {"name": "psat", "hypothesis": "kernel", "kernel": kernel}),
        ([LogisticRegression().fit(*rows("binary")), linear(GOOD)], {"beta": "learned"}),
        ({"model": nets["unusual"](), "factory": "nets:unusual"}, BRIEF),
    ]
    runs = [
        robust_transfer.run(on_rows("binary", **quick(store, auxiliary=a, algorithm=b))).run_id
        for a, b in cases
    ]
    shutil.rmtree("old")
    for name in ("plain.pt", "unusual.pt"):
        Path(name).unlink()
    Path("elsewhere").mkdir()
    save_file({"x": X}, "elsewhere/x.safetensors")
    call = [sys.executable, "-c", LOAD_AGAIN, store.partition("=")[2], *runs]
    done = subprocess.run(call, cwd="elsewhere", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    outputs, labels = load_file("elsewhere/outputs.safetensors"), json.loads(done.stdout)
    for run, expected in zip(runs, trained[1:], strict=True):
        assert torch.equal(outputs[run], expected)
        assert labels[run] == np.where(expected[:, 0] > 0, 1, 0).tolist()
