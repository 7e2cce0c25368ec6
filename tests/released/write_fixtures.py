"""Write a release's fixtures. Run it once, with that release installed and in an empty folder:

    python tests/released/write_fixtures.py tests/released/0.1

MLflow stores the folder's path, so choose one that says nothing about the machine.
"""

import io
import json
import os
import shutil
import signal
import sys
import tarfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from public_api import snapshot
from torch import nn

import robust_transfer
from robust_transfer.cli import main
from robust_transfer.conformance.scaffold import scaffold
from robust_transfer.experiment import resume
from robust_transfer.hooks import KINDS
from robust_transfer.nn import Frozen, Normalize, Sum, kernels, layers
from robust_transfer.nn.storage import read_description, save_model
from robust_transfer.registry import discover
from robust_transfer.tracking.store import Store

TABLE = {
    "experiment": "table",
    "data": {
        "name": "table",
        "path": "visits.csv",
        "label_column": "outcome",
        "task_column": "clinic",
        "target_task": "north",
        "train_size": 30,
        "missing": "impute",
        "categorical": ["ward"],
    },
    "threat": {"name": "l2", "eps": 0.1},
    "representation": {"name": "mlp", "hidden": [8], "features": 4},
    "attack": {"name": "pgd", "steps": 2},
    "algorithm": {"source": {"epochs": 10, "batch_size": 32}},
    "evaluation": {"attacks": ["apgd"], "source_rows": 0},
    "baselines": {"scratch": {"algorithm": {"target": {"min_steps": 5, "min_epochs": 1}}}},
}
SMALL = """
data: {name: synthetic, dimension: 4, sources: 0, test_size: 60}
threat: {name: l2, eps: 0.02}
algorithm: arerm
evaluation: {attacks: [exact_linear]}
bounds: [holdout]
baselines: {}
"""
STUDY = "study: {vary: data.train_size, values: [20, 40, 80], replicates: 4, measure: excess_risk}"
SOFTSIGN = """from dataclasses import dataclass

from torch import nn

from robust_transfer import hookimpl


@dataclass(frozen=True)
class Softsign:
    def build(self, shape):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.Softsign())


@hookimpl
def register_representations():
    return {"softsign": Softsign}
"""


def command(*words):
    with redirect_stdout(io.StringIO()) as out, suppress(SystemExit):
        main([*map(str, words), "--json"])
    return json.loads(out.getvalue())


def write_inputs():
    rng, rows = np.random.default_rng(0), 210
    table = pd.DataFrame(rng.normal(size=(rows, 2)).round(3), columns=["age", "dose"])
    table["ward"] = rng.choice(["01", "B", "no"], rows)
    table["smoker"] = rng.choice(["TRUE", "FALSE"], rows)
    table["clinic"] = rng.permutation(["north"] * 90 + ["south", "east"] * 60)
    table["outcome"] = (table.age + (table.ward == "B") + rng.normal(size=rows) / 2 > 0).astype(int)
    table.loc[::17, "dose"] = np.nan
    table.to_csv("visits.csv", index=False)
    table[:20].drop(columns=["outcome", "clinic"]).to_csv("new.csv", index=False)
    x = rng.integers(256, size=(60, 1, 8, 8)).astype("float32") / 255
    np.savez("images.npz", x=x, y=np.arange(60) % 3)
    np.save("new.npy", x[:10])
    Path("softsign.py").write_text(SOFTSIGN)


def every_layer():
    torch.manual_seed(0)
    model = nn.Sequential(
        Normalize((1, 1, 1)),
        Frozen(nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect")),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        Sum(nn.Identity(), nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.Tanh())),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2, stride=1),
        nn.AdaptiveAvgPool2d(2),
        layers.Permute((0, 2, 3, 1)),
        nn.Flatten(),
        nn.Unflatten(1, (2, 8)),
        layers.Reshape((16,)),
        layers.Slice(2, 14),
        nn.BatchNorm1d(12),
        nn.Dropout(0.2),
        Sum(
            nn.Sequential(kernels.GaussianKernel(6, 12, 3.0), kernels.Power(2)),
            nn.Sequential(kernels.Cosine(), kernels.Product(2), nn.Sigmoid()),
        ),
        nn.Linear(6, 3),
    )
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith((".weight", ".bias")):
            tensor += torch.rand_like(tensor) / 2
    model[1].module.weight.data *= 8  # so that the outputs differ widely between rows
    return model.eval()


def models():
    table = robust_transfer.run(TABLE)
    opaque = robust_transfer.run(
        {
            "experiment": "images",
            "data": {"name": "arrays", "path": "images.npz"},
            "threat": {"name": "linf", "eps": 0.001},
            "representation": "softsign",
            "algorithm": {"name": "scratch", "target": {"epochs": 3}},
            "evaluation": {"attacks": ["fgsm"]},
            "bounds": ["holdout"],
            "baselines": {},
        },
        plugins=["softsign.py"],
    )
    with Store().artifact(opaque.run_id, "model") as folder:
        shutil.copytree(folder, "every_layer")
    model, x = every_layer(), torch.from_numpy(np.load("new.npy"))
    description = {**read_description(Path("every_layer")), "plugin_files": []}
    save_model(Path("every_layer"), model, description)
    return {
        "table": {
            "run_id": table.run_id,
            "predictions": command("predict", table.run_id, "new.csv")["rows"],
            "result": json.loads(table.to_json()),
        },
        "opaque": {
            "run_id": opaque.run_id,
            "outputs": robust_transfer.load(opaque.run_id)(x).tolist(),
        },
        "every_layer": {"outputs": model(x).tolist()},
    }


def interrupted():
    """The table's run again, stopped at step 30 of the source stage's 40."""
    pgd, calls = discover().find("attack", "pgd"), []
    perturb = pgd.perturb

    def stopping(self, problem):
        calls.append(1)
        if len(calls) == 30:
            os.kill(os.getpid(), signal.SIGTERM)
        return perturb(self, problem)

    with mock.patch.object(pgd, "perturb", stopping):
        with suppress(KeyboardInterrupt, SystemExit):
            robust_transfer.run({**TABLE, "experiment": "interrupted"})
        store, before = Store(), len(calls)
        run = store.in_experiment(store.experiments()["interrupted"])[0]
        assert run.info.status == "KILLED"
        shutil.copytree("mlruns", "copy")
        resume(run.info.run_id, tracking_uri="copy")
    shutil.rmtree("copy")
    return {"run_id": run.info.run_id, "attacks_left": len(calls) - before}


def many_runs():
    Path("small.yaml").write_text(SMALL)
    Path("study.yaml").write_text(SMALL + STUDY)
    return {
        "sweep": command("sweep", "small.yaml", "experiment=sweep", "seed=0,1"),
        "study": command("study", "study.yaml", "experiment=study"),
        "comparison": command("compare", "--experiment", "sweep"),
    }


def anonymous(member):
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    target = Path(sys.argv[1])
    write_inputs()
    with mock.patch("socket.gethostname", lambda: "release"):
        expected = {**models(), **many_runs(), "interrupted": interrupted()}
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
        archive.add(".", filter=anonymous)
    parts = (
        f"{json.dumps(part)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        if isinstance(entries, dict)
        else f"{json.dumps(part)}: {json.dumps(entries)}"
        for part, entries in snapshot().items()
    )
    (target / "api.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")
    (target / "plugins").mkdir(exist_ok=True)
    for kind in KINDS:
        scaffold(kind, f"released_{kind}", target / "plugins")[1].unlink()
