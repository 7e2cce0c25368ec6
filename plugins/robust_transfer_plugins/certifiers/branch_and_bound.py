"""Branch and bound: split a row's set until every part is proved, or a counterexample is found."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Certifier, CertifyProblem, Threat
from robust_transfer.errors import require
from robust_transfer.nn.cost import Footprint
from robust_transfer.nn.crown import Relaxation
from robust_transfer_plugins.certifiers.branching.attack import Attacker, Hunt
from robust_transfer_plugins.certifiers.branching.dual import Meter
from robust_transfer_plugins.certifiers.branching.network import Network, reduction_work
from robust_transfer_plugins.certifiers.branching.tree import Tree
from robust_transfer_plugins.certifiers.crown import Crown
from robust_transfer_plugins.certifiers.interval import Interval

SECOND = 1e10  # about the work that one core does in a second
BUDGET = 20 * SECOND
ATTACK_SHARE = 0.125  # of the work on a row, for the search for a counterexample
FEWEST_PASSES = 500  # through the model, without which a budget is of no use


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

    def advice(self) -> str:
        more, setting = max(BUDGET, 10 * self.budget), "branch_and_bound"
        if more > BUDGET:
            setting = f"'[{{name: {setting}, budget: {more:.3g}}}]'"
        return (
            f"Branch and bound had about {self.budget / SECOND:g} CPU-seconds for each; "
            f"evaluation.certifiers={setting} gives it up to {more / SECOND:,.0f}."
        )

    def lower_bounds(self, problem: CertifyProblem) -> Tensor:
        return self.bounds_and_points(problem)[0]

    @torch.no_grad()
    def bounds_and_points(self, problem: CertifyProblem) -> tuple[Tensor, Tensor]:
        lower, points = torch.full_like(problem.enough, -torch.inf), problem.x.clone()
        wanted = problem.enough.isfinite() | (problem.enough == torch.inf) & self.tightest
        rows = wanted.any(dim=1).nonzero()[:, 0]
        work = Footprint.of(problem.model, problem.x).work
        if not len(rows) or FEWEST_PASSES * work > self.budget:
            return lower, points
        problem = replace(problem, enough=problem.enough.where(wanted, -torch.inf))
        attacker = Attacker(problem.model)
        refuted, points[rows] = attacker.screen(problem.select(rows))
        for row in rows[~refuted].tolist():
            own = _lines(problem.select(slice(row, row + 1)), wanted[row])
            lower[row, wanted[row]], points[row] = self._row(own, attacker, points[row], work)
        return lower, points

    def _row(
        self, problem: CertifyProblem, attacker: Attacker, point: Tensor, work: int
    ) -> tuple[Tensor, Tensor]:
        """One row's bounds and its worst point. `work` is that of a pass through the model."""
        meter, arguments = Meter(self.budget), (problem.model, problem.x, problem.threat)
        relaxation = Relaxation.of(*arguments)
        # Backward bounds seldom fix the sign of more than half of the units that intervals leave.
        if reduction_work(relaxation, share=0.5) < self.budget / 2:
            relaxation = Relaxation.of(*arguments, self.budget / 10)
        lower = relaxation.lower_bounds(problem.specification)[0]
        asked = ~(lower > problem.enough[0])
        if not asked.any() or not (cost := reduction_work(relaxation)):
            return lower, point
        problem = _lines(problem, asked)
        hunt = Hunt(attacker, problem, point, work, ATTACK_SHARE * self.budget)
        spent = 0.0
        if cost < self.budget / 2:
            meter.left -= cost
            tree = Tree(Network.of(relaxation, problem.specification[0]), hunt.goal(), meter)
            tree.plant(lower[asked])
            spent = self._branch(tree, hunt)
            lower[asked] = lower[asked].fmax(tree.bounds())
        # What a hopeless proof has left unspent may still find a counterexample.
        left = min(meter.left, ATTACK_SHARE * self.budget - spent)
        while left > hunt.batch_work and not (hunt.refuted or (lower[asked] > hunt.goal()).all()):
            hunt.run(problem.x[:0], hunt.turn[:0])
            left -= hunt.batch_work
        return lower, hunt.point

    def _branch(self, tree: Tree, hunt: Hunt) -> float:
        """Split and attack in turn. Returns the work that went to the attack."""
        meter, spent = tree.meter, 0.0
        any_gain_counts = not hunt.problem.enough.isfinite().all()
        while tree.open and meter.left > 0 and not (hunt.refuted or tree.stuck):
            if spent < ATTACK_SHARE * (self.budget - meter.left):
                worst = tree.worst(hunt.batch // 2)
                hunt.run(tree.network.points(worst.minimiser.T), worst.output)
                tree.goal = hunt.goal()
                spent, meter.left = spent + hunt.batch_work, meter.left - hunt.batch_work
            elif any_gain_counts or meter.left > 0.75 * self.budget or tree.within_reach():
                tree.grow()
            else:
                break
        return spent


def _lines(problem: CertifyProblem, kept: Tensor) -> CertifyProblem:
    return replace(
        problem, specification=problem.specification[:, kept], enough=problem.enough[:, kept]
    )


OFFERS = {"branch_and_bound": BranchAndBound}
