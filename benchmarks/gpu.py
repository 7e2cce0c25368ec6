"""The CUDA tests, then attacks, certifiers and training on the GPUs that are here, as one table.

    python benchmarks/gpu.py            # what `make gpu-check` runs
    python benchmarks/gpu.py --tiny-cpu # the same steps on the CPU, to try this script

It downloads nothing: the data are scikit-learn's digits, enlarged to 32 pixels. Every step is a
process of its own with a time limit, and the limits add up to less than eight minutes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import robust_transfer

ROOT = Path(__file__).parents[1]
THREAT = {"name": "linf", "eps": 0.02, "domain": [0, 1]}
SECONDS = {"tests": 270, "attack": 35, "certifier": 35, "training": 50, "ranks": 70}


@dataclass(frozen=True)
class Setting:
    device: str
    devices: int
    rows: int
    side: int
    epochs: int

    def digits(self) -> tuple[Tensor, Tensor]:
        data = load_digits()
        x = torch.tensor(data.images[: self.rows], dtype=torch.float32)[:, None] / 16
        return nn.functional.interpolate(x, self.side), torch.tensor(data.target[: self.rows])


def trained_network(setting: Setting) -> tuple[nn.Module, Tensor, Tensor]:
    """A small network, and the quarter of the rows that it was not trained on."""
    torch.manual_seed(0)
    x, y = (part.to(setting.device) for part in setting.digits())
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(2 * setting.side**2, 100), nn.ReLU(), nn.Linear(100, 10)),
    ).to(setting.device)
    optimizer, held_out = torch.optim.Adam(model.parameters(), 0.003), len(x) // 4
    for _ in range(10 * setting.epochs):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[held_out:]), y[held_out:]).backward()
        optimizer.step()
    return model.eval(), x[:held_out], y[:held_out]


def evaluation(setting: Setting, level: str, **components: Any) -> str:
    """The speed on the device. The error must be the CPU's, on rows few enough for a CPU."""
    model, x, y = trained_network(setting)

    def error(rows: int) -> float:
        report = robust_transfer.evaluate(model, x[:rows], y[:rows], threat=THREAT, **components)
        return float(getattr(report, f"{level}_error"))

    on_device = error(64)  # this also warms the device up
    start = time.perf_counter()
    overall = error(len(x))
    speed = len(x) / (time.perf_counter() - start)
    model.cpu()
    if abs(on_device - (on_cpu := error(64))) > 0.05:
        sys.exit(f"The {level} error is {on_device:.1%} on the device, {on_cpu:.1%} on the CPU.")
    return f"{speed:,.0f} rows a second, {level} error {overall:.1%}"


def training(setting: Setting, devices: int = 1) -> str:
    x, y = setting.digits()
    held_out, target = len(x) // 4, {"epochs": setting.epochs, "batch_size": 128}
    split = ["test"] * held_out + ["train"] * (len(x) - held_out)
    with tempfile.TemporaryDirectory() as folder:
        result = robust_transfer.run(
            {
                "data": {"name": "arrays", "x": x, "y": y, "split": split},
                "threat": THREAT,
                "representation": "cnn",
                "algorithm": {"name": "scratch", "target": target},
                "attack": {"name": "pgd", "steps": 10},
                "evaluation": {"attacks": ["pgd"], "certifiers": []},
                "bounds": [],
                "baselines": {},
                "trainer": {"accelerator": setting.device, "devices": devices},
                "tracking": {"uri": folder},
            }
        )
    speed = result.metrics["time/throughput/target"]
    error = result.metrics["target/test/attacked_error"]
    return f"{speed:,.0f} rows a second on {devices} device(s), attacked error {error:.1%}"


BENCHMARKS: dict[str, Callable[[Setting], str]] = {
    "attack": lambda setting: evaluation(setting, "attacked", attacks=["pgd"], certifiers=[]),
    "certifier": lambda setting: evaluation(setting, "certified", attacks=[], certifiers=["auto"]),
    "training": training,
    "ranks": lambda setting: training(setting, setting.devices),
}


def outcome(command: list[str], limit: float) -> tuple[bool, str]:
    """Whether the command passed, and its last line. A failure's whole output is shown."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command, cwd=ROOT, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(limit)
        finally:
            if (code := process.poll()) is None:
                os.killpg(process.pid, 9)  # its ranks too
                process.wait()
        said, complaints = (file.seek(0) or file.read().strip() for file in (output, errors))
    if code != 0:
        print(said, complaints, sep="\n", file=sys.stderr)
    last = (said or complaints or "no output").splitlines()[-1]
    return code == 0, f"stopped after {limit:g} seconds" if code is None else last


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny-cpu", action="store_true", help="try the script without a GPU")
    parser.add_argument("--only", choices=BENCHMARKS, help="run one benchmark in this process")
    options = parser.parse_args()
    if options.tiny_cpu:
        setting, hardware = Setting("cpu", 2, rows=80, side=8, epochs=2), "the CPU, not a GPU"
    elif gpus := torch.cuda.device_count():
        setting = Setting("cuda", gpus, rows=1797, side=32, epochs=10)
        hardware = ", ".join(torch.cuda.get_device_name(index) for index in range(gpus))
    else:
        sys.exit(f"No GPU was found by torch {torch.__version__}, so nothing was checked.")
    if options.only:
        print(BENCHMARKS[options.only](setting))
        return 0

    tests = ["-m", "cuda", "-n", "4"]
    if options.tiny_cpu:
        tests = ["-m", "cuda", "tests/devices/test_evaluation.py"]
    commands = {"tests": ["-m", "pytest", "-q", *tests]} | {
        name: [__file__, "--only", name, *["--tiny-cpu"] * options.tiny_cpu]
        for name in BENCHMARKS
        if name != "ranks" or setting.devices > 1
    }
    print(f"torch {torch.__version__} on {hardware}\n")
    print("| Check | Passed | Seconds | Result |\n|---|---|---|---|", flush=True)
    failures = 0
    for name, arguments in commands.items():
        start = time.perf_counter()
        limit = SECONDS[name] * (10 if options.tiny_cpu else 1)
        passed, result = outcome([sys.executable, *arguments], limit)
        seconds, failures = time.perf_counter() - start, failures + (not passed)
        print(f"| {name} | {'yes' if passed else 'NO'} | {seconds:.0f} | {result} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
