"""Training on a folder that does not fit in memory: start-up, memory, and images a second.

The folders hold 500 distinct JPEGs of 224 pixels, hard-linked under many names, so they are read
from the page cache. Each run is a fresh process, and is stopped after some steps. Memory is the
peak of the proportional set sizes of that process and its workers. It needs Linux and torchvision.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIZES, DISTINCT, CLASSES, SIDE = (20_000, 200_000), 500, 10, 224
BATCH, WORKERS, STEPS, TIMED_BATCHES, TURNS = 64, 2, 40, 60, 3


def make_folders(root: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(DISTINCT):
        coarse = Image.fromarray(random.integers(256, size=(28, 28, 3), dtype="u1"))
        coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(root / f"{number}.jpg")
    for size in SIZES:
        for label in range(CLASSES):
            (folder := root / str(size) / f"class{label}").mkdir(parents=True)
            for row in range(label, size, CLASSES):
                os.link(f"{root}/{row % DISTINCT}.jpg", f"{folder}/{row}.jpg")


def config(folder: str) -> dict:
    return {
        "data": {"name": "images", "path": folder, "train_fraction": 0.9},
        "threat": {"name": "linf", "eps": "2/255", "domain": [0, 1]},
        "representation": {"name": "mlp", "hidden": [16], "features": 16},
        "attack": {"name": "pgd", "steps": 1},
        "algorithm": {"name": "scratch", "target": {"epochs": 1, "batch_size": BATCH}},
        "trainer": {"workers": WORKERS, "accelerator": "cpu"},
        "tracking": {"uri": f"sqlite:///{folder}-store/mlflow.db"},
    }


def train(folder: str) -> None:
    """A real run. It prints the time of its first step, and ends after `STEPS`."""
    import pytorch_lightning as pl

    import robust_transfer

    class Enough(Exception):
        pass

    class Clock(pl.Callback):
        def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
            if trainer.global_step == 1:
                print(json.dumps(time.time()), flush=True)
            if trainer.global_step == STEPS:
                raise Enough

    try:
        robust_transfer.run(config(folder), callbacks=[Clock()])
    except Enough:
        return
    sys.exit("The run ended early.")


def memory_of(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has ended
        return 0
    own = sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    return own + sum(memory_of(int(child)) for child in children)


def start_and_memory(folder: Path) -> tuple[float, float]:
    start, peak = time.time(), 0
    with subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE) as run:
        while run.poll() is None:
            peak = max(peak, memory_of(run.pid))
            time.sleep(0.2)
        assert run.returncode == 0
        return json.loads(run.stdout.readline()) - start, peak / 1e9


def throughputs(folder: Path) -> dict[str, float]:
    """Shuffled batches of floats in the main process, as a step gets them. The best of turns."""
    import torch
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import ToTensor

    from robust_transfer.contracts import Stage, Training
    from robust_transfer.experiment.prepare import prepare
    from robust_transfer.training.batches import Batches

    task = prepare(config(str(folder))).tasks.train
    batches = Batches(Stage("s", torch.nn.Identity(), [task], Training(batch_size=BATCH)), 0)
    peer = ImageFolder(folder, ToTensor())
    loaders = {
        "robust-transfer": lambda: (b.to(torch.device("cpu")).x for b in batches.loader(0)),
        "ImageFolder": lambda: (
            x for x, _ in torch.utils.data.DataLoader(peer, BATCH, True, num_workers=WORKERS)
        ),
    }
    best = dict.fromkeys(loaders, 0.0)
    for _ in range(TURNS):
        for name, loader in loaders.items():
            stream = loader()
            for _ in range(3 * WORKERS):  # past those that were ready at the start
                next(stream)
            start = time.perf_counter()
            rows = sum(len(next(stream)) for _ in range(TIMED_BATCHES))
            best[name] = max(best[name], rows / (time.perf_counter() - start))
            stream.close()
    return best


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        make_folders(root := Path(name))
        found = {size: start_and_memory(root / str(size)) for size in SIZES}
        rates = throughputs(root / str(SIZES[-1]))
    print("| Images | First step after | Peak memory |\n|---|---|---|")
    for size, (seconds, gigabytes) in found.items():
        print(f"| {size:,} | {seconds:.0f} s | {gigabytes:.2f} GB |")
    ratio = rates["robust-transfer"] / rates["ImageFolder"]
    print(*(f"{name}: {rate:,.0f} images a second" for name, rate in rates.items()), sep="\n")
    (_, small), (seconds, large) = found.values()
    targets = {
        "the first step within a minute": seconds < 60,
        "under 2 GB": large < 2,
        f"memory flat ({large / small:.2f} times, for 10 times the images)": large < 1.15 * small,
        f"at least ImageFolder's throughput ({ratio:.2f} times)": ratio >= 1,
    }
    for target, met in targets.items():
        print("met:" if met else "MISSED:", target)
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
