"""Exact certificates for finite threats."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from robust_transfer.contracts import CertifyProblem, Threat
from robust_transfer.contracts.threat import Enumerable


@dataclass(frozen=True)
class Enumerate:
    """Try every point. It needs no rule for any layer, only a model that is not random."""

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        return isinstance(threat, Enumerable) or "the threat is not a finite set"

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        def values(x: Tensor) -> Tensor:
            outputs: Tensor = problem.model(x.clone()).reshape(len(x), -1, 1)
            return (problem.specification @ outputs.to(x.dtype))[..., 0]

        least = values(problem.x)
        # A row's outputs must depend on nothing else: not on chance, nor on the rest of its batch.
        alone = problem.model(problem.x[:1].clone()).flatten().to(least.dtype)
        same = torch.allclose(problem.specification[0] @ alone, least[0], rtol=1e-6, atol=1e-9)
        if not same or not torch.equal(least.nan_to_num(), values(problem.x).nan_to_num()):
            return torch.full_like(least, -torch.inf)
        for variant in cast(Enumerable, problem.threat).variants(problem.x):
            least = least.minimum(values(variant))
        return least


OFFERS = {"enumerate": Enumerate}
