"""The default certifier, and the rule that lets each model of a sum have its own."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Certifier, CertifyProblem, HasNorm, Threat
from robust_transfer.errors import require
from robust_transfer.nn import Sum, chain, is_affine
from robust_transfer.nn.crown import unsupported_layers
from robust_transfer.nn.graph import leaves
from robust_transfer.nn.lipschitz import peel
from robust_transfer_plugins.certifiers.branch_and_bound import BranchAndBound
from robust_transfer_plugins.certifiers.crown import Crown
from robust_transfer_plugins.certifiers.enumerate import Enumerate
from robust_transfer_plugins.certifiers.interval import Interval
from robust_transfer_plugins.certifiers.linear import ExactLinear
from robust_transfer_plugins.certifiers.lipschitz import Lipschitz
from robust_transfer_plugins.certifiers.rkhs import RKHS

BUDGET = 1e9


@dataclass(frozen=True)
class Auto:
    """The built-in certifiers that suit the model, cheapest first."""

    budget: float = BUDGET
    """Multiply-adds that each stage of `crown` may spend on one row. `branch_and_bound` may spend
    twice that on a row that is still open, which by default is a hundredth of its own default."""

    def __post_init__(self) -> None:
        require(self.budget > 0, "budget must be positive.")

    def stages(self, model: nn.Module, threat: Threat) -> list[Certifier]:
        for exact in (ExactLinear(), Enumerate()):
            if exact.supports(model, threat) is True:
                return [exact]
        if Interval().supports(model, threat) is not True:
            return [Interval()]  # whose refusal says why
        later: list[Certifier] = []
        kernel = bool(unsupported_layers(model))
        # Under linf the Euclidean radius is √d times eps, which linear bounds nearly always beat.
        euclidean = kernel or (isinstance(threat, HasNorm) and threat.norm < math.inf)
        if euclidean and Lipschitz().supports(model, threat) is True:
            later.append(Lipschitz())
        if kernel and RKHS().supports(model, threat) is True:
            later.append(RKHS())
        if euclidean and _ends_in_sum(model):
            later.append(ByBranch(self.budget))
        if not kernel:
            later.append(Crown(budget=self.budget))
        if not kernel and any(type(layer) is nn.ReLU for layer in leaves(model)):
            later.append(BranchAndBound(2 * self.budget, tightest=False))
        return [Interval(), *later]

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        best = torch.full_like(problem.enough, -torch.inf)
        for stage in self.stages(problem.model, problem.threat):
            enough = problem.enough.where(best <= problem.enough, -torch.inf)
            best = best.fmax(stage.lower_bounds(replace(problem, enough=enough)))
        return best


@dataclass(frozen=True)
class ByBranch:
    """For a sum of models: bound each by the method that suits it best, and add the bounds."""

    budget: float = BUDGET
    """Multiply-adds that each stage of `crown` may spend on one row."""

    every_row = True

    def __post_init__(self) -> None:
        require(self.budget > 0, "budget must be positive.")

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        return Interval().supports(model, threat)

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        if not _ends_in_sum(problem.model):  # a sum of one model
            return Auto(self.budget).lower_bounds(problem)
        (*shared, total), directions, offset = peel(problem.model, problem.x, problem.specification)
        assert isinstance(total, Sum)
        auto, settled = Auto(self.budget), torch.full_like(offset, -torch.inf)

        def ending_in(last: nn.Module, weight: Tensor | float, enough: Tensor) -> CertifyProblem:
            model = nn.Sequential(*shared, last).eval()
            return replace(problem, model=model, specification=weight * directions, enough=enough)

        pairs = zip(total.weights, total.branches, strict=True)
        parts = [ending_in(branch, weight, settled) for weight, branch in pairs]
        bounds = torch.stack([auto.lower_bounds(part) for part in parts])
        networks = [i for i, part in enumerate(parts) if not unsupported_layers(part.model)]
        if len(networks) in (0, len(parts)):  # `crown` then takes none of it, or the whole
            return offset + bounds.sum(dim=0)
        # The networks are bounded together, so that their slopes can cancel.
        rest = offset + bounds[[i for i in range(len(parts)) if i not in networks]].sum(dim=0)
        together = Sum(*(total.branches[index] for index in networks))
        together.weights.data = total.weights[networks]
        enough = (problem.enough - rest).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        enough = enough.where(problem.enough < torch.inf, torch.inf)
        found = Crown(budget=self.budget).lower_bounds(ending_in(together, 1.0, enough))
        return rest + found.fmax(bounds[networks].sum(dim=0))


def _ends_in_sum(model: nn.Module) -> bool:
    """Whether only affine layers follow the last `Sum`."""
    layers = [layer for layer in chain(model) if isinstance(layer, Sum) or not is_affine(layer)]
    return bool(layers) and isinstance(layers[-1], Sum)


OFFERS = {"auto": Auto, "by_branch": ByBranch}
