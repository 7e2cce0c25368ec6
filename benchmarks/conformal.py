"""Coverage of the estimators' robust conformal predictions under attack, on real tables.

python benchmarks/conformal.py

The peer is ordinary split conformal prediction from the same model and the same rows. Coverage
under attack must be within sampling error of 90%. It needs ROBUST_TRANSFER_TEST_DATA.
"""

import logging
import math
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import robust_transfer
from robust_transfer import RobustTransferClassifier, RobustTransferRegressor

COVERAGE, LABELS, CALIBRATION, TEST, SOURCE_ROWS = 0.9, 100, 700, 1000, 1500
THREAT = {"name": "linf", "eps": 0.2, "units": "std"}
TABLES = {  # the estimator, the label, the task column, the target, and columns to leave out
    "adult": (RobustTransferClassifier, "salary", "occupation", "Exec-managerial", []),
    "bikes": (RobustTransferRegressor, "Rented Bike Count", "Seasons", "Autumn", ["Date"]),
}


def misses(outputs: torch.Tensor, y: torch.Tensor) -> np.ndarray:
    """The absolute residual, or minus the label's margin."""
    scores = (outputs[:, 0] - y).abs() if y.is_floating_point() else (1 - 2 * y) * outputs[:, 0]
    return scores.detach().numpy()


def measure(folder: Path, name: str) -> bool:
    estimator, label, task, target, unused = TABLES[name]
    frame = pd.read_csv(folder / f"tables/{name}.csv", skipinitialspace=True)
    frame = frame.drop(columns=unused, errors="ignore").sample(frac=1, random_state=0)
    own, others = frame[frame[task] == target], frame[frame[task] != target][:SOURCE_ROWS]
    train, held = pd.concat([own[:LABELS], others]), own[LABELS : LABELS + CALIBRATION + TEST]
    model = estimator(THREAT, target_task=target).fit(train.drop(columns=label), train[label], task)
    rows, labels = held.drop(columns=label), held[label]
    model.calibrate(rows[:CALIBRATION], labels[:CALIBRATION], allow_repeats=True)

    predictor, regression = model.predictor_, estimator is RobustTransferRegressor
    x = predictor.read(rows).x
    y = torch.tensor((labels if regression else labels == model.classes_[1]).to_numpy())
    y = y.float() if regression else y.long()
    report = robust_transfer.evaluate(
        predictor.model,
        x[CALIBRATION:],
        y[CALIBRATION:],
        threat=predictor.threat,
        loss="squared" if regression else "logistic",
        certifiers=[],
    )
    clean = np.sort(misses(predictor.model(x[:CALIBRATION]), y[:CALIBRATION]))
    unchanged = misses(report.outputs, y[CALIBRATION:])
    attacked = misses(predictor.model(report.adversarial), y[CALIBRATION:])
    quantiles = {
        "ordinary": clean[math.ceil(COVERAGE * (CALIBRATION + 1)) - 1],
        "robust": predictor.calibration.quantile(COVERAGE),
    }
    for kind, quantile in quantiles.items():
        both = (report.outputs.abs() <= quantile).double().mean()
        size = f"width {2 * quantile:.0f}" if regression else f"{both:.1%} get both labels"
        print(
            f"{name}, {kind}: covers {(unchanged <= quantile).mean():.1%} "
            f"clean and {(attacked <= quantile).mean():.1%} attacked; {size}"
        )
    error = math.sqrt(COVERAGE * (1 - COVERAGE) * (1 / CALIBRATION + 1 / TEST))
    return bool((attacked <= quantiles["robust"]).mean() >= COVERAGE - 2.5 * error)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("robust_transfer").setLevel(logging.ERROR)
    data = Path(os.environ["ROBUST_TRANSFER_TEST_DATA"])
    sys.exit(not all([measure(data, name) for name in TABLES]))  # noqa: C419 (run them all)
