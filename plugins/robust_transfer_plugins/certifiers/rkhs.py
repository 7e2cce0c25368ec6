"""Certificates for models with a Gaussian or polynomial kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Threat
from robust_transfer.nn import Box
from robust_transfer.nn.rkhs import ends_in_kernel, rkhs_lower_bounds
from robust_transfer_plugins.certifiers.interval import Interval


@dataclass(frozen=True)
class RKHS:
    """The worst case of a kernel model's tangent, less the most that its RKHS norm lets it bend."""

    every_row = True

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        if (verdict := Interval().supports(model, threat)) is not True:
            return verdict
        return ends_in_kernel(model) or "the model does not end in a Gaussian or polynomial kernel"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        if not all(weight.isfinite().all() for weight in problem.model.parameters()):
            return torch.full_like(problem.enough, -torch.inf)
        box = Box.around(problem.x, problem.threat)
        return rkhs_lower_bounds(problem.model, box, problem.specification)


OFFERS = {"rkhs": RKHS}
