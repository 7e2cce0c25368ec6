"""However a network is packaged, it is the same auxiliary model: trained on, stored and loaded."""

import json
import re
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

from oracle import rows
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.reuse.loading import load_folder
from robust_transfer.experiment.running.saving import store_model
from robust_transfer.training.digest import digest
from small import learn
from transfer import on_rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X = torch.tensor(rows("binary", seed=3)[0]).float()
PACKAGED = """
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def network(outputs=1, middle=nn.Tanh):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(5, 8), middle(), nn.Linear(8, outputs))
    for weight in net.parameters():  # so that half precision holds it exactly
        weight.data = weight.data.bfloat16().float()
    return net


class Wrap(nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x):
        return self.function(self.net, x)


def normed(net):
    net[0] = nn.utils.weight_norm(net[0])
    return net


def program(net, rows):
    shapes = {} if rows else {"dynamic_shapes": ({0: torch.export.Dim.AUTO},)}
    return torch.export.export(net.eval(), (torch.zeros(rows or 4, 5),), **shapes)


PACKAGES = {
    "sigmoid": lambda net: nn.Sequential(*net, nn.Sigmoid()),
    "in_place": lambda net: Wrap(net, lambda net, x: net(x.mul_(2) / 2)),
    "half": lambda net: net.half(),
    "logits": lambda net: Wrap(net, lambda net, x: SimpleNamespace(logits=net(x))),
    "pair": lambda net: Wrap(net, lambda net, x: (net[0](x), net(x).sigmoid())),
    "fixed": lambda net: Wrap(net, lambda net, x: net(x.view(12, 5))),
    "checkpointed": lambda net: Wrap(net, lambda n, x: checkpoint(n, x, use_reentrant=True)),
    "normed": normed,
    "scripted": torch.jit.script,
    "exported": lambda net: program(net, None),
    "static": lambda net: program(net, 6),
}
for name, package in PACKAGES.items():
    globals()[name] = lambda package=package: package(network(middle=nn.Hardswish))
"""
NETS = {"__name__": "packaged"}
exec(PACKAGED, NETS)
network, Wrap, PACKAGES = NETS["network"], NETS["Wrap"], NETS["PACKAGES"]


@pytest.fixture(autouse=True)
def factories():
    Path("packaged.py").write_text(PACKAGED)
    yield
    sys.modules.pop("packaged", None)


def function(job):
    (model,) = job.setup.auxiliary
    return nn.Sequential(model.inputs, model.body, model.head)


def trained_and_loaded(entry, expected, algorithm):
    settings = {"name": algorithm, "target": {"epochs": 2}}
    config = on_rows("binary", auxiliary=entry, attack="fgsm", algorithm=settings, baselines={})
    learner, model = learn(config)
    x = X.clone()
    torch.testing.assert_close(function(learner.job)(x), expected(X))
    store_model(Path("model"), learner.job, model)
    torch.testing.assert_close(load_folder(Path("model"))(x), model(x))
    assert torch.equal(x, X) and not torch.allclose(model(x), expected(X))
    return json.loads(Path("model/model.json").read_text())


@pytest.mark.parametrize("name", PACKAGES)
def test_a_live_model_of_known_layers_needs_nothing_to_load(name):
    stored = trained_and_loaded(PACKAGES[name](network()), network(), "arerm")
    assert "Opaque" not in json.dumps(stored) and stored["format"] == 1


@pytest.mark.parametrize("algorithm", ["arerm", "finetune"])
@pytest.mark.parametrize("name", PACKAGES)
def test_a_factory_of_unknown_layers_is_called_in_the_same_way_once_loaded(name, algorithm):
    expected = network(middle=nn.Hardswish)
    stored = trained_and_loaded({"factory": f"packaged:{name}"}, expected, algorithm)
    assert stored["format"] == (2 if "calling" in json.dumps(stored["graph"]) else 1)


@pytest.mark.parametrize(
    "last",
    [
        nn.Softmax(1),
        nn.LogSoftmax(1),
        nn.Sigmoid(),
        Wrap(None, lambda _, z: z.exp() / z.exp().sum(1, keepdim=True)),
    ],
)
def test_many_probabilities_give_the_margins_of_their_logits(last):
    net = network(3)
    job = prepare(on_rows("multiclass", auxiliary=nn.Sequential(net, last)))
    torch.testing.assert_close(function(job)(X).diff(), net(X).diff())
    assert any("seems to return probabilities" in w for w in job.warnings) == isinstance(last, Wrap)


