"""Interval bounds: the cheapest certificate, and tight for networks trained on it."""

from dataclasses import dataclass

from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Enclosed, Threat
from robust_transfer.nn import Box, interval_lower_bounds, unknown_layers


@dataclass(frozen=True)
class Interval:
    """Push a box through the layers."""

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        if unknown := unknown_layers(model):
            return f"it has no rule for the layer {', '.join(unknown)}"
        return isinstance(threat, Enclosed) or "the threat has no enclosing box"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        box = Box.around(problem.x, problem.threat)
        return interval_lower_bounds(problem.model, box, problem.specification)[1]


OFFERS = {"interval": Interval}
