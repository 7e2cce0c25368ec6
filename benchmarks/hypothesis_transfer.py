"""Hypothesis transfer over five seeds: attacked test figures, with 95% Student intervals.

python benchmarks/hypothesis_transfer.py [--seeds N] [arerm psat decoys wine usps timm]

`timm` needs the extra `vision`, and is left out by default without it.
"""

import argparse
import os
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from robust_transfer.config.layers import merge, read
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

DATA = Path(os.environ.get("ROBUST_TRANSFER_TEST_DATA", "."))


def config(name, **changes):
    values = read(name).resolved()
    return merge(values, changes) if changes else values


def learn(job):
    learner = Learner(job, World(), Ledger())
    return learner.learn(), learner.ledger.facts


def score(job, model):
    """Accuracy under attack in percent, or the RMSE under attack."""
    plan, test = replace(plan_of(job), certifiers=()), job.tasks.test
    if test.classes is None:
        return assess(model, test, plan).attacked_loss ** 0.5
    return 100 * (1 - assess(model, test, replace(plan, loss=None)).attacked_error)


def compare(settings, seed):
    """The run's figure, each baseline's, and the gain over scratch; then the run's facts."""
    job = prepare({**settings, "seed": seed})
    model, facts = learn(job)
    figures = {job.registry.name_of(job.config.algorithm): score(job, model)}
    for label, baseline in job.baselines.items():
        figures[label] = score(baseline, learn(baseline)[0])
    if "scratch" in figures:
        figures["run − scratch"] = next(iter(figures.values())) - figures["scratch"]
    return figures, facts


def arerm(seed):
    yield "40 labels", compare(config("arerm"), seed)[0]


def psat(seed):
    yield "200 labels", compare(config("psat"), seed)[0]


def decoys(seed):
    figures, facts = compare(config("decoys"), seed)
    good, *useless = facts["beta"]
    yield "one good", figures | {"good β": good, "largest other |β|": max(map(abs, useless))}
    useless_only = {"sources": [f"decoy-{index}" for index in range(4)]}
    settings = {**config("decoys"), "auxiliary": useless_only}
    yield "none good", compare(settings, seed)[0]


def wine(seed):
    settings = config("wine-regression", data={"path": DATA / "wine_quality"})
    yield "40 labels", compare(settings, seed)[0]


def usps_settings():
    data = {"path": DATA / "usps", "test_size": 1000, "source": {"path": DATA / "mnist"}}
    return config("mnist-usps", data=data)


@cache
def mnist_model():
    return learn(prepare(usps_settings()).baselines["auxiliary"])[0]


def usps(seed):
    """The MNIST model is trained once. The seeds draw the target's rows and its training."""
    settings = usps_settings()
    network = settings.pop("representation")
    settings = merge(settings, {"baselines": {"scratch": {"representation": network}}})
    for rows in (20, 100, 500):
        own = merge(settings, {"data": {"train_size": rows, "source": None}})
        yield f"{rows} labels", compare({**own, "auxiliary": {"model": mnist_model()}}, seed)[0]


def timm(seed):
    """On 2,000 of CIFAR-10's images, stored as JPEG."""
    settings = config("timm-cifar")
    images = {"name": "images", "path": DATA / "cifar10_jpeg" / "images.zip"}
    yield "30 labels", compare({**settings, "data": settings["data"] | images}, seed)[0]


def main():
    studies = {study.__name__: study for study in (arerm, psat, decoys, wine, usps, timm)}
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in studies if name != "timm" or find_spec("timm")]
    parser.add_argument("names", nargs="*", default=usual)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.names:
        start, found = time.process_time(), defaultdict(list)
        for seed in range(1, arguments.seeds + 1):  # the configs were developed on seed 0
            for case, figures in studies[name](seed):
                print(name, seed, case, figures, file=sys.stderr, flush=True)
                for method, value in figures.items():
                    found[case, method].append(value)
        print(f"{name} ({time.process_time() - start:.0f} s of CPU)")
        for (case, method), values in found.items():
            half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
            print(f"  {case:12}{method:20}{np.mean(values):8.3f} ± {half:.3f}", flush=True)


if __name__ == "__main__":
    main()
