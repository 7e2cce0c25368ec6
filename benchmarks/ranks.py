"""Adversarial training of the CNN on two CPU ranks beside one, with one thread for each rank.

    python benchmarks/ranks.py [EPOCHS]

It compares the throughput that each run logs, which leaves out starting the ranks. The images are
random, since their content does not change the work. It needs two idle cores.
"""

import sys
import tempfile

import torch

import robust_transfer

ROWS, HELD_OUT, BATCH = 1024, 32, 256


def rows_per_second(ranks: int, epochs: int, folder: str) -> float:
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(ROWS + HELD_OUT, 1, 28, 28, generator=generator)
    y = torch.randint(10, (len(x),), generator=generator)
    config = {
        "data": {"name": "arrays", "x": x, "y": y, "split": ["train"] * ROWS + ["test"] * HELD_OUT},
        "threat": {"name": "linf", "eps": 0.1, "domain": [0, 1]},
        "representation": "cnn",
        "algorithm": {"name": "scratch", "target": {"epochs": epochs, "batch_size": BATCH}},
        "attack": {"name": "pgd", "steps": 10},
        "evaluation": {"attacks": ["fgsm"], "certifiers": []},
        "bounds": [],
        "baselines": {},
        "trainer": {"accelerator": "cpu", "devices": ranks},
        "tracking": {"uri": folder},
    }
    torch.set_num_threads(ranks)
    return robust_transfer.run(config).metrics["time/throughput/target"]


def main(epochs: int = 20) -> None:
    with tempfile.TemporaryDirectory() as folder:
        one, two = (rows_per_second(ranks, epochs, folder) for ranks in (1, 2))
    print(f"one rank: {one:,.0f} rows a second; two ranks: {two:,.0f}; ratio {two / one:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
