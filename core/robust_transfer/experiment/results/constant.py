"""The best predictor that ignores its input. No attack can move it, so it is the bar to clear."""

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from robust_transfer.contracts import Scoring, Task
from robust_transfer.solvers.lbfgs import minimise


def constant_metrics(train: Task, test: Task, scoring: Scoring) -> dict[str, float]:
    """Its test error and test loss, each for the constant that is best on the training rows."""
    y = test.y.double() if test.classes is None else test.y
    outputs = _least_loss(train, scoring).expand(len(y), -1)
    metrics = {"constant/test/loss": float(scoring.losses(outputs, y).mean())}
    if train.classes is not None:
        metrics["constant/test/error"] = float((y != train.y.bincount().argmax()).double().mean())
        return metrics
    metrics["constant/test/rmse"] = float((y - train.y.double().mean()).square().mean().sqrt())
    if scoring.tolerance is not None:
        misses = (y - _most_covering(train.y.double(), scoring.tolerance)).abs() > scoring.tolerance
        metrics["constant/test/error"] = float(misses.double().mean())
    return metrics


def _most_covering(y: Tensor, tolerance: float) -> Tensor:
    """The middle of the window of width 2 · tolerance that holds the most labels."""
    y = y.sort().values
    ends = torch.searchsorted(y, y + 2 * tolerance, right=True)
    start = (ends - torch.arange(len(y))).argmax()
    return (y[start] + y[ends[start] - 1]) / 2


def _least_loss(train: Task, scoring: Scoring) -> Tensor:
    labels, counts = (train.y.double() if train.classes is None else train.y).unique(
        return_counts=True
    )
    shares: Tensor = counts.double() / len(train)

    def risk(outputs: Tensor) -> Tensor:
        return shares @ scoring.losses(outputs.expand(len(labels), -1), labels)

    if train.outputs == 1:
        low, high = (float(labels[0]), float(labels[-1])) if train.classes is None else (-20, 20)
        found = minimize_scalar(
            lambda c: float(risk(torch.tensor([c], dtype=torch.float64))),
            bounds=(low, high),
            options={"xatol": 1e-9},
        )
        return torch.tensor([found.x], dtype=torch.float64)

    priors = torch.full((train.outputs,), 1e-6, dtype=torch.float64).index_put((labels,), shares)
    return minimise(risk, priors.log(), steps=1000)
