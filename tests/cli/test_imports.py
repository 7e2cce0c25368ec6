"""`--dry-run` and `predict` from a folder leave the slow libraries alone."""

import subprocess
import sys
from pathlib import Path

from clinic import linear_config, trained, visits
from robust_transfer.config.convert import to_yaml

SLOW = (
    *("pytorch_lightning", "torchmetrics", "mlflow", "sqlalchemy", "matplotlib", "sklearn"),
    *("scipy.optimize", "scipy.special", "scipy.stats", "torch._dynamo"),
    *("sympy", "onnx", "jinja2"),
)
SCRIPT = """
import gc, sys, traceback
from robust_transfer.cli import main

class Watcher:
    def find_spec(self, name, path, target=None):
        if name in sys.argv[1:]:
            ours = [f for f in traceback.extract_stack() if "robust_transfer" in f.filename]
            print(f"SLOW: {name}, imported by {ours[-1].filename}:{ours[-1].lineno}")

assert not set(sys.argv[1:]) & set(sys.modules)
sys.meta_path.insert(0, Watcher())
for words in (["run", "sites.yaml", "--dry-run"], ["predict", "model", "visits.csv"]):
    try:
        main(words)
    except SystemExit as end:
        assert not end.code and gc.isenabled()
"""


def test_no_slow_library_is_imported():
    frame = visits().assign(site=["north", "south", "coast"] * 100)
    config = linear_config(frame)
    trained(config, folder="model")
    data = config["data"] | {"path": "visits.csv", "task_column": "site", "target_task": "north"}
    threat = {"name": "linf", "eps": 0.1, "units": "std"}
    Path("sites.yaml").write_text(to_yaml({"data": data, "threat": threat}))
    done = subprocess.run([sys.executable, "-c", SCRIPT, *SLOW], capture_output=True, text=True)
    assert done.returncode == 0 and "provably stable" in done.stderr, done.stderr
    assert [line for line in done.stdout.splitlines() if line.startswith("SLOW")] == []
