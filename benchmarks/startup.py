"""CPU time of `--dry-run` and of `predict` from a folder, as multiples of importing their needs."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import robust_transfer
from robust_transfer.config.convert import to_yaml
from robust_transfer.tracking.store import Store

REPEATS, TARGET = 5, 1.5


def cpu_seconds(words: list[str]) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    heart = str(Path(os.environ["ROBUST_TRANSFER_TEST_DATA"], "tables", "heart.csv").resolve())
    data = {"name": "table", "path": heart, "label_column": "disease", "missing": "impute"}
    data |= {"task_column": "hospital", "target_task": "Cleveland", "train_size": "30"}
    config = {"data": data, "threat": {"name": "linf", "eps": 0.1, "units": "std"}}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "heart.yaml")).write_text(to_yaml(config))
        run_id = robust_transfer.run(config, [f"tracking.uri={folder}", "baselines={}"]).run_id
        with Store(folder).artifact(run_id, "model") as model:
            few = Path(folder, "few.csv")
            few.write_text("".join(Path(heart).read_text().splitlines(keepends=True)[:11]))
            predict = ["-m", "robust_transfer", "predict", str(model)]
            commands = {
                "import torch, pandas": ["-c", "import torch, pandas"],
                "run --dry-run": ["-m", "robust_transfer", "run", str(file), "--dry-run"],
                "predict, 10 rows": [*predict, str(few)],
                "predict, 920 rows": [*predict, heart],
            }
            rounds = [[*map(cpu_seconds, commands.values())] for _ in range(REPEATS)]
    seconds = [median(column) for column in zip(*rounds, strict=True)]
    for name, taken in zip(commands, seconds, strict=True):
        print(f"{name:22}{taken:5.2f} CPU-seconds, {taken / seconds[0]:.2f} times the imports")
    if max(seconds) > TARGET * seconds[0]:
        sys.exit(f"The target is {TARGET} times.")


if __name__ == "__main__":
    main()
