"""A decision threshold as a model's last layer.

The layer subtracts the threshold's logit, so the sign of the output is the decision. Attacks,
certifiers and exports then follow the threshold without knowing of it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from robust_transfer.evaluation.subject import placement
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.layers import Reshape


@dataclass(frozen=True)
class Decision:
    """A threshold that has been settled. It is stored with the model."""

    positive: str
    threshold: float
    """The positive class is predicted when its probability is above this."""
    shift: float
    """What is subtracted from the second class's logit."""
    recall: float | None = None
    """The recall that the threshold was chosen to reach, if the user did not set it."""
    chosen_on: str | None = None
    """The rows that chose it."""

    @classmethod
    def at(cls, threshold: float, classes: tuple[str, ...], positive: int) -> Self:
        logit = math.log(threshold) - math.log1p(-threshold)
        return cls(classes[positive], threshold, logit if positive else -logit)

    @classmethod
    def stored_in(cls, description: Mapping[str, Any]) -> Self | None:
        return cls(**description["decision"]) if description.get("decision") else None

    def applied_to(self, model: nn.Module) -> nn.Module:
        shift = linear_layer(torch.ones(1, 1), torch.tensor([-self.shift], dtype=torch.float64))
        device, dtype = placement(model, torch.zeros(0))
        return nn.Sequential(model, Reshape((1,)), shift.to(device, dtype)).eval()


def as_trained(model: nn.Module, description: Mapping[str, Any]) -> nn.Module:
    """A stored model without its threshold or its smoothing."""
    wrapped = description.get("decision") or description.get("smoothed")
    return next(model.children()) if wrapped else model
