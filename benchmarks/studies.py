"""The studies of docs/results.md: every shipped study, or those named, with its CPU seconds.

python benchmarks/studies.py [NAME ...] [--keep FOLDER] [--figure docs/images/studies.png]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from robust_transfer.config.layers import shipped
from robust_transfer.studies.rates.study import study

EXCESS, GAP = "excess robust risk", "size of the robust gap"
# For each study in the figure: its title and the labels of its axes.
PANELS = {
    "study-robust-source": ("MTRL: robust or standard sources", "rows a source, n", EXCESS),
    "study-dimension": ("MTRL: the attack's cost in d", "inputs, d", "excess risk, attack / none"),
    "study-fast-rate": ("MTRL Theorem 4: fast and slow rates", "rows a task, n", EXCESS),
    "study-arerm-samples": ("HTL Theorem 3.1: good or poor model", "rows, n", GAP),
    "study-arerm-excess": ("HTL Theorem 3.2: at its own λ", "rows, n", EXCESS),
    "study-psat-start": ("HTL section 4: PSAT's start", "robust risk of the start", "mean"),
}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")


def measured(name, folder):
    """The study's result, from the folder if it is there."""
    file = folder / f"{name}.json"
    if not file.exists():
        start = time.process_time()
        result = json.loads(study(name, [f"tracking.uri=sqlite:///{folder}/mlflow.db"]).to_json())
        file.write_text(json.dumps({**result, "seconds": time.process_time() - start}))
    return json.loads(file.read_text())


def row(curve):
    slope, predicted = curve["slope"], curve["predicted_slope"]
    ratios = [point["bound"] / point["mean"] for point in curve["points"] if point["bound"]]
    return [
        curve["label"],
        "" if predicted is None else f"{predicted:.2f}",
        "{:.2f} ({:.2f} to {:.2f})".format(slope["value"], *slope["interval"]) if slope else "",
        curve["verdict"],
        ", ".join(f"{point['mean']:.2g}" for point in curve["points"]),
        f"{float(f'{min(ratios):.2g}'):,g}" if ratios else "",
    ]


def draw(path, folder):
    figure = Figure(figsize=(13, 8.6), layout="constrained")
    for axes, (name, words) in zip(figure.subplots(2, 3).flat, PANELS.items(), strict=True):
        curves = measured(name, folder)["series"]
        for curve, colour in zip(curves, COLOURS, strict=False):
            x, y = ([point[key] for point in curve["points"]] for key in ("x", "mean"))
            errors = [point["interval"][1] - point["mean"] for point in curve["points"]]
            control = " (control)" * curve["claim"]["control"]
            slope = f": slope {curve['slope']['value']:.2f}" if curve["slope"] else ""
            label = f"{curve['label']}{control}{slope}"
            axes.errorbar(x, y, errors, fmt="o-", color=colour, ms=4, capsize=2, label=label)
            start = 0 if curve["claim"]["towards"] == "large" else x.index(max(x))
            line = [y[start] * (at / x[start]) ** curve["predicted_slope"] for at in x]
            axes.plot(x, line, ":", color=colour, lw=1.2)
        axes.set(xscale="log", yscale="log", title=words[0], xlabel=words[1], ylabel=words[2])
        axes.set_xticks(x, [f"{at:,.0f}" if at > 5 else f"{at:.2g}" for at in x])
        axes.xaxis.set_minor_locator(NullLocator())
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())
        axes.grid(color="0.92")
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.17), frameon=False, borderaxespad=0)
    figure.suptitle(
        "Measured means with 95% intervals. A dotted line is the paper's rate: "
        "a curve that stays on or below its line agrees with it."
    )
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=Path, help="Keep the runs here, and reuse those it has.")
    parser.add_argument("--figure", type=Path, help="Draw the papers' main claims in this file.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Study | Series | Predicted | Slope | Verdict | Means | Bound / mean | CPU s |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.names or [name for name in shipped() if name.startswith("study-")]:
            result = measured(name, folder)
            ends = [f"`{name}`", f"{result['seconds']:.0f}"]
            for curve in result["series"]:
                print(f"| {ends[0]} | {' | '.join(row(curve))} | {ends[1]} |", flush=True)
                ends = ["", ""]
        if arguments.figure:
            draw(arguments.figure, folder)


if __name__ == "__main__":
    main()
