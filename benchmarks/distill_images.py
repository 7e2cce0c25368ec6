"""DINOv2 teaches a robust student CIFAR-10 from 100 labels: the shipped config `cifar10-distill`.

    python benchmarks/distill_images.py [KEY=VALUE ...]

The labelled and test images come from images.zip, and the unlabelled ones from more_images.zip.
Only the second shaped the settings.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import torch

from robust_transfer import run

ACCURACY, CPU_MINUTES = 0.4, 40


def main() -> None:
    torch.set_num_threads(1)
    folder = Path(os.environ["ROBUST_TRANSFER_TEST_DATA"]) / "cifar10_jpeg"
    data = [f"data.path={folder / 'images.zip'}", f"data.unlabelled={folder / 'more_images.zip'}"]
    start = time.process_time()
    with tempfile.TemporaryDirectory() as store:
        overrides = [*data, f"tracking.uri={store}", *sys.argv[1:]]
        result = run("cifar10-distill", overrides, progress=True)
    minutes = (time.process_time() - start) / 60
    models = {"student": result.metrics} | {k: v["metrics"] for k, v in result.baselines.items()}
    print("| Model | Clean | Attacked | Certified |\n|---|---|---|---|")
    for name, metrics in models.items():
        errors = (metrics[f"target/test/{k}_error"] for k in ("clean", "attacked", "certified"))
        print(f"| {name} | {' | '.join(f'{1 - error:.1%}' for error in errors)} |")
    facts = result.details["facts"]
    print(f"\nThe teacher is {facts['teacher']}. Cross-validated errors: {facts['teachers']}")
    print(f"{minutes:.1f} CPU-minutes, baselines included")
    sys.exit(1 - result.metrics["target/test/attacked_error"] < ACCURACY or minutes > CPU_MINUTES)


if __name__ == "__main__":
    main()