@pytest.mark.parametrize(("kind", "returns"), [("regression", "auto"), ("binary", "logits")])
def test_a_sigmoid_stays_where_it_is_the_answer(kind, returns):
    net = nn.Sequential(network(), nn.Sigmoid())
    job = prepare(on_rows(kind, auxiliary={"model": net, "returns": returns}))
    torch.testing.assert_close(function(job)(X), net(X))


STATE = network().state_dict()
AVERAGE = {name: tensor / 2 for name, tensor in STATE.items()}


def under(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def from_file(saved, **keys):
    torch.save(saved, "w.pt")
    job = prepare(
        on_rows("binary", auxiliary={"factory": "packaged:network", "weights": "w.pt", **keys})
    )
    return function(job)(X), " ".join(job.warnings)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (under("module._orig_mod."), ""),
        ({"state_dict": under("_orig_mod.model.module.net."), "epoch": 3}, ""),
        ({name.replace(".", "._orig_mod."): t for name, t in STATE.items()}, ""),
        ({"weights": STATE, "optimizer": {"state": {0: {"exp_avg": X}}}}, ""),
        (
            {"ema": AVERAGE, "model": STATE},
            "under 'model' in w.pt, which also holds averaged weights under 'ema'",
        ),
        (
            {"state_dict_ema": AVERAGE, "state_dict": under("module."), "args": Namespace(lr=1)},
            "averaged weights under 'state_dict_ema'",
        ),
        (
            {"state_dict": under("swa.module.", AVERAGE) | under("net.")},
            "under 'state_dict.net'.*'state_dict.swa'",
        ),
        (
            STATE | under("model_ema.", AVERAGE),
            "at the top level.*averaged weights under 'model_ema'",
        ),
        (
            {"model": STATE, "ema": {"shadow_params": list(AVERAGE.values())}},
            "not the averaged ones",
        ),
        (under("net.") | {"normalize.mean": X[0]}, "has no place for normalize.mean"),
    ],
)
def test_a_checkpoint_gives_its_plain_weights_and_says_what_it_left(saved, said):
    outputs, warnings = from_file(saved)
    torch.testing.assert_close(outputs, network()(X))
    assert re.search(said, warnings) if said else "auxiliary" not in warnings, warnings


def test_the_averaged_weights_can_be_chosen():
    saved, averaged = {"ema": under("module.", AVERAGE), "model": STATE}, network()
    averaged.load_state_dict(AVERAGE)
    outputs, warnings = from_file(saved, weights_key="ema")
    torch.testing.assert_close(outputs, averaged(X))
    assert "auxiliary" not in warnings
    with pytest.raises(InputError, match="one of 'model', 'ema'"):
        from_file(saved, weights_key="swa")


def test_the_weights_of_a_deeper_model_are_refused():
    with pytest.raises(InputError, match=r"no place for model\.4\.weight"):
        from_file({"model": STATE | {"4.weight": X}})


def test_a_model_stored_in_format_2_still_loads(monkeypatch):
    folder = Path(__file__).parent / "format2"
    monkeypatch.syspath_prepend(folder)
    outputs = load_folder(folder / "model")(torch.eye(3, 5))
    torch.testing.assert_close(outputs[:, 0], torch.tensor([0.4598392, 0.3318967, 0.4482604]))


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()])
def test_logits_are_found_in_inference_mode_too(last):
    net = network(3, nn.Hardswish)
    packaged = Wrap(net, lambda net, x: last(net(x)).reshape(-1, 3).float().contiguous())
    found = function(prepare(on_rows("multiclass", auxiliary=packaged)))
    with torch.inference_mode():
        torch.testing.assert_close(found(X), net(X))


def test_an_exported_model_of_unknown_layers_has_a_digest_that_follows_its_weights():
    first, again, other = (NETS["exported"]().module() for _ in range(3))
    next(other.parameters()).data += 1
    assert digest(first) == digest(again) != digest(other)
