"""A run that takes about a second, and ways to drive the product with it."""

import textwrap
from pathlib import Path

import pytest

from robust_transfer.cli import main
from robust_transfer.config.convert import to_yaml
from robust_transfer.config.layers import merge
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

ROOT = Path(__file__).parents[1]
BASE = {
    "data": {
        "name": "synthetic",
        "dimension": 6,
        "sources": 3,
        "source_size": 40,
        "test_size": 100,
    },
    "threat": {"name": "linf", "eps": 0.02},
    "representation": {"name": "linear", "features": 3},
    "attack": {"name": "pgd", "steps": 2},
    "algorithm": {"name": "mtrl", "source": {"epochs": 3}, "target": {"epochs": 5}},
    "evaluation": {"source_rows": 0},
    "bounds": ["holdout"],
    "baselines": {},
}


def small(**changes):
    return merge(BASE, changes) if changes else dict(BASE)


def small_file(**changes):
    Path("small.yaml").write_text(to_yaml(small(**changes)))
    return "small.yaml"


def learn(config, *overrides, plugins=()):
    """Train with no store. Returns the learner and the model."""
    learner = Learner(prepare(config, overrides, plugins), World(), Ledger())
    return learner, learner.learn()


def command(capsys, *arguments):
    """Run the command line in this process. Returns the exit code, stdout and stderr."""
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code, *capsys.readouterr()


def plugin_file(body, hook="register_attacks", offers='{"mine": Mine}', name="mine.py"):
    """A plugin file whose class `Mine` has the given body."""
    Path(name).write_text(
        "from dataclasses import dataclass\nimport torch\nfrom robust_transfer import hookimpl\n"
        "from robust_transfer.contracts import *\n\n"
        "@dataclass(frozen=True)\nclass Mine:\n"
        f"{textwrap.indent(textwrap.dedent(body), '    ')}\n\n"
        f"@hookimpl\ndef {hook}():\n    return {offers}\n"
    )
    return name
