from pathlib import Path

import pytest

from robust_transfer import InputError, PluginError
from robust_transfer.contracts import PROTOCOLS
from robust_transfer.registry import discover
from small import learn, plugin_file, small

IDLE = "def perturb(self, problem):\n    return problem.x"


def test_built_ins_of_every_kind_arrive_through_the_entry_point():
    registry = discover()
    assert all(registry.names(kind) for kind in PROTOCOLS)
    assert [owner.name for owner in registry.owners] == ["robust-transfer"]
    assert not registry.problems


@pytest.mark.parametrize("source", ["import not_installed", "def (", "raise SystemExit(3)"])
def test_a_plugin_that_fails_to_import_is_named_and_the_others_work(source):
    Path("broken.py").write_text(source)
    registry = discover(["broken.py", plugin_file(IDLE)])
    assert {"mine", "pgd"} <= set(registry.names("attack"))
    assert "broken.py, line 1" in registry.problems[0]
    with pytest.raises(InputError, match=r"broken\.py"):
        registry.find("attack", "theirs")


def test_two_plugins_with_one_name_are_both_named():
    registry = discover([plugin_file(IDLE, offers='{"pgd": Mine}')])
    with pytest.raises(PluginError, match=r"robust-transfer and .*mine\.py"):
        registry.find("attack", "pgd")
    assert registry.find("attack", "fgsm").__name__ == "FGSM"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hook": "register_atacks"}, "register_atacks is not a hook.*register_attacks"),
        ({"offers": '{"mine": Mine()}'}, "must be a dataclass"),
        ({"offers": "[Mine]"}, "must return a dict"),
        ({"hook": "register_threats"}, "lacks contains and sample"),
    ],
)
def test_a_malformed_plugin_is_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        discover([plugin_file(IDLE, **arguments)]).find("attack", "mine")


def test_a_missing_plugin_file_is_an_error():
    with pytest.raises(InputError, match=r"nowhere\.py"):
        discover(["nowhere.py"])


@pytest.mark.parametrize(
    ("result", "message"),
    [("problem.x + 1", "left the threat set"), ("problem.x * torch.nan", "not finite")],
)
def test_training_refuses_an_attack_that_cheats(result, message):
    file = plugin_file(f"def perturb(self, problem):\n    return {result}")
    with pytest.raises(PluginError, match=f"'mine'.*{message}"):
        learn(small(attack="mine"), plugins=[file])
