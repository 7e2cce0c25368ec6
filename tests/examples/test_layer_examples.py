"""A plugin's layer and a plugin's algorithm, through training, storing and loading."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robust_transfer
from robust_transfer.conformance.suite import check_plugins
from robust_transfer.errors import InputError
from robust_transfer.nn import unknown_layers
from robust_transfer.training.fitter import Fitter
from small import ROOT, learn, small

pytestmark = pytest.mark.usefixtures("own_layer_rules")
MISH, LORA = (ROOT / "examples" / name for name in ("mish_layer.py", "lora_algorithm.py"))
BRIEF = {"source": {"epochs": 3}, "target": {"epochs": 5}}
X = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))


def uri(store):
    return store.partition("=")[2]


def test_a_plugins_layer_is_trained_for_proofs_stored_and_certified(store, own_layer_rules):
    plugin = Path(shutil.copy(MISH, "mish_layer.py"))
    assert {outcome.status for outcome in check_plugins(plugin)} == {"ok"}
    source = {"objective": "certified", "epochs": 3}
    config = small(algorithm={"source": source, "target": {"lam": 0.01}})
    config["representation"] = {"name": "mish_mlp", "features": 8}
    result = robust_transfer.run(config, [store], plugins=[plugin])
    errors = [result.metrics[f"target/test/{kind}_error"] for kind in ("attacked", "certified")]
    assert errors[0] <= errors[1] <= errors[0] + 0.05
    trained = learn(config, plugins=[plugin])[1]

    own_layer_rules.forget()
    assert unknown_layers(nn.Mish()) == ["Mish"]
    loaded = robust_transfer.load(result.run_id, tracking_uri=uri(store))
    torch.testing.assert_close(loaded(X), trained(X))
    own_layer_rules.forget()
    assert robust_transfer.predict(result.run_id, np.array(X), tracking_uri=uri(store)).stable.any()

    plugin.write_text(plugin.read_text() + "\n# edited\n")
    with pytest.raises(InputError, match=r"mish_layer\.py has changed"):
        robust_transfer.load(result.run_id, tracking_uri=uri(store))


def test_a_lora_model_is_stored_as_known_layers_and_loads_without_its_plugin(store):
    plugin, config = Path(shutil.copy(LORA, "lora.py")), small(algorithm={"name": "lora", **BRIEF})
    result = robust_transfer.run(config, [store], plugins=[plugin])
    assert (
        result.metrics["target/test/certified_error"]
        == result.metrics["target/test/attacked_error"]
    )
    learner, trained = learn(config, plugins=[plugin])
    (update,) = (layer for layer in trained.modules() if type(layer).__name__ == "LowRank")
    (source,) = (layer for layer in learner.transferred.modules() if type(layer) is nn.Linear)
    assert update.up.weight.any() and torch.equal(update.base.module.weight, source.weight)
    plugin.unlink()
    loaded = robust_transfer.load(result.run_id, tracking_uri=uri(store))
    assert not unknown_layers(loaded)
    torch.testing.assert_close(loaded(X), trained(X))


def test_a_model_that_cannot_be_stored_is_refused_before_any_training(store, monkeypatch):
    Path("lora.py").write_text(LORA.read_text().replace("self.down(x)", "self.down(x).sinh()"))
    monkeypatch.setattr(Fitter, "__call__", lambda *_: pytest.fail("It began to train."))
    with pytest.raises(InputError, match=r"'lora'.*cannot be stored: LowRank .* calls sinh"):
        robust_transfer.run(
            small(algorithm={"name": "lora", **BRIEF}), [store], plugins=["lora.py"]
        )
