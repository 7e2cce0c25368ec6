"""Lipschitz certificates, for networks with limited norms and for kernel models."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Enclosed, Threat
from robust_transfer.nn import Box
from robust_transfer.nn.lipschitz import lipschitz_lower_bounds
from robust_transfer.nn.norms import layers_without_constant


@dataclass(frozen=True)
class Lipschitz:
    """The clean score, less the threat's Euclidean radius times the layers' constants."""

    every_row = True

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        if unknown := layers_without_constant(model):
            return f"it knows no Lipschitz constant for the layer {', '.join(unknown)}"
        return isinstance(threat, Enclosed) or "the threat has no enclosing box"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        if not all(weight.isfinite().all() for weight in problem.model.parameters()):
            return torch.full_like(problem.enough, -torch.inf)
        box = Box.around(problem.x, problem.threat)
        return lipschitz_lower_bounds(problem.model, box, problem.specification)


OFFERS = {"lipschitz": Lipschitz}
