"""The default certifier."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Certifier, CertifyProblem, Threat
from robust_transfer_plugins.certifiers.interval import Interval
from robust_transfer_plugins.certifiers.linear import ExactLinear


@dataclass(frozen=True)
class Auto:
    """The built-in certifiers that suit the model, cheapest first."""

    def stages(self, model: nn.Module, threat: Threat) -> list[Certifier]:
        return [ExactLinear()] if ExactLinear().supports(model, threat) is True else [Interval()]

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        stages = self.stages(problem.model, problem.threat)
        return torch.stack([stage.lower_bounds(problem) for stage in stages]).amax(dim=0)


OFFERS = {"auto": Auto}
