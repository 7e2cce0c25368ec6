"""Omniglot, 5-way 5-shot within each evaluation alphabet: accuracy over many episodes.

    python benchmarks/omniglot.py [KEY=VALUE ...] [--methods LABEL ...] [--episodes N]

The zips are in `data.path`, or else under ROBUST_TRANSFER_TEST_DATA. Each method's source stage is
trained once. To tune, add `data.held_out=6 data.targets=held_out`, which draws the episodes from
background alphabets that are not sources.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.running.learning import pretrained
from robust_transfer.randomness import stream

LEVELS = ["clean", "attacked", "certified"]
EPISODES = {"prototypes": 100, "scratch": 20, "non_robust": 20}


def episodes(job, label, count, cache):
    """Episodes take the alphabets in turn, so every 20 cover them all."""
    start = time.process_time()
    learner = pretrained(job, cache)
    print(f"{label}: {(time.process_time() - start) / 60:.1f} CPU minutes on sources", flush=True)
    plan = replace(plan_of(job), loss=None)  # only errors are reported
    for episode in range(count):
        data = replace(job.config.data, episode=episode, sources=0)
        tasks = data.load(stream(job.config.seed, "data"))
        report = assess(learner.refit(tasks.train, f"episode-{episode}"), tasks.test, plan)
        accuracy = {level: 100 * (1 - getattr(report, f"{level}_error")) for level in LEVELS}
        yield {"method": label, "episode": episode, "alphabet": tasks.train.name, **accuracy}


def summarise(results):
    """Means and the half-widths of 95% Student intervals, with each alphabet as one draw."""
    alphabets = results.groupby(["method", "alphabet"], sort=False)[LEVELS].mean()
    methods = alphabets.groupby("method", sort=False)
    return methods.mean(), methods.sem() * stats.t.ppf(0.975, methods.count() - 1)


def show(title, results):
    means, widths = summarise(results)
    print(title, means.round(1).astype(str) + " ± " + widths.round(1).astype(str), sep="\n")


def leads(results, label):
    """One method's accuracy less each other's, episode by episode."""
    table = results.set_index(["method", "alphabet", "episode"])[LEVELS]
    others = table.index.unique("method").drop(label)
    found = {other: table.loc[label] - table.loc[other] for other in others}
    return pd.concat(found, names=["method"]).reset_index()


def draw(means, widths, path):
    figure = Figure(figsize=(6.4, 2.9), layout="constrained")
    axes = figure.subplots()
    colours = ["#c6dbef", "#6baed6", "#08519c"]
    means.plot.bar(ax=axes, yerr=widths, rot=0, width=0.8, color=colours, capsize=2)
    axes.set(xlabel="", ylabel="test accuracy (%)", ylim=(0, 100))
    axes.set_title("Omniglot, 5-way 5-shot, linf 0.1", loc="left")
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--methods", nargs="+", choices=EPISODES, default=list(EPISODES))
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the source stages")
    parser.add_argument("--figure", type=Path)
    options = parser.parse_args()
    overrides = options.overrides
    if not any(override.startswith("data.path=") for override in overrides):
        if not (folder := os.environ.get("ROBUST_TRANSFER_TEST_DATA")):
            parser.error("give data.path=FOLDER, or set ROBUST_TRANSFER_TEST_DATA")
        overrides = [f"data.path={Path(folder, 'omniglot').resolve()}", *overrides]
    job = prepare("omniglot", overrides)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        cache = options.cache or Path(scratch)
        cache.mkdir(exist_ok=True)
        for label in options.methods:
            count = options.episodes or EPISODES[label]
            method = job if label == "prototypes" else job.baselines[label]
            rows += episodes(method, label, count, cache)
    results = pd.DataFrame(rows)
    show("All episodes", results)
    if len(options.methods) > 1:
        count = results.groupby("method").size().min()
        shared = results[results["episode"] < count]
        show(f"The {count} episodes that all methods had", shared)
        show(f"The lead of {options.methods[0]} on them", leads(shared, options.methods[0]))
    if options.figure:
        draw(*summarise(results), options.figure)


if __name__ == "__main__":
    main()
