"""A plugin's layer and a plugin's algorithm, through training, storing and loading."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import robust_transfer
from robust_transfer.conformance.suite import check_plugins
from robust_transfer.errors import InputError
from robust_transfer.experiment.reuse.loading import model_folder
from robust_transfer.experiment.running.saving import store_model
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


OWN_NETWORK = """

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.activation = nn.Linear(6, 4), nn.ReLU()

    def forward(self, x):
        return self.activation(self.first(x))

@dataclass(frozen=True)
class Own:
    def build(self, shape):
        return Network()

@hookimpl
def register_representations():
    return {"own": Own}
"""


@pytest.mark.parametrize("change", ["adds weights", "keeps the weights"])
def test_a_representation_that_the_algorithm_changed_loads_as_it_was_trained(change):
    source = LORA.read_text()
    if change == "keeps the weights":
        source = source.replace("layer, nn.Linear", "layer, nn.ReLU")
        source = source.replace("LowRank(layer, self.rank)", "nn.Tanh()")
    Path("lora.py").write_text(source + OWN_NETWORK)
    config = small(algorithm={"name": "lora", **BRIEF}) | {"representation": "own"}
    learner, trained = learn(config, plugins=["lora.py"])
    store_model(Path("model"), learner.job, trained)
    loaded = robust_transfer.load(Path("model"), plugins=["lora.py"])
    torch.testing.assert_close(loaded(X), trained(X))


def test_an_algorithm_with_a_class_of_its_own_passes_the_check():
    assert [outcome.status for outcome in check_plugins(LORA)] == ["ok"]


def test_a_layer_from_another_file_is_also_refused_before_any_training(store, monkeypatch):
    head, rest = LORA.read_text().split("@dataclass")
    maker = "def low_rank(*arguments):\n    return LowRank(*arguments)\n"
    Path("my_layers.py").write_text(head.replace("self.down(x)", "self.down(x).sinh()") + maker)
    imports = head.partition("class LowRank")[0] + "from my_layers import low_rank\n"
    Path("lora.py").write_text(imports + "@dataclass" + rest.replace("LowRank", "low_rank"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(Fitter, "__call__", lambda *_: pytest.fail("It began to train."))
    with pytest.raises(InputError, match="cannot be stored: LowRank"):
        robust_transfer.run(
            small(algorithm={"name": "lora", **BRIEF}), [store], plugins=["lora.py"]
        )


def test_a_model_that_the_trial_misses_keeps_its_figures_and_weights(store, caplog, no_pictures):
    source = LORA.read_text().replace("self.down(x)", "self.down(x).sinh()")
    stage = 'fit(Stage("source", model, sources, self.source))'
    Path("lora.py").write_text(source.replace(stage, f"assert {stage}.steps"))
    config = small(algorithm={"name": "lora", **BRIEF}, evaluation={"attacks": ["fgsm"]})
    result = robust_transfer.run(config, [store], plugins=["lora.py"])
    assert "target/test/attacked_error" in result.metrics
    assert "it will not load: LowRank" in caplog.text
    with model_folder(result.run_id, uri(store)) as (folder, _):
        assert any("down.weight" in key for key in load_file(folder / "weights.safetensors"))
    with pytest.raises(InputError, match="could not be stored: LowRank"):
        robust_transfer.load(result.run_id, tracking_uri=uri(store))
