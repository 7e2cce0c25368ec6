"""The example in every guide under docs/plugins is a working plugin."""

import re
import shlex
from pathlib import Path

import pytest

from robust_transfer.conformance.suite import check_plugins
from robust_transfer.experiment.prepare import prepare
from robust_transfer.hooks import KINDS
from small import ROOT

DOCS = ROOT / "docs"
GUIDES = {f"{hook.removeprefix('register_')}.md": kind for kind, hook in KINDS.items()}


@pytest.mark.parametrize("guide", GUIDES)
def test_the_guide_s_example_passes_its_check_and_fits_its_command(guide):
    assert f"](plugins/{guide})" in (DOCS / "plugins.md").read_text(encoding="utf-8")
    kind, text = GUIDES[guide], (DOCS / "plugins" / guide).read_text(encoding="utf-8")
    command = re.search(r"^robust-transfer run (.*--plugin .*)$", text.replace("\\\n", ""), re.M)
    config, *words = shlex.split(command[1], comments=True)
    at = words.index("--plugin")
    file = Path(words[at + 1])
    file.write_text(re.search(r"```python\n(.*?)```", text, re.S)[1], encoding="utf-8")

    outcomes = check_plugins(file)
    assert kind in {outcome.kind for outcome in outcomes}
    assert [outcome for outcome in outcomes if outcome.status != "ok"] == []
    prepare(config, words[:at] + words[at + 2 :], [file])
