"""Exact certificates for linear models."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Supported, Threat
from robust_transfer.nn import is_affine


@dataclass(frozen=True)
class ExactLinear:
    """The true minimum: the clean value less the threat's support function along the slope."""

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        if not is_affine(model):
            return "the model is not linear"
        return isinstance(threat, Supported) or "the threat has no exact linear maximum"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        x, threat = problem.x, cast(Supported, problem.threat)
        with torch.enable_grad():
            weights = torch.autograd.functional.jacobian(problem.model, x[:1]).reshape(
                -1, x[0].numel()
            )
        outputs = problem.model(x).reshape(len(x), -1, 1)
        clean: Tensor = (problem.specification @ outputs)[..., 0]
        slopes = (row[:, None] @ weights for row in problem.specification.unbind(dim=1))
        return clean - torch.cat([threat.support(x, -slope) for slope in slopes], dim=1)


OFFERS = {"exact_linear": ExactLinear}
