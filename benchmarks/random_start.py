"""Adversarial training with and without a random start, judged by a stronger attack.

python benchmarks/random_start.py [SEEDS]
"""

import sys
from statistics import mean, stdev

import torch

import robust_transfer
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

CONFIG = {
    "data": {"name": "digits", "train_size": 400},
    "threat": {"name": "linf", "eps": 0.15, "domain": [0, 1]},
    "representation": {"name": "mlp"},
    "algorithm": {"name": "scratch", "target": {"min_steps": 200, "learning_rate": 0.01}},
    "baselines": {},
}
JUDGE = {"name": "pgd", "steps": 30, "restarts": 3}


def attacked_error(attack: dict[str, object], seed: int) -> float:
    job = prepare({**CONFIG, "attack": attack, "seed": seed})
    model, test = Learner(job, World(), Ledger()).learn(), job.tasks.test
    report = robust_transfer.evaluate(
        model, test.inputs(), test.y, threat=job.config.threat, attacks=[JUDGE], certifiers=[]
    )
    return 100 * report.attacked_error


def main(seeds: int = 4) -> None:
    torch.set_num_threads(1)
    print("| Attack | From the input | From a random point | Difference (standard error) |")
    for attack in (*({"name": "pgd", "steps": n} for n in (10, 3, 1)), {"name": "fgsm"}):
        fixed, random = (
            [attacked_error({**attack, "random_start": start}, seed) for seed in range(seeds)]
            for start in (False, True)
        )
        gaps = [ours - theirs for theirs, ours in zip(fixed, random, strict=True)]
        cells = f"{mean(fixed):.1f}% | {mean(random):.1f}% | {mean(gaps):+.1f}"
        print(f"| {attack} | {cells} ({stdev(gaps) / seeds**0.5:.1f}) |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
