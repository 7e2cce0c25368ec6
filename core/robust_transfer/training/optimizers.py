"""A stage's optimiser, and its learning rate and threat size as functions of the step."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from robust_transfer.contracts import Training


def make_optimizer(
    training: Training, weights: Iterable[Tensor], fused: bool = True
) -> torch.optim.Optimizer:
    rate, decay = training.learning_rate, training.weight_decay
    if training.optimizer == "sgd":
        return torch.optim.SGD(weights, rate, momentum=training.momentum, weight_decay=decay)
    adam = torch.optim.AdamW if training.optimizer == "adamw" else torch.optim.Adam
    return adam(weights, rate, weight_decay=decay, fused=fused)


def step_size(training: Training, step: int, steps: int) -> float:
    """The learning rate of a step, counted from 0."""
    return training.learning_rate * rate_factor(training, step, steps)


def rate_factor(training: Training, step: int, steps: int) -> float:
    """A step's learning rate as a share of `learning_rate`."""
    match training.schedule:
        case "constant":
            factor = 1.0
        case "cosine":
            factor = (1 + math.cos(math.pi * step / steps)) / 2
        case "inverse":
            factor = 1 / (step + 1)
        case "inverse_sqrt":
            factor = (step + 1) ** -0.5
        case "multistep":
            factor = 0.1 ** sum(step >= round(share * steps) for share in training.milestones)
        case "one_cycle":
            factor = _one_cycle(step, steps)
    return factor * _rising(training.warmup, step, steps)


def threat_share(training: Training, step: int, steps: int) -> float:
    """A step's threat as a share of its full size."""
    return _rising(training.ramp, step, steps)


def _rising(share: float, step: int, steps: int) -> float:
    return min(1.0, (step + 1) / (share * steps)) if share else 1.0


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _one_cycle(step: int, steps: int) -> float:
    """The curve of torch's OneCycleLR at its defaults, with a peak of 1."""
    first, last, peak = 1 / 25, 1 / 25e4, max(0.3 * steps - 1, 0)
    if step <= peak:
        return 1 + (first - 1) * _cosine(step / peak) if peak else 1.0
    return last + (1 - last) * _cosine(min(1, (step - peak) / max(steps - 1 - peak, 1)))
