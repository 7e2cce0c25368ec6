"""Programs, command lines, configs and plugins written for a release keep working."""

import json
from pathlib import Path

import pytest

import robust_transfer
from released import public_api
from robust_transfer.config.convert import Converter
from robust_transfer.config.layers import shipped
from robust_transfer.registry import discover
from small import command, small

RELEASE = Path(__file__).with_name("0.1")
API = json.loads((RELEASE / "api.json").read_bytes())
PLUGINS = sorted((RELEASE / "plugins").glob("*.py"))


def accepts_every_call(now, then):
    def positional(parameters):
        return [name for name, kind, _ in parameters if "POSITIONAL" in kind]

    required, required_then = ({name for name, _, needed in p if needed} for p in (now, then))
    return (
        positional(now)[: len(positional(then))] == positional(then)
        and {name for name, *_ in then} <= {name for name, *_ in now}
        and required <= required_then
    )


def test_every_name_takes_the_calls_that_it_took():
    broken = []
    for name, then in API["signatures"].items():
        try:
            now = public_api.parameters(public_api.find(name))
        except (ImportError, AttributeError):
            broken.append(f"{name} is gone")
            continue
        if then is not None and not (now is not None and accepts_every_call(now, then)):
            broken.append(f"{name} took {then} and takes {now}")
    assert not broken, "\n".join(broken)


def test_every_command_keeps_its_flags():
    now = public_api.commands()
    for words, flags in API["commands"].items():
        assert set(flags) <= set(now[words]), words


def test_every_config_key_keeps_its_words():
    now, converter = public_api.key_types(), Converter(discover())
    assert not API["keys"].keys() - now.keys()
    assert set(API["configs"]) <= set(shipped())
    for key, words in API["keys"].items():
        for word in words:
            converter.convert(word, now[key], key)


@pytest.mark.parametrize("file", PLUGINS, ids=lambda file: file.stem)
def test_a_scaffolded_plugin_passes_its_check(capsys, file):
    code, out, err = command(capsys, "plugins", "check", file)
    assert code == 0 and out.startswith("ok"), out + err


@pytest.mark.parametrize(
    "kinds",
    [
        ("algorithm", "attack", "representation", "loss", "regularizer", "dataset"),
        ("certifier", "bound"),
        ("threat",),
    ],
    ids="-".join,
)
def test_scaffolded_plugins_run(store, no_pictures, kinds):
    keys = {"dataset": "data", "certifier": "evaluation.certifiers", "bound": "bounds"}
    overrides = [f"{keys.get(kind, kind)}=released_{kind}" for kind in kinds]
    if "algorithm" in kinds:
        overrides += ["algorithm.source.epochs=3", "algorithm.target.epochs=3"]
    if "threat" in kinds:
        overrides += ["attack=random", "evaluation.attacks=random", "algorithm.solver=gradient"]
    result = robust_transfer.run(small(), [store, *overrides], plugins=PLUGINS)
    errors = [result.metrics[f"target/test/{level}_error"] for level in ("clean", "attacked")]
    assert errors[0] <= errors[1] <= result.metrics.get("target/test/certified_error", 1)
    assert robust_transfer.load(result.run_id, tracking_uri=store.partition("=")[2]) is not None
    if "bound" in kinds:
        assert "target/test/certified_error" in result.metrics
        assert result.bounds[0]["theoretical"] > 0
