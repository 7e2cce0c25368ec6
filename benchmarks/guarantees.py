"""What each guarantee promises from the same labels, and how good its model is.

    python benchmarks/guarantees.py [pacbayes] [margin] [--seeds 0 1 2 3 4]

Every upper end is one-sided at 95%. The source phase of a seed is trained once.
"""

import argparse
import sys
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import torch

from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.results.theory import _evaluate, _evidence
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

QUIET = ["baselines={}", "evaluation.attacks=[]"]
PRIORS = [
    (200, "transferred", 40),
    (200, "transferred", 0),
    (200, "zero", 0),
    (40, "transferred", 20),
]
"""Labels in all, the prior, and the labels that it takes."""


def measure(job, transferred, labels, held_out=0):
    """The guarantee from the first labels of the training rows, and the certified test error."""
    rows = job.tasks.train.select(slice(labels))
    job = replace(job, tasks=replace(job.tasks, train=rows.select(slice(labels - held_out))))
    learner = Learner(job, World(), Ledger(), transferred=transferred)
    model, plan = learner._adapt(job.tasks.train, "adapt"), plan_of(job)
    evidence = _evidence(learner, model, job.tasks.test, {})
    if held_out:
        report = assess(model, rows.select(slice(-held_out, None)), plan)
        upper = report.bracket(2 * job.config.evaluation.delta)[1]
        return upper, evidence.report("heldout").certified_error
    (record,), _, _ = _evaluate(learner, evidence)
    assert record["guaranteed"], record
    return record["theoretical"], record["empirical"]


def source_phase(job):
    learner = Learner(job, World(), Ledger())
    learner.pretrain()
    return learner.transferred


def digits(seed):
    common = [*QUIET, f"seed={seed}", "data.train_size=200", "evaluation.certifiers=[interval]"]
    transferred = source_phase(prepare("pacbayes", common))
    for labels, prior, spent in PRIORS:
        for bound in ("pacbayes", "pacbayes_single"):
            settings = {"prior": prior, "prior_size": spent, "single_draw": bound != "pacbayes"}
            changes = [f"algorithm.{key}={value}" for key, value in settings.items()]
            job = prepare("pacbayes", [*common, *changes, f"bounds=[{bound}]"])
            label = f"{bound}, prior={prior}, prior_size={spent}"
            yield labels, label, measure(job, transferred, labels)
    job = prepare("quickstart", common)
    for labels, held_out in ((200, 160), (40, 20)):
        yield labels, f"mtrl, {held_out} held out", measure(job, transferred, labels, held_out)


def linear(seed):
    common = [*QUIET, f"seed={seed}", "bounds=[margin]"]
    shipped = prepare("margin", common)
    transferred, labels = source_phase(shipped), len(shipped.tasks.train)
    scratch = ["algorithm={name: arerm, lam: 0.0001}", "data.sources=0", "representation=identity"]
    alone = prepare("margin", [*common, *scratch])
    jobs = {"margin, mtrl": (shipped, transferred), "margin, scratch": (alone, source_phase(alone))}
    for count in (labels, labels // 10):
        for label, (job, start) in jobs.items():
            yield count, label, measure(job, start, count)
        yield count, "mtrl, half held out", measure(shipped, transferred, count, count // 2)


def main():
    tables = {"pacbayes": digits, "margin": linear}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=", ".join(tables))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for table in arguments.tables or tables:
        found = defaultdict(list)
        for seed in arguments.seeds:
            for labels, label, figures in tables[table](seed):
                found[labels, label].append(figures)
                print(f"seed {seed}, {labels} labels, {label}: {figures[0]:.3f}", file=sys.stderr)
        print(
            "\n| Labels | Method | Guarantee | Range | Certified test error |\n" + "|---" * 5 + "|"
        )
        for (labels, label), figures in found.items():
            bounds, errors = zip(*figures, strict=True)
            print(
                f"| {labels:,} | {label} | {fmean(bounds):.2f} | "
                f"{min(bounds):.2f}–{max(bounds):.2f} | {fmean(errors):.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
