import json
import os
import shutil
import subprocess
import sys

import pytest

import robust_transfer
from robust_transfer.conformance.suite import check_plugins
from small import ROOT, small, small_file

CORNERS = ROOT / "examples" / "corner_attack.py"


def test_the_one_file_attack_trains_and_nearly_finds_the_exact_worst_case(store):
    assert [outcome.status for outcome in check_plugins(CORNERS)] == ["ok"]
    config = small(attack={"name": "corners", "steps": 5}, evaluation={"attacks": ["corners"]})
    metrics = robust_transfer.run(config, [store], plugins=[CORNERS]).metrics
    clean, attacked, exact = (
        metrics[f"target/test/{k}_loss"] for k in ("clean", "attacked", "certified")
    )
    assert attacked - clean == pytest.approx(exact - clean, rel=0.02)


@pytest.mark.slow
def test_the_package_is_found_once_it_is_installed(tmp_path, store):
    source = shutil.copytree(ROOT / "examples" / "plugin_package", tmp_path / "source")
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    run = ["run", small_file(), store, "attack=momentum", "evaluation.attacks=momentum", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "robust_transfer", *run],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    metrics = json.loads(done.stdout)["metrics"]
    assert metrics["target/test/attacked_loss"] == pytest.approx(
        metrics["target/test/certified_loss"], rel=1e-5
    )
    assert metrics["target/test/attacked_loss"] > metrics["target/test/clean_loss"]
