"""How much of the gap between proof and attack each certifier closes, and in what CPU time.

python benchmarks/branch_and_bound.py [--rows N] [CASE ...]
"""

import argparse
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from torch import Tensor, nn

import robust_transfer
from certifiers import MODELS, load

PUBLIC = ("mnist_cnn_a_adv", "cifar_cnn_a_adv")
TRAINED = ("digits", "wine", "cancer")
Case = tuple[nn.Module, Tensor, Tensor, Mapping[str, Any]]


def trained(data: Path, name: str, rows: int) -> Case:
    """An MLP with hidden layers of 128 and 64 units, trained against PGD, and its test rows."""
    torch.manual_seed(1)
    if name == "wine":
        table = pd.read_csv(data / "wine_quality/winequality-red.csv", sep=";").drop_duplicates()
        features, labels = table.to_numpy()[:, :-1], table["quality"].to_numpy() > 5
    else:
        features, labels = (load_digits if name == "digits" else load_breast_cancer)(
            return_X_y=True
        )
    order = torch.randperm(len(labels))
    x, y = torch.tensor(features).float()[order], torch.tensor(labels).long()[order]
    if name == "digits":
        x, eps, domain = x / 16, 0.1, (0.0, 1.0)
    else:
        x, eps, domain = (x - x[rows:].mean(0)) / x[rows:].std(0), 0.25, None
    layers = (nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
    model = nn.Sequential(*layers, nn.Linear(64, int(y.max()) + 1))
    optimizer, loss = torch.optim.Adam(model.parameters(), 2e-3), nn.CrossEntropyLoss()
    for _ in range(800):
        batch = torch.randint(rows, len(x), (64,))
        point = x[batch] + eps * (2 * torch.rand_like(x[batch]) - 1)
        for _ in range(3):
            (slope,) = torch.autograd.grad(loss(model(point.requires_grad_()), y[batch]), point)
            point = (point.detach() + 0.6 * eps * slope.sign()).clamp(
                x[batch] - eps, x[batch] + eps
            )
            point = point.clamp(*domain) if domain else point
        optimizer.zero_grad()
        loss(model(point), y[batch]).backward()
        optimizer.step()
    return model.eval(), x[:rows], y[:rows], {"name": "linf", "eps": eps, "domain": domain}


def public(data: Path, name: str, rows: int) -> Case:
    model, x, y = load(data, name)
    return model, x[:rows], y[:rows], {"name": "linf", "eps": MODELS[name][0], "domain": [0, 1]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*PUBLIC, *TRAINED])
    parser.add_argument("--rows", type=int, help="by default 50 images, or 200 rows for an MLP")
    options = parser.parse_args()
    if "ROBUST_TRANSFER_TEST_DATA" not in os.environ:
        parser.error("set ROBUST_TRANSFER_TEST_DATA to the folder of public models")
    data, met = Path(os.environ["ROBUST_TRANSFER_TEST_DATA"]), True
    torch.set_num_threads(1)
    for name in options.cases:
        make, rows = (public, 50) if name in PUBLIC else (trained, 200)
        model, x, y, threat = make(data, name, options.rows or rows)
        broken = robust_transfer.evaluate(model, x, y, threat=threat, certifiers=[]).broken
        print(f"{name}: {int((~broken).sum())} of {len(x)} rows withstand the attack", flush=True)
        proved = []
        for certifier in ({"name": "crown", "budget": 1e9}, "auto", "branch_and_bound"):
            start = time.process_time()
            report = robust_transfer.evaluate(
                model, x, y, threat=threat, attacks=[], certifiers=[certifier]
            )
            proved.append(int(report.certified.sum()))
            print(
                f"  {certifier}: {proved[-1]} proved, {int((report.broken & ~broken).sum())} more "
                f"broken, {time.process_time() - start:.1f} s of CPU",
                flush=True,
            )
            met &= not (report.certified & broken).any()
            broken = broken | report.broken
        first, last, most = proved[0], proved[-1], int((~broken).sum())
        targets = (0.35 * len(x), first + (most - first) / 3)
        met &= last >= dict(zip(PUBLIC, targets, strict=True)).get(name, most - 0.02 * len(x))
    return 0 if met or options.rows else 1


if __name__ == "__main__":
    sys.exit(main())
