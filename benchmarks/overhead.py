"""A tracked adversarial training of the CNN beside a bare PyTorch loop with torchattacks.

    pip install --no-deps torchattacks
    python benchmarks/overhead.py [ROUNDS] [EPOCHS] [CHANNELS]

Both train the same layers on the same MNIST rows with Adam and ten steps of PGD from a random
start, on one thread. They take turns, and are timed in CPU seconds of the whole process, so the
tracker's thread counts. Ours includes its checkpoint and its last pass for the objective.
"""

import sys
import tempfile
import time
from statistics import median
from unittest import mock

import torch
import torchattacks
from attack_models import mnist
from torch import Tensor, nn

import robust_transfer
from robust_transfer.experiment.running.learning import Learner
from robust_transfer_plugins.representations.networks import CNN

ROWS, HELD_OUT, BATCH, EPS, STEPS, RATE = 512, 256, 128, 0.1, 10, 0.003


def bare(x: Tensor, y: Tensor, epochs: int, folder: str) -> tuple[nn.Module, float]:
    start = time.process_time()
    network = CNN()
    model = nn.Sequential(network.build(tuple(x.shape[1:])), nn.Linear(network.features, 10))
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    attack = torchattacks.PGD(model, EPS, 2.5 * EPS / STEPS, STEPS, random_start=True)
    for _ in range(epochs):
        for rows in torch.randperm(ROWS).split(BATCH):
            loss = nn.functional.cross_entropy(model(attack(x[rows], y[rows])), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model, time.process_time() - start


def tracked(x: Tensor, y: Tensor, epochs: int, folder: str) -> tuple[nn.Module, float]:
    target = {"epochs": epochs, "batch_size": BATCH, "learning_rate": RATE}
    config = {
        "data": {"name": "arrays", "x": x, "y": y, "split": ["train"] * ROWS + ["test"] * HELD_OUT},
        "threat": {"name": "linf", "eps": EPS, "domain": [0, 1]},
        "representation": {"name": "cnn", "normalize": False},
        "algorithm": {"name": "scratch", "target": {**target, "schedule": "constant", "ramp": 0}},
        "attack": {"name": "pgd", "steps": STEPS, "random_start": True},
        "evaluation": {"attacks": ["fgsm"], "certifiers": []},
        "bounds": [],
        "tracking": {"uri": folder},
    }
    learn, seconds = Learner.learn, []

    def timed(learner: Learner) -> nn.Module:
        start = time.process_time()
        model = learn(learner)
        seconds.append(time.process_time() - start)
        return model

    with mock.patch.object(Learner, "learn", timed):
        run_id = robust_transfer.run(config).run_id
    return robust_transfer.load(run_id, tracking_uri=folder), seconds[0]


def main(rounds: int = 3, epochs: int = 10, channels: int = 1) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y = (part[: ROWS + HELD_OUT] for part in mnist())
    x = x.repeat(1, channels, 1, 1)
    rates: dict[str, list[float]] = {"bare": [], "tracked": []}
    errors = {}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(rounds + 1):
            for train in (bare, tracked):
                model, seconds = train(x, y, epochs if turn else 1, folder)  # the first warms up
                rates[train.__name__] += [ROWS * epochs / seconds] if turn else []
                if turn == rounds:
                    found = torchattacks.PGD(model, EPS, EPS / 8, 20)(x[ROWS:], y[ROWS:])
                    errors[train.__name__] = (model(found).argmax(1) != y[ROWS:]).double().mean()
    for name, each in rates.items():
        print(f"{name}: {median(each):,.0f} rows a second; test error {errors[name]:.1%} under PGD")
    ratios = [ours / theirs for theirs, ours in zip(*rates.values(), strict=True)]
    print(f"tracked / bare: {median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
