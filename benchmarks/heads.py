"""Stage 2 on a frozen network: cached features against gradient steps, in CPU-seconds.

The networks are the quickstart's at seed 100, and a public MNIST one without its last layer.
"""

import math
import time
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

import torch
from attack_models import mnist, published
from torch import nn

import robust_transfer
from robust_transfer.contracts import Task
from robust_transfer.experiment.prepare import Job, prepare
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.nn import MultiTask
from robust_transfer.nn.enclosed_rows import EnclosedRows, head_weights
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Fitter, Ledger

LAM = 0.01
PLAIN = {"lam": LAM, "clean_weight": 0.0, "learning_rate": 0.05}
LEARNING_RATES = (0.01, 0.03, 0.1, 0.3)
FIRST_EPOCHS = 3
LADDER = {2.5: 3, 5: 2, 10: 1}
"""Multiples of the bank's time, and how many of the best settings so far get about that long."""


@dataclass(frozen=True)
class Outcome:
    model: nn.Module
    objective: float
    seconds: float


def adapt(job: Job, network: MultiTask, task: Task, solver: str, **target) -> Outcome:
    mtrl = job.config.algorithm
    mtrl = replace(mtrl, solver=solver, target=replace(mtrl.target, **{**PLAIN, **target}))
    fit, start = Fitter(job.setup, job.registry, 0, "adapt"), time.process_time()
    model = mtrl.adapt(network, task, fit)
    return Outcome(model, fit.ledger.fits["adapt/target"].objective, time.process_time() - start)


def adversarial(name: str, job: Job, network: MultiTask, task: Task) -> None:
    """The bank's head meets a fresh PGD-20. Its rival may come within 1%, under its own PGD-10."""
    bank = adapt(job, network, task, "auto", objective="adversarial")
    report = robust_transfer.evaluate(
        bank.model,
        task.x,
        task.y,
        threat=job.setup.threat,
        attacks=[{"name": "pgd", "steps": 20}],
        certifiers=[],
        loss=job.setup.loss,
    )
    penalty = LAM * head_weights(bank.model[1]).square().sum()
    goal = float(report.losses["attacked"].mean() + penalty)
    print(f"{name}, {len(task)} labels: the bank reaches {goal:.4f} in {bank.seconds:.2f} s")

    def steps(rate: float, batch: int, epochs: int) -> tuple[Outcome, float, int, int]:
        settings = {"epochs": epochs, "learning_rate": rate, "batch_size": batch}
        found = adapt(job, network, task, "gradient", objective="adversarial", **settings)
        return found, rate, batch, epochs

    grid = product(LEARNING_RATES, (len(task) // 4, len(task)))
    tried = [steps(rate, batch, FIRST_EPOCHS) for rate, batch in grid]
    for multiple, count in LADDER.items():
        tried.sort(key=lambda entry: entry[0].objective)
        # Short runs favour small batches, so the best of each size goes on while there is room.
        leaders = {entry[2]: entry for entry in reversed(tried)}.values()
        tried.sort(key=lambda entry: all(entry is not leader for leader in leaders))
        tried = [
            steps(rate, batch, math.ceil(epochs * multiple * bank.seconds / last.seconds))
            for last, rate, batch, epochs in tried[:count]
        ]
        best, rate, batch, epochs = min(tried, key=lambda entry: entry[0].objective)
        reached = best.objective <= 1.01 * goal
        print(
            f"  PGD-10, {epochs} epochs, rate {rate}, batch {batch}: {best.objective:.4f} in "
            f"{best.seconds:.2f} s, {best.seconds / bank.seconds:.1f} times as long"
            + ", reached"
            * reached,
            flush=True,
        )
        if reached:
            return


def certified(job: Job, network: MultiTask) -> None:
    task = job.tasks.train.select(slice(40))
    for solver in ("auto", "gradient"):
        found = adapt(job, network, task, solver, objective="certified", min_steps=300)
        print(f"certified, 40 labels, {solver}: {found.objective:.4f} in {found.seconds:.2f} s")


def penalties(job: Job, network: MultiTask) -> None:
    """Five disjoint draws of 40 labels. The error is that of the interval certificate."""
    test = EnclosedRows.of(network.body, job.tasks.test, job.setup.threat)
    draws = [job.tasks.train.select(rows) for rows in torch.arange(200).split(40)]
    for lam in (0.001, 0.01, 0.1, "cv"):
        fits = [adapt(job, network, task, "auto", objective="certified", lam=lam) for task in draws]
        margins = torch.cat([test.margins(head_weights(each.model[1])) for each in fits])
        print(
            f"lam {lam}: certified test error {(margins <= 0).double().mean():.1%}, "
            f"{fmean(each.seconds for each in fits):.2f} s a fit"
        )


def main() -> None:
    torch.set_num_threads(1)
    settings = ["seed=100", "data.train_size=200", "baselines={}"]
    job = prepare("quickstart", [*settings, "attack={name: pgd, steps: 10}"])
    learner = Learner(job, World(), Ledger())
    learner.pretrain()
    certified(job, learner.transferred)
    penalties(job, learner.transferred)

    x, y = mnist()
    task = Task("mnist", x[:200], y[:200], tuple("0123456789"))
    body = published("cnn_a/mnist_cnn_a_adv.model", 1, 28)[:-1]
    wider = replace(job, setup=replace(job.setup, threat=replace(job.setup.threat, eps=0.3)))
    for labels in (200, 20):
        adversarial("digits", job, learner.transferred, job.tasks.train.select(slice(labels)))
        network = MultiTask(body, [task], job.setup.head)
        adversarial("mnist", wider, network, task.select(slice(labels)))


if __name__ == "__main__":
    main()
