"""Interval bounds: the cheapest certificate, and tight for networks trained on it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Enclosed, Threat
from robust_transfer.nn import Box, interval_lower_bounds, unknown_layers
from robust_transfer.nn.cost import Footprint, chunks

HELD_VALUES = 2**24


@dataclass(frozen=True)
class Interval:
    """Push a box through the layers."""

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        if unknown := unknown_layers(model):
            return f"it has no rule for the layer {', '.join(unknown)}"
        return isinstance(threat, Enclosed) or "the threat has no enclosing box"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        # The last layer's input is held once for each bound.
        each = Footprint.of(problem.model, problem.x).widest * max(8, problem.enough.shape[1])
        bounds = []
        for rows in chunks(len(problem.x), each, HELD_VALUES):
            box = Box.around(problem.x[rows], problem.threat)
            bounds.append(interval_lower_bounds(problem.model, box, problem.specification[rows])[1])
        return torch.cat(bounds)


OFFERS = {"interval": Interval}
