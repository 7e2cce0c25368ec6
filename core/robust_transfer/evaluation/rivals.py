"""Bounding the margins of a model with very many classes.

A row's specification has a line for each wrong class, so its cost grows with the square of their
number. Here a box around the outputs bounds all margins at once, and a certifier is asked only
about the rivals that this leaves closest.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Enclosed, Scoring, Threat
from robust_transfer.nn import Box, unknown_layers
from robust_transfer.nn.box import flat
from robust_transfer.nn.interval import enclose

MANY_CLASSES = 100
RIVALS = 16  # that a certifier is asked about at one time


def has_many_rivals(model: nn.Module, threat: Threat, scoring: Scoring, outputs: int) -> bool:
    """Whether there are so many, and a box can be pushed through the model."""
    many = scoring.kind == "multiclass" and outputs > MANY_CLASSES and not scoring.two_sided
    return many and isinstance(threat, Enclosed) and not unknown_layers(model)


def box_margins(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, scoring: Scoring) -> Tensor:
    """Lower bounds (rows, J): the least output of the right class, less the most of each other."""
    box = enclose(model, Box.around(x, threat))
    worst = flat(box.upper).scatter(1, y[:, None], flat(box.lower).gather(1, y[:, None]))
    margins = scoring.scores(worst, y)
    return margins.where(margins.isfinite(), -torch.inf)


def margin_matrix(y: Tensor, slots: Tensor, outputs: Tensor) -> Tensor:
    """The lines `slots` (rows, some) of each row's specification: (rows, some, K)."""
    right, matrix = y[:, None].expand_as(slots), outputs.new_zeros(*slots.shape, outputs.shape[1])
    rivals = slots + (slots >= right)
    return matrix.scatter_(2, right[..., None], 1.0).scatter_(2, rivals[..., None], -1.0)


def closest_first(known: Tensor, goal: Tensor, bound: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Tighten the bounds `known` (rows, J), beginning with the closest rival classes.

    A row is done when all its bounds exceed `goal` (rows, 1), or when a tightened one does not.
    `bound(rows, slots)` gives new bounds for those rows, at their slots (rows, RIVALS) of J.
    """
    lower, rows = known.clone(), torch.arange(len(known), device=known.device)
    for group in known.argsort(dim=1, stable=True).split(RIVALS, dim=1):
        slots = group[rows]
        best = lower[rows[:, None], slots].maximum(bound(rows, slots))
        lower[rows[:, None], slots] = best
        rows = rows[(best > goal[rows]).all(dim=1) & (lower[rows] <= goal[rows]).any(dim=1)]
        if not len(rows):
            break
    return lower
