"""Branch and bound: split a row's set until every part is proved, or a counterexample is found."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Certifier, CertifyProblem, Threat
from robust_transfer.errors import require
from robust_transfer.nn.cost import Footprint
from robust_transfer.nn.crown import Relaxation
from robust_transfer_plugins.certifiers.branching.attack import Attacker
from robust_transfer_plugins.certifiers.branching.dual import Meter
from robust_transfer_plugins.certifiers.branching.network import Network, open_units
from robust_transfer_plugins.certifiers.branching.tree import Tree
from robust_transfer_plugins.certifiers.crown import Crown
from robust_transfer_plugins.certifiers.interval import Interval

BUDGET = 2e11
ATTACK_SHARE = 0.15  # of the work on a row, for the search for a counterexample
HELD_WEIGHTS = 2**25  # in the reduced network of one row


@dataclass(frozen=True)
class BranchAndBound:
    """Split on the signs of ReLUs, or on the inputs if they are few, and bound each part."""

    budget: float = BUDGET
    """Multiply-adds that one open row may take. The default is about 20 seconds of one core."""
    tightest: bool = True
    """Also tighten bounds with no threshold to pass, as in a regression without a tolerance."""

    def __post_init__(self) -> None:
        require(self.budget > 0, "budget must be positive.")

    @property
    def every_row(self) -> bool:
        """A row that is decided costs nothing, as none of its bounds is wanted."""
        return self.tightest

    def supports(self, model: nn.Module, threat: Threat) -> bool | str:
        return Crown().supports(model, threat)

    def stages(self, model: nn.Module, threat: Threat) -> list[Certifier]:
        if self.supports(model, threat) is not True:
            return [self]  # whose refusal says why
        return [Interval(), Crown(budget=min(self.budget, 1e9)), self]

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        return self.bounds_and_points(problem)[0]

    @torch.no_grad()
    def bounds_and_points(self, problem: CertifyProblem) -> tuple[Tensor, Tensor]:
        lower, points = torch.full_like(problem.enough, -torch.inf), problem.x.clone()
        wanted = problem.enough.isfinite() | (problem.enough == torch.inf) & self.tightest
        rows = wanted.any(dim=1).nonzero()[:, 0]
        size = Footprint.of(problem.model, problem.x)
        if not len(rows) or size.work * problem.enough.shape[1] * 10 > self.budget:
            return lower, points
        problem = replace(problem, enough=problem.enough.where(wanted, -torch.inf))
        attacker = Attacker(problem.model, size)
        refuted, points[rows] = attacker.screen(problem.select(rows))
        for row in rows[~refuted].tolist():
            asked = wanted[row]
            own = problem.select(slice(row, row + 1))
            own = replace(
                own, specification=own.specification[:, asked], enough=own.enough[:, asked]
            )
            lower[row, asked], points[row] = self._row(own, attacker, points[row])
        return lower, points

    def _row(
        self, problem: CertifyProblem, attacker: Attacker, point: Tensor
    ) -> tuple[Tensor, Tensor]:
        meter, size = Meter(self.budget), attacker.size
        relaxation = Relaxation.of(problem.model, problem.x, problem.threat, self.budget / 10)
        lower = relaxation.lower_bounds(problem.specification)[0]
        asked = ~(lower > problem.enough[0])
        units = open_units(relaxation)
        if not (asked.any() and units):
            return lower, point
        problem = replace(
            problem, specification=problem.specification[:, asked], enough=problem.enough[:, asked]
        )
        hunt = attacker.hunt(problem, point, meter)
        weights = units * (units + problem.x.numel())
        cost = 2 * units * size.work + 30 * weights
        if (
            weights > HELD_WEIGHTS
            or cost > meter.left / 2
            or not (relaxation.start.radius > 0).any()
        ):
            return lower, point
        meter.left -= cost
        hunt.from_random(self.budget * ATTACK_SHARE / 10)
        if hunt.refuted:
            return lower, hunt.point
        network = Network.of(relaxation, problem.specification[0])
        tree = Tree(network, hunt.goal(), meter)
        tree.plant(lower[asked])
        while tree.open and meter.left > 0 and not (hunt.refuted or tree.stuck):
            if hunt.spent < ATTACK_SHARE * (self.budget - meter.left):
                worst = tree.worst(hunt.batch)
                hunt.from_points(network.points(worst.minimiser.T), worst.output)
                tree.goal = hunt.goal()
            elif tree.within_reach() or not problem.enough.isfinite().all():
                tree.grow()
            else:
                break
        lower[asked] = lower[asked].fmax(tree.bounds())
        return lower, hunt.point


OFFERS = {"branch_and_bound": BranchAndBound}
