"""The table of docs/studies.md: every shipped study, or those named, with its CPU seconds.

python benchmarks/studies.py [NAME ...] [--store URI]
"""

import argparse
import tempfile
import time

import torch

from robust_transfer.config.layers import shipped
from robust_transfer.studies.rates.study import study


def number(value):
    return "" if value is None else f"{value:.2f}"


def looseness(curve):
    """The least ratio of the bound to the measurement."""
    ratios = [point.bound / point.mean for point in curve.points if point.bound]
    return f"{float(f'{min(ratios):.2g}'):,g}" if ratios else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--store", help="Keep the runs here, in place of a temporary store.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Study | Series | Slope | Predicted | Verdict | Bound's slope | Bound / mean | CPU s |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        store = f"tracking.uri={arguments.store or f'sqlite:///{folder}/mlflow.db'}"
        for name in arguments.names or [name for name in shipped() if name.startswith("study-")]:
            start = time.process_time()
            result = study(name, [store])
            ends = [f"`{name}`", f"{time.process_time() - start:.0f}"]
            for curve in result.series:
                cells = [curve.label, curve.slope or "", number(curve.predicted_slope)]
                cells += [curve.verdict, number(curve.bound_slope), looseness(curve)]
                print(f"| {ends[0]} | {' | '.join(map(str, cells))} | {ends[1]} |", flush=True)
                ends = ["", ""]


if __name__ == "__main__":
    main()
