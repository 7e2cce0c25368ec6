"""Boosted trees teach a robust network on real tables: 300 labels, linf 0.1 std.

    python benchmarks/distill_tables.py [SEEDS]

One teacher learns from the run's 300 labels. The other was fitted beforehand on 3,000 other rows,
which the run never sees. Each row of the report is a mean over the seeds.
"""

import logging
import os
import sys
import tempfile
from collections import defaultdict

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from table_sets import csv, from_r

from robust_transfer import run

LABELS, TEST_ROWS, UNLABELLED, EARLIER = 300, 1000, 4000, 3000
TABLES = {
    "bikes": (lambda: csv("tables/bikes.csv", "Date"), "Rented Bike Count"),
    "adult": (lambda: csv("tables/adult.csv").replace(r"^ ?\?$", "other", regex=True), "salary"),
    "diamonds": (lambda: from_r("ggplot2", "diamonds"), "price"),
}


def trees(rows: pd.DataFrame, label: str):
    x, y = rows.drop(columns=label), rows[label]
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    texts = list(x.select_dtypes(exclude="number"))
    last = HistGradientBoostingRegressor if y.nunique() > 2 else HistGradientBoostingClassifier
    columns = make_column_transformer((encoder, texts), remainder="passthrough")
    return make_pipeline(columns, last(random_state=0)).fit(x, y)


def measured(frame: pd.DataFrame, label: str, seed: int, store: str) -> dict[str, list[float]]:
    """Each model's clean, attacked and certified test error, in percent, or its RMSE."""
    frame = frame.sample(frac=1, random_state=seed, ignore_index=True)
    data = {"name": "table", "frame": frame[EARLIER:], "label_column": label}
    data |= {"train_size": LABELS, "test_size": TEST_ROWS}
    data |= {"unlabelled": "rest", "unlabelled_size": UNLABELLED}
    fitted = {"auxiliary": {"model": trees(frame[:EARLIER], label)}}
    result = run(
        {
            "data": data,
            "threat": {"name": "linf", "eps": 0.1, "units": "std"},
            "algorithm": {"name": "distill", "teacher": "boosted_trees"},
            "baselines": {
                "fitted_teacher": {**fitted, "algorithm": {"teacher": "auto"}},
                "scratch": {},
                "target_linear": {},
                "pooled": {"algorithm": {"name": "pooled"}},
            },
            "evaluation": {"attacks": ["pgd"]},
            "bounds": [],
            "seed": seed,
            "tracking": {"uri": store},
        }
    )
    models = {"distill": result.metrics} | {k: v["metrics"] for k, v in result.baselines.items()}
    levels = [f"target/test/{level}" for level in ("clean", "attacked", "certified")]
    if result.details["kind"] == "regression":
        return {k: [m[f"{level}_loss"] ** 0.5 for level in levels] for k, m in models.items()}
    return {k: [100 * m[f"{level}_error"] for level in levels] for k, m in models.items()}


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("robust_transfer").setLevel(logging.ERROR)
    print("| Table | Model | Clean | Attacked | Certified |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as store:
        for name, (read, label) in TABLES.items():
            figures = defaultdict(list)
            for seed in range(int(sys.argv[1]) if sys.argv[1:] else 2):
                for model, found in measured(read(), label, seed, store).items():
                    figures[model].append(found)
            for model, found in figures.items():
                cells = " | ".join(f"{value:.4g}" for value in np.mean(found, axis=0))
                print(f"| {name} | {model} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
