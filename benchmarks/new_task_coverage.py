"""How often `new_task` fails, on synthetic tasks whose true robust error is known.

The run's own code learns and certifies 300 held-out tasks once. Each trial then draws 24 of them
for the bound, and one more as the target. Broken variants face the same trials.
"""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.refits import held_out_trials
from robust_transfer.studies.planning.trials import Trials
from robust_transfer_plugins.bounds.new_task import NewTaskQuantities

TASKS, TRIALS, EPS = 300, 10_000, 0.02
CONFIG = {
    "data": {"name": "synthetic", "dimension": 6, "features": 3, "train_size": 10}
    | {"sources": TASKS + 6, "source_size": 1010},
    "threat": {"name": "linf", "eps": EPS},
    "representation": {"name": "linear", "features": 3},
    "algorithm": {
        "name": "mtrl",
        "source": {"objective": "certified", "epochs": 2, "learning_rate": 0.05},
        "target": {"objective": "certified", "lam": 0.01},
    },
    "bounds": [{"name": "new_task", "tasks": TASKS}],
    "baselines": {},
}


def bound(tasks, delta):
    run = SimpleNamespace(held_out_tasks=tasks, outline=SimpleNamespace(delta=delta))
    run.shared = lambda work: work(run)
    return NewTaskQuantities().compute("new_task/bound", run).value


def measured(trial, truth, true_risk):
    """The task with its report kept, and its model's true robust error."""
    report, head = trial.certify(), truth.source_heads[int(trial.name.rpartition("-")[2])]
    brackets = {}

    def bracket(delta):
        return brackets.get(delta) or brackets.setdefault(delta, report.bracket(delta))

    kept = SimpleNamespace(**vars(report), bracket=bracket)
    task = SimpleNamespace(name="", shares_inputs=False, fresh=True, certify=lambda tighten: kept)
    return task, true_risk(trial.model, replace(truth, target_head=head), EPS)


if __name__ == "__main__":
    true_risk = runpy.run_path(str(Path(__file__).with_name("coverage.py")))["true_risk"]
    job = prepare(CONFIG)
    learner = Trials(job, "certified_error", 1).pretrained(job.tasks.sources)
    pairs = [measured(trial, job.tasks.truth, true_risk) for trial in held_out_trials(learner)]
    tasks, truths = zip(*pairs, strict=True)
    variants = {
        "new_task": lambda held: bound(held, 0.05),
        "broken: the second-worst task": lambda held: bound(held, 0.1),
        "broken: only 12 tasks": lambda held: bound(held[:12], 0.1),
    }
    random = np.random.default_rng(0)
    draws = [random.choice(TASKS, 25, replace=False) for _ in range(TRIALS)]
    actual = np.array([truths[draw[0]] for draw in draws])
    for name, variant in variants.items():
        found = np.array([variant([tasks[index] for index in draw[1:]]) for draw in draws])
        print(
            f"{name}: mean bound {found.mean():.3f}, mean truth {actual.mean():.3f}, "
            f"fails in {(actual > found).mean():.1%} of {TRIALS:,} trials (5% allowed)"
        )
