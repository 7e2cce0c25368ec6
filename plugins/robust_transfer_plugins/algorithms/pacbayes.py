"""A head on a frozen representation, trained to minimise its own PAC-Bayes guarantee."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Enclosed,
    Fit,
    Ranked,
    Setup,
    SolverStage,
    Task,
    Training,
    is_frozen,
    normalizes,
)
from robust_transfer.errors import require
from robust_transfer.nn import Frozen, MultiTask, unknown_layers
from robust_transfer.nn.enclosed_rows import EnclosedRows, head_weights
from robust_transfer.nn.gaussian_prior import DRAWS, GaussianPrior
from robust_transfer.randomness import isolated
from robust_transfer_plugins.algorithms.heads.ranking import rank_tasks
from robust_transfer_plugins.algorithms.mtrl import MTRL
from robust_transfer_plugins.algorithms.pacbayes_solvers import (
    Objective,
    PosteriorSearch,
    SmoothBound,
    posterior_mode,
)

_SOURCE = replace(MTRL().source, objective="certified")


@dataclass(frozen=True)
class PacBayes:
    """Learn the representation as mtrl does, then the head with the best PAC-Bayes guarantee."""

    source: Training = _SOURCE
    """How the representation trains on the source tasks."""
    prior: Literal["transferred", "zero"] = "transferred"
    """`transferred` is centred on the sources' heads and shaped by them; `zero` ignores them."""
    prior_size: int = 0
    """How many training rows are used to move the prior's centre. They do not count towards the
    guarantee."""
    single_draw: bool = False
    """Return one head drawn from the posterior, in place of its mean."""
    draws: int = DRAWS
    """How many heads are drawn to measure the guarantee. More draws make it a little tighter."""
    steps: int = 100
    """The number of gradient steps on the guarantee."""
    learning_rate: float = 0.15
    """The step size, in standard deviations of the prior. It is multiplied by √(rows / weights),
    because with more rows the head can afford to move further from the prior."""

    example: ClassVar[dict[str, Any]] = {"prior_size": 10, "steps": 5}

    @property
    def claims(self) -> tuple[str, ...]:
        return ("pacbayes_single" if self.single_draw else "pacbayes",)

    def __post_init__(self) -> None:
        require(self.prior_size >= 0, "prior_size cannot be negative.")
        require(min(self.steps, self.draws) > 0, "steps and draws must be positive.")
        require(0 < self.learning_rate < torch.inf, "learning_rate must be positive.")

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        representation = setup.representation
        pretrained = is_frozen(representation)
        require(
            sources or pretrained,
            "The algorithm pacbayes needs source tasks or a frozen pretrained representation.",
        )
        require(
            not (pretrained and normalizes(representation)),
            "representation.normalize would be fitted on the rows that the guarantee counts.",
        )
        require(target_train.classes, "The algorithm pacbayes needs classes, not a regression.")
        require(
            self.prior_size < len(target_train),
            f"algorithm.prior_size is {self.prior_size}, which leaves none of the "
            f"{len(target_train):,} training rows for the guarantee.",
        )
        require(
            setup.head.norm_limit is None,
            "The algorithm pacbayes has a prior in place of head.norm_limit. Leave it out.",
        )
        require(
            isinstance(setup.threat, Enclosed),
            "The algorithm pacbayes needs a threat with an enclosing box.",
        )
        with isolated(0):
            unknown = ", ".join(unknown_layers(representation.build(target_train.shape)))
        require(not unknown, f"The algorithm pacbayes cannot enclose the layer {unknown}.")

    def baselines(self, sources: Sequence[Task], setup: Setup) -> dict[str, Any]:
        target = replace(MTRL().target, objective="certified")
        return MTRL(self.source, target).baselines(sources, setup)

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> MultiTask | None:
        return MTRL(self.source).pretrain(sources, fit)

    def rank(
        self, transferred: MultiTask, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> list[Ranked]:
        return rank_tasks(transferred, sources, target_train, Training("certified"), fit)

    def adapt(self, transferred: MultiTask | None, target_train: Task, fit: Fit) -> nn.Module:
        body = Frozen(copy.deepcopy(transferred.body if transferred else fit.body([target_train])))
        order = torch.randperm(len(target_train), generator=fit.generator("prior rows"))
        spent, counted = order[: self.prior_size].sort().values, order[self.prior_size :]
        fit.record({"prior": self.prior, "prior_rows": spent.tolist()})
        fit.record({"single_draw": self.single_draw, "draws": self.draws})

        task = target_train.select(counted)
        rows = EnclosedRows.of(body, task, fit.setup.threat)
        prior = GaussianPrior.from_sources(
            transferred if self.prior == "transferred" else None, task.outputs, rows.clean.shape[1]
        )
        if self.prior_size:
            early = target_train.select(spent)
            mode = posterior_mode(EnclosedRows.of(body, early, fit.setup.threat), prior)
            centre = self._solve("prior", mode, prior, torch.ones(1), body, early, fit)
            prior = replace(prior, mean=centre)

        noise = prior.noise(2, fit.generator("smoothing"))
        bound = SmoothBound(rows, prior, self.single_draw, torch.cat([noise, -noise]))
        scales = bound.grid[0]
        head = self._solve("target", bound, prior, scales, body, task, fit)
        if self.single_draw:
            # The scale is settled first, and the draw is never repeated: either would cost delta.
            scale = float(scales[bound(head.expand(len(scales), -1, -1)).argmin()])
            fit.record({"drawn_at_scale": scale})
            head = head + scale * prior.noise(1, fit.generator("draw"))[0]
        return nn.Sequential(body, _linear(head))

    def _solve(
        self,
        name: str,
        objective: Objective,
        prior: GaussianPrior,
        scales: Tensor,
        body: nn.Module,
        task: Task,
        fit: Fit,
    ) -> Tensor:
        """The head as the stage's model holds it, rounded: that is what the guarantee reads."""
        head = _linear(prior.mean)
        rate = self.learning_rate * (len(task) / prior.mean.numel()) ** 0.5
        search = PosteriorSearch(objective, prior, scales, self.steps, rate)

        def step() -> tuple[float, bool]:
            search.step()
            head.load_state_dict({"weight": search.best[:, :-1], "bias": search.best[:, -1]})
            return search.least, False

        fit(SolverStage(name, nn.Sequential(body, head), [task], step, self.steps))
        return head_weights(head)


def _linear(weights: Tensor) -> nn.Linear:
    layer = nn.Linear(weights.shape[1] - 1, len(weights))
    layer.load_state_dict({"weight": weights[:, :-1], "bias": weights[:, -1]})
    return layer


OFFERS = {"pacbayes": PacBayes}
