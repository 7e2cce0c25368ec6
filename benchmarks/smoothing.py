"""The sequential test of `smoothing` against Cohen et al.'s fixed 100 + 10,000 samples a row.

python benchmarks/smoothing.py

It must take a tenth of the passes, and certify within a point as many rows. MNIST is added if
ROBUST_TRANSFER_TEST_DATA is set.
"""

import gzip
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.stats import beta, norm
from sklearn.datasets import load_digits
from torch import Tensor, nn

import robust_transfer

SIGMA, RADII, ALPHA = 0.5, (0.25, 0.5, 0.75), 0.001
SELECTION, SAMPLES, TEST_ROWS = 100, 10_000, 500


def data_sets() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    x, y = load_digits(return_X_y=True)
    yield "digits", x / 16, y
    if folder := os.environ.get("ROBUST_TRANSFER_TEST_DATA"):
        images, labels = (
            np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
            for path in sorted(Path(folder, "mnist").glob("t10k-*.gz"))
        )
        yield "MNIST", images[16:].reshape(-1, 784) / 255, labels[8:]


def trained(x: Tensor, y: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for rows in torch.randint(len(x), (1500, 128)):
        optimizer.zero_grad()
        noisy = x[rows] + SIGMA * torch.randn_like(x[rows])
        nn.functional.cross_entropy(model(noisy), y[rows]).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def fixed_radius(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """The procedure CERTIFY. A wrong label or an abstention gets no radius."""

    def votes(count: int) -> Tensor:
        return model(torch.randn(count, len(x)).mul_(SIGMA).add_(x)).argmax(dim=1)

    label = votes(SELECTION).mode().values
    hits = sum(int((votes(500) == label).sum()) for _ in range(SAMPLES // 500))
    return SIGMA * norm.ppf(beta.ppf(ALPHA, hits, SAMPLES - hits + 1)) if label == y else -1.0


def main() -> bool:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    passed = True
    for name, inputs, labels in data_sets():
        order = torch.randperm(len(inputs))
        x, y = torch.tensor(inputs).float()[order], torch.tensor(labels).long()[order]
        model, x, y = trained(x[TEST_ROWS:], y[TEST_ROWS:]), x[:TEST_ROWS], y[:TEST_ROWS]
        start = time.process_time()
        radii = np.array([fixed_radius(model, *row) for row in zip(x, y, strict=True)])
        fixed_seconds = time.process_time() - start
        for radius in RADII:
            start = time.process_time()
            report = robust_transfer.evaluate(
                model,
                x,
                y,
                threat={"name": "l2", "eps": radius},
                attacks=[],
                certifiers=[{"name": "smoothing", "sigma": SIGMA, "alpha": ALPHA}],
            )
            seconds, passes = time.process_time() - start, report.votes.passes / len(x)
            ours, theirs = 1 - report.certified_error, (radii > radius).mean()
            saving = (SELECTION + SAMPLES) / passes
            print(
                f"{name}, radius {radius}: certified {ours:.1%} against {theirs:.1%}; "
                f"{passes:.0f} passes a row, {saving:.1f} times fewer; "
                f"{fixed_seconds / seconds:.1f} times faster; "
                f"{report.votes.abstained.double().mean():.1%} abstain"
            )
            passed &= saving >= 10 and round(theirs - ours, 6) <= 0.01
    return passed


if __name__ == "__main__":
    sys.exit(not main())
