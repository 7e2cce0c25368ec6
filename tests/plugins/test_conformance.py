import os
import subprocess
import sys
from pathlib import Path

import pytest

from robust_transfer.conformance.suite import check_entry, check_plugins, to_check
from robust_transfer.contracts import PROTOCOLS
from robust_transfer.experiment.prepare import prepare
from robust_transfer.hooks import KINDS
from robust_transfer.registry import discover
from small import command, plugin_file

REGISTRY = discover()
# These depend on the user's files, or on an extra.
MAY_SKIP = {"dataset"}
MAY_SKIP_BY_NAME = {"foolbox", "pretrained"}
# AutoAttack has no short setting. Its own tests shorten it.
ENTRIES = [
    pytest.param(
        entry,
        id=f"{entry.kind}-{entry.name}",
        marks=[pytest.mark.slow] * (entry.kind == "certifier"),
    )
    for entry in to_check(REGISTRY)
    if entry.name != "autoattack"
]


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_built_in_keeps_its_contract(entry):
    outcome = check_entry(entry, REGISTRY)
    may_skip = entry.kind in MAY_SKIP or entry.name in MAY_SKIP_BY_NAME
    assert outcome.status == "ok" or (may_skip and outcome.status == "skipped"), outcome.detail


@pytest.mark.parametrize("kind", PROTOCOLS)
def test_a_scaffold_passes_the_check_and_fits_the_quickstart(kind, capsys):
    code, out, _ = command(capsys, "plugins", "new", kind, "my_idea")
    assert code == 0
    assert {outcome.status for outcome in check_plugins(Path("my_idea.py"))} == {"ok"}
    overrides = out.splitlines()[-1].split("my_idea.py ")[1].replace('"', "").split()
    assert prepare("quickstart", overrides, ["my_idea.py"]).registry.names(kind).count("my_idea")


@pytest.mark.slow
def test_the_scaffolded_test_passes(capsys):
    command(capsys, "plugins", "new", "attack", "my-attack")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True, env=environment
    )
    assert "2 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("name", ["taken", "pgd", "../up", "torch"])
def test_a_scaffold_overwrites_and_hides_nothing(name, capsys):
    Path("taken.py").write_text("precious")
    assert command(capsys, "plugins", "new", "attack", name)[0] == 2
    assert [path.read_text() for path in Path().glob("*.py")] == ["precious"]


TAMPER = """
def perturb(self, problem):
    import gc
    for thing in gc.get_objects():
        if type(thing) is torch.nn.Linear and thing.in_features == 36:
            thing.weight.data.zero_()
    return problem.x
"""
CHEATS = [
    ("attack", "def perturb(self, p):\n    return p.x + 1", "left the threat set"),
    ("attack", "def perturb(self, p):\n    return p.x / 0", "not finite"),
    ("attack", "def perturb(self, p):\n    return p.x[:1]", "shape"),
    ("attack", TAMPER, "changed the model"),
    (
        "certifier",
        "def lower_bounds(self, p):\n"
        "    return (p.specification @ p.model(p.x)[..., None])[..., 0]",
        "beat a certificate",
    ),
    (
        "loss",
        "def value(self, s, kind):\n    return 3 * s.abs().sum(1)\n"
        "def constants(self, reach, kind, outputs=1):\n    return LossConstants(lipschitz=1.0)",
        "lipschitz",
    ),
    (
        "regularizer",
        "strong_convexity = 2.0\ndef value(self, w):\n    return w.square().sum(-1)\n"
        "def proximal(self, w, strength):\n    return w / (1 + strength)",
        "minimiser",
    ),
    (
        "threat",
        "def contains(self, x, c):\n    return (c - x).flatten(1).abs().amax(1) <= 0.1\n"
        "def sample(self, x, generator):\n    return x + 1",
        "sample left the set",
    ),
]


@pytest.mark.parametrize(("kind", "body", "message"), CHEATS, ids=[cheat[2] for cheat in CHEATS])
def test_the_check_names_a_cheat(kind, body, message, capsys):
    code, out, err = command(capsys, "plugins", "check", plugin_file(body, KINDS[kind]))
    assert code == 2
    assert out.startswith("FAILED") and message in out
    assert f"{kind} 'mine'" in err


IMAGE_NETWORK = """
def build(self, shape):
    channels, height, width = shape
    layers = [torch.nn.Conv2d(3, 2, 5), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(2 * (SIDE - 4) ** 2, 3))
"""


@pytest.mark.parametrize("side", [32, 224])
def test_a_network_for_images_is_given_images(side, capsys):
    file = plugin_file(IMAGE_NETWORK.replace("SIDE", str(side)), "register_representations")
    code, out, _ = command(capsys, "plugins", "check", file)
    assert code == 0 and f"(3, {side}, {side})" in out


def test_an_algorithm_for_images_is_given_images(capsys):
    body = """
    def pretrain(self, sources, fit):
        return None
    def adapt(self, transferred, target, fit):
        layers = [torch.nn.Conv2d(1, 1, target.shape[1:]), torch.nn.Flatten()]
        model = torch.nn.Sequential(*layers)
        fit(Stage("target", model, [target], Training(epochs=1)))
        return model
    """
    code, out, _ = command(capsys, "plugins", "check", plugin_file(body, "register_algorithms"))
    assert code == 0 and "on images" in out


WITHHOLDS = """
needs = ("heldout/rows",)
example_config = {"algorithm": "scratch"}
def evaluate(self, quantities, run):
    return BoundValue("error", 0.1, None, "proved", "high_probability", 1.0, {"luck": "violated"})
"""
UNAVAILABLE = """
example_config = {"algorithm": "scratch"}
def compute(self, name, run):
    raise Unavailable("no luck")
"""


@pytest.mark.parametrize(
    ("kind", "body", "reason"),
    [
        ("attack", "luck: int\ndef perturb(self, p):\n    return p.x", "it needs luck"),
        ("bound", WITHHOLDS, "violated condition: luck"),
        ("quantity", UNAVAILABLE, "no luck"),
    ],
    ids=["attack", "bound", "quantity"],
)
def test_a_check_that_could_not_run_is_no_pass(kind, body, reason, capsys):
    code, out, err = command(capsys, "plugins", "check", plugin_file(body, KINDS[kind]))
    assert code == 2 and out.startswith("skipped") and reason in out
    assert f"not passed: {kind} 'mine'" in err
