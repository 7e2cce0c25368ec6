"""The convex solver's losses of scores t (..., J), signed so that a higher score costs more.

`logistic` is log(1 + Σ exp t). The others are an outer function of the largest score. That maximum
is smoothed as max over the simplex of π · t − softness ‖π − anchor‖² / 2.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_transfer.contracts import TaskKind

TWO_SIDED = ("squared", "absolute", "huber")
LOSSES = ("logistic", "hinge", "squared_hinge", *TWO_SIDED)


def supports(loss: str, kind: TaskKind) -> bool:
    return loss in LOSSES and (kind == "binary" or (loss in TWO_SIDED) == (kind == "regression"))


@dataclass(frozen=True)
class Smoothed:
    value: Tensor
    slack: Tensor
    """value + slack + slopes · (t' − t) is below the true loss at every t'."""
    slopes: Tensor
    shares: Tensor
    """The maximiser π."""


def onto_simplex(values: Tensor) -> Tensor:
    if values.shape[-1] == 2:
        first = ((values[..., :1] - values[..., 1:] + 1) / 2).clamp(0, 1)
        return torch.cat([first, 1 - first], dim=-1)
    counts = torch.arange(1, values.shape[-1] + 1, device=values.device)
    levels = (values.sort(dim=-1, descending=True).values.cumsum(dim=-1) - 1) / counts
    return (values - levels.amax(dim=-1, keepdim=True)).clamp_min(0)


def slots(loss: str, sides: int) -> int:
    """The size of π. The hinge's zero is one more score."""
    return 0 if loss == "logistic" else sides + (loss == "hinge")


def _outer(loss: str, threshold: float, size: Tensor) -> tuple[Tensor, Tensor]:
    if loss in ("hinge", "absolute"):
        return size, torch.ones_like(size)
    if loss == "huber":
        inner = size.clamp(0, threshold)
        return inner * (size - inner / 2), inner
    size = size.clamp_min(0)
    return size.square(), 2 * size


def exact(loss: str, threshold: float, scores: Tensor) -> Tensor:
    if loss == "logistic":
        top = scores[..., 0] if scores.shape[-1] == 1 else scores.logsumexp(dim=-1)
        return torch.nn.functional.softplus(top, threshold=40)
    return _outer(loss, threshold, scores.amax(dim=-1).clamp_min(0))[0]


def smoothed(
    loss: str, threshold: float, scores: Tensor, anchor: Tensor, softness: Tensor
) -> Smoothed:
    """`softness` is (R, 1, 1)."""
    if loss == "logistic":
        value = exact(loss, threshold, scores)
        return Smoothed(value, torch.zeros_like(value), (scores - value[..., None]).exp(), anchor)
    padded = pad(scores, (0, 1)) if loss == "hinge" else scores
    shares = onto_simplex(anchor + padded / softness)
    cost = (softness / 2 * (shares - anchor).square()).sum(dim=-1)
    value, slope = _outer(loss, threshold, (shares * padded).sum(dim=-1) - cost)
    return Smoothed(value, slope * cost, slope[..., None] * shares[..., : scores.shape[-1]], shares)


def curvature(
    loss: str, threshold: float, slopes: Tensor, shares: Tensor, softness: Tensor
) -> list[Tensor]:
    """Vectors c (R, n, J) whose outer products add up to the Hessian, for one output."""
    if loss == "logistic":
        return [(slopes * (1 - slopes)).clamp_min(0).sqrt()]
    slope, sides = slopes.sum(dim=-1, keepdim=True), slopes.shape[-1]
    factors = []
    if loss not in ("hinge", "absolute"):
        bend = (slope < threshold * (1 - 1e-12)).to(slope) if loss == "huber" else 2.0
        factors.append(((slope > 0).to(slope) * bend).sqrt() * shares)
    if shares.shape[-1] == 2:
        tied = (shares > 0).all(dim=-1, keepdim=True)
        stiffness = 1 if loss == "hinge" else slope
        difference = slopes.new_tensor([1.0, -1.0][:sides])
        factors.append((tied * stiffness / (2 * softness)).sqrt() * difference)
    return factors
