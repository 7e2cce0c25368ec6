"""Small data sets and configs for the tests of streaming."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(200, size=(240, 6, 6, 3), dtype="u1")
LABELS = np.arange(240) % 2
PIXELS[LABELS == 1, :3] += 55
TASKS = np.repeat(["a", "b", "c"], [50, 50, 140])


def config(data, **changes):
    return {
        "data": {"target_task": "c", "train_size": 40, **data},
        "threat": {"name": "linf", "eps": 0.02, "domain": [0, 1]},
        "representation": {"name": "mlp", "hidden": [8], "features": 4},
        "attack": {"name": "pgd", "steps": 1},
        "algorithm": {
            "name": "mtrl",
            "source": {"epochs": 2, "batch_size": 16},
            "target": {"lam": 0.01},
        },
        "evaluation": {"attacks": [{"name": "pgd", "steps": 2}], "certifiers": ["interval"]},
        "bounds": ["holdout"],
        "baselines": {},
        **changes,
    }


def folder():
    for row, (image, label, task) in enumerate(zip(PIXELS, LABELS, TASKS, strict=True)):
        path = Path("images", task, str(label), f"{row:03}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return {"name": "images", "path": "images"}


Y = torch.arange(200) % 2
X = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)) + Y[:, None]


class Noisy(Dataset):
    """The row's number, then its features with noise from each of the three global generators."""

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        noise = torch.tensor([torch.rand(()), np.random.rand(), random.random()])
        return torch.cat([torch.tensor([row / 256]), X[row] + noise]), Y[row]


def noisy_config(dataset, **data):
    return {
        "data": {"name": "arrays", "dataset": dataset, **data},
        "threat": {"name": "linf", "eps": 0.02},
        "representation": {"name": "mlp", "hidden": [4]},
        "attack": {"name": "pgd", "steps": 1, "random_start": False},
        "algorithm": {"name": "scratch", "target": {"epochs": 3, "batch_size": 25}},
        "evaluation": {"attacks": [{"name": "pgd", "steps": 2}], "certifiers": ["interval"]},
        "bounds": ["holdout"],
    }
