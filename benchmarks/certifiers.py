"""Certified accuracy, CPU time and peak memory of the default certifiers on public models.

python benchmarks/certifiers.py [--rows N] [--certifier NAME] [MODEL ...]
"""

import argparse
import gzip
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import robust_transfer
from robust_transfer.nn import Normalize

# Each model's eps, the least share to certify, and the accuracy under the best published attack.
MODELS = {
    "wong_kolter": (0.1, 0.941, 0.959),
    "mnist_cnn_a_adv": (0.3, 0.0, 0.765),
    "cifar_cnn_a_adv": (2 / 255, 0.0, 0.5),
}
SECONDS, GIGABYTES = 600, 4


def load(data: Path, name: str) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """A public model on raw pixels, with its test images and labels."""
    colours, width = (3, 2048) if name.startswith("cifar") else (1, 1568)
    model = nn.Sequential(
        *(nn.Conv2d(colours, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(width, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    if name == "wong_kolter":
        weights = data / "models/wong_kolter/mnist.pth"
        images, labels = (
            np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
            for path in sorted((data / "mnist").glob("t10k-*.gz"))
        )
        x, y = images[16:].reshape(-1, 1, 28, 28) / 255, labels[8:]
    else:
        weights, folder = data / f"models/cnn_a/{name}.model", data / "models/cnn_a" / name[:5]
        x, y = np.load(folder / "X_sdp.npy").transpose(0, 3, 1, 2), np.load(folder / "y_sdp.npy")
    model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    if colours == 3:
        normalize = Normalize((3, 1, 1))
        normalize.mean.copy_(torch.tensor([125.3, 123.0, 113.9]).view(3, 1, 1) / 255)
        normalize.deviation.copy_(torch.tensor([63.0, 62.1, 66.7]).view(3, 1, 1) / 255)
        model = nn.Sequential(normalize, model)
    return model.eval(), torch.tensor(x).float().contiguous(), torch.tensor(y).long()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--rows", type=int, help="only the first rows; targets are not checked")
    parser.add_argument("--certifier", default="auto")
    options = parser.parse_args()
    if "ROBUST_TRANSFER_TEST_DATA" not in os.environ:
        parser.error("set ROBUST_TRANSFER_TEST_DATA to the folder of public models")
    torch.set_num_threads(1)
    met = True
    for name in options.models:
        eps, least, most = MODELS[name]
        model, x, y = load(Path(os.environ["ROBUST_TRANSFER_TEST_DATA"]), name)
        start = time.process_time()
        report = robust_transfer.evaluate(
            model,
            x[: options.rows],
            y[: options.rows],
            threat={"name": "linf", "eps": eps, "domain": [0, 1]},
            attacks=[],
            certifiers=[options.certifier],
        )
        seconds, share = time.process_time() - start, float(report.certified.double().mean())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"{name}: {len(report.certified)} rows, clean {1 - report.clean_error:.2%}, "
            f"certified {share:.2%}, {seconds:.1f} s of CPU, peak {peak:.2f} GB",
            flush=True,
        )
        met &= least <= share <= most and seconds < SECONDS and peak < GIGABYTES
    return 0 if met or options.rows else 1


if __name__ == "__main__":
    sys.exit(main())
