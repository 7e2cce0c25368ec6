"""Exact certificates for linear models."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Supported, Threat
from robust_transfer.nn import is_affine
from robust_transfer.nn.cost import chunks
from robust_transfer.nn.lipschitz import affine_slopes

HELD_VALUES = 2**20


@dataclass(frozen=True)
class ExactLinear:
    """The true minimum: the clean value less the threat's support function along the slope."""

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        if not is_affine(model):
            return "the model is not linear"
        return isinstance(threat, Supported) or "the threat has no exact linear maximum"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        x, threat = problem.x, cast(Supported, problem.threat)
        outputs = problem.model(x.clone()).reshape(len(x), -1, 1)
        weights = affine_slopes(problem.model, x[:1], torch.eye(outputs.shape[1]).to(x)[None])[0]
        clean: Tensor = (problem.specification @ outputs)[..., 0]
        parts = chunks(clean.shape[1], x.numel(), HELD_VALUES)
        slopes = (problem.specification[:, part] @ weights for part in parts)
        return clean - torch.cat([threat.support(x, -slope) for slope in slopes], dim=1)


OFFERS = {"exact_linear": ExactLinear}
