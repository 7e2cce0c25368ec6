"""The `auto` cascade beside AutoAttack (standard), with one thread and certifiers off.

    pip install pyautoattack
    python benchmarks/autoattack.py [MODEL ...]

It exits with 1 if `auto` leaves over half a point more accuracy on any model, or is less than ten
times as fast in the geometric mean.
"""

import logging
import sys
import time
from statistics import geometric_mean, mean

import torch
from attack_models import CASES, OTHER_CASES, Case
from pyautoattack import AutoAttack
from torch import Tensor, nn

import robust_transfer

SEEDS = (0, 1, 2)


class Padded(nn.Module):
    """Two logits and two that never win, since AutoAttack's targeted loss needs four."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(self.model(x), (0, 2), value=-1e3)


@torch.no_grad()
def accuracy(case: Case, adversarial: Tensor) -> float:
    """Both sides are judged here, by the same rule."""
    change = (adversarial - case.x).flatten(1)
    size = change.norm(p=torch.inf if case.norm == "linf" else 2, dim=1)
    assert size.max() <= case.eps * 1.0001 and adversarial.min() >= 0 and adversarial.max() <= 1
    right = (case.model(adversarial).argmax(1) == case.y) & (case.model(case.x).argmax(1) == case.y)
    return 100 * int(right.sum()) / len(right)


def theirs(case: Case) -> tuple[float, float]:
    binary = case.model(case.x[:1]).shape[1] == 2
    model = Padded(case.model) if binary else case.model
    attack = AutoAttack(model, norm=case.norm.capitalize(), eps=case.eps, seed=0)
    if binary:  # it spends nothing on the padding
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = 1
    start = time.process_time()
    adversarial, _ = attack.run_standard_evaluation(case.x, case.y)
    seconds = time.process_time() - start
    return accuracy(case, adversarial), seconds


def ours(case: Case, seed: int) -> tuple[float, float]:
    start = time.process_time()
    report = robust_transfer.evaluate(
        case.model, case.x, case.y, threat=case.threat, certifiers=[], seed=seed
    )
    seconds = time.process_time() - start
    return accuracy(case, report.adversarial), seconds


def main() -> int:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    ratios, excesses, tiny = [], [], nn.Linear(2, 2)
    robust_transfer.evaluate(tiny, torch.rand(2, 2), [0, 1], threat={"name": "l2", "eps": 1})
    print("| Model | Threat | Clean | AutoAttack | auto, by seed | CPU seconds | Times faster |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        case = (CASES | OTHER_CASES)[name]()
        case.model.requires_grad_(False)
        # Our runs go either side of theirs, so that a change in the machine's load hits both.
        runs = [ours(case, SEEDS[0])]
        reference, slow = theirs(case)
        runs += [ours(case, seed) for seed in SEEDS[1:]]
        accuracies, seconds = zip(*runs, strict=True)
        ratios.append(slow / mean(seconds))
        excesses.append(mean(accuracies) - reference)
        print(
            f"| {name} | {case.norm} {case.eps:.3g} | {accuracy(case, case.x):.1f}% "
            f"| {reference:.1f}% | {', '.join(f'{value:.1f}' for value in accuracies)} "
            f"| {slow:.1f} against {mean(seconds):.2f} | {ratios[-1]:.1f} |",
            flush=True,
        )
    print(f"Geometric mean: {geometric_mean(ratios):.1f} times faster.")
    print(f"Robust accuracy, ours less theirs: at most {max(excesses):+.2f} points.")
    return int(geometric_mean(ratios) < 10 or max(excesses) > 0.5 + 1e-9)


if __name__ == "__main__":
    sys.exit(main())
