"""The four-line config against scikit-learn on real tables: 30 labels, linf 0.1 std, four targets.

    python benchmarks/tables.py [tuned | aside | more | time | TABLE ...]

A table's ratio is the mean attacked error (or RMSE) over its targets, divided by that of the rival
which is best on average there. The tables that are set aside shaped no setting.
"""

import logging
import os
import sys
import tempfile
import time
from statistics import fmean, geometric_mean

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np
import pandas as pd
import torch
from table_rivals import rivals
from table_sets import MORE_SET_ASIDE, SET_ASIDE, TUNED, Table

from robust_transfer import run
from robust_transfer.experiment.prepare import prepare
from robust_transfer.registry import discover
from robust_transfer.tracking.store import Store

MEAN, WORST, GAP, SECONDS = 0.88, 1.03, 0.01, 10


def measured(name: str, table: Table, store: str) -> tuple[float, float]:
    """The table's ratio, and the mean gap between its certified and attacked figures."""
    frame, ours, gaps, theirs = table.read(), [], [], []
    for seed, target in enumerate(table.targets(frame)):
        config = {**table.config(frame, target), "seed": seed, "baselines": {}, "bounds": []}
        job = prepare(config)
        theirs.append(rivals(job.tasks, job.config.threat.eps * np.array(job.config.threat.scale)))
        metrics = run({**config, "tracking": {"uri": store}}).metrics
        if job.tasks.train.classes:
            ours.append(metrics["target/test/attacked_error"])
            gaps.append(metrics["target/test/certified_error"] - ours[-1])
        else:
            ours.append(metrics["target/test/attacked_loss"] ** 0.5)
            gaps.append(metrics["target/test/certified_loss"] ** 0.5 / ours[-1] - 1)
    means = {rival: fmean(each[rival] for each in theirs) for rival in theirs[0]}
    best = min(means, key=means.__getitem__)
    ratio = fmean(ours) / means[best]
    cells = [name, job.tasks.train.kind, f"{fmean(ours):.4g}", f"{means[best]:.4g} ({best})"]
    print(f"| {' | '.join(cells)} | {ratio:.3f} | {100 * fmean(gaps):.2f} |", flush=True)
    return ratio, fmean(gaps)


def compared(title: str, tables: dict[str, Table], store: str) -> bool:
    print(f"| {title} | Kind | pooled | Best rival | Ratio | Gap |\n|---|---|---|---|---|---|")
    ratios, gaps = zip(*(measured(name, t, store) for name, t in tables.items()), strict=True)
    print(f"geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}\n")
    return geometric_mean(ratios) <= MEAN and max(ratios) <= WORST and max(gaps) <= GAP


def timed(store: str) -> bool:
    """Whole tracked runs with baselines and bounds, in a store that exists."""
    discover()  # imports the plugins
    table, seconds = TUNED["adult"], []
    frame = table.read().head(30_000)
    target = table.targets(frame)[0]
    shards = pd.Series(range(len(frame))).mod(1000).astype(str)
    many = frame.assign(occupation=shards.where(frame.occupation != target, target))
    for label, rows in (("its 14 sources", frame), ("1,000 sources", many)):
        start = time.process_time()
        run({**table.config(rows, target), "tracking": {"uri": store}})
        seconds.append(time.process_time() - start)
        print(f"30,000 rows of adult in {label}: {seconds[-1]:.1f} CPU-seconds", flush=True)
    return max(seconds) <= SECONDS


def main() -> None:
    wanted, met = sys.argv[1:] or ["tuned", "aside", "more", "time"], []
    torch.set_num_threads(1)
    logging.getLogger("robust_transfer").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as store:
        start = time.process_time()
        Store(store)
        print(f"a new store: {time.process_time() - start:.1f} CPU-seconds\n")
        every = TUNED | SET_ASIDE | MORE_SET_ASIDE
        named = {name: table for name, table in every.items() if name in wanted}
        groups = {
            "Tuned on": TUNED if "tuned" in wanted else {},
            "Set aside": SET_ASIDE if "aside" in wanted else {},
            "Also set aside": MORE_SET_ASIDE if "more" in wanted else {},
            "Table": named,
        }
        met += [compared(title, tables, store) for title, tables in groups.items() if tables]
        met += [timed(store)] if "time" in wanted else []
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
