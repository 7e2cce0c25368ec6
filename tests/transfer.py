"""Small problems for hypothesis transfer."""

import numpy as np
import torch
from torch import nn

from oracle import rows

GOOD = np.array([[2, -1.5, 0, 0.125, 1, -0.75]])
"""Close to the rule behind `rows`, with the bias last."""


def linear(matrix):
    layer = nn.Linear(matrix.shape[1] - 1, len(matrix))
    layer.load_state_dict(
        {"weight": torch.tensor(matrix[:, :-1]), "bias": torch.tensor(matrix[:, -1])}
    )
    return layer


def on_rows(kind, count=40, **settings):
    """A config that trains on `rows(kind)`, in that order."""
    parts = zip(rows(kind, count), rows(kind, seed=1), strict=True)
    x, y = (np.concatenate(part) for part in parts)
    data = {"name": "arrays", "x": x, "y": y, "split": np.array(["train"] * count + ["test"] * 40)}
    return {"data": data, "threat": {"name": "linf", "eps": 0.05}, **settings}


def objective(learner):
    return learner.ledger.fits["adapt/target"].objective


FACTORIES = """
import torch
from torch import nn


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.last(torch.relu(self.first(x)))


class Unusual(Plain):
    def forward(self, x):
        return self.last(torch.sin(self.first(x)))


def plain():
    return Plain()


def unusual():
    return Unusual()
"""
"""A user's module. Only its first model can be read as known layers."""


def quick(store, **settings):
    """Settings that spare a tracked run all that it can do without."""
    evaluation = {"attacks": ["fgsm"], "certifiers": ["auto"], "source_rows": 0}
    tracking = {"uri": store.partition("=")[2]}
    spared = {"attack": "fgsm", "bounds": [], "baselines": {}}
    return {**spared, "evaluation": evaluation, "tracking": tracking, **settings}
