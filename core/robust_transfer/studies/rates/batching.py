"""Learning many replicates at once, by the algorithm's own code.

Each replicate runs `pretrain` and `adapt` as a run does. Its `fit` waits until every replicate has
described its stage, and stages that are alike are then trained as one tensor program.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from robust_transfer import solvers
from robust_transfer.contracts import Fitted, SolverStage, Stage, Task
from robust_transfer.experiment.prepare import Job
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.solvers import replicates
from robust_transfer.studies.rates import descent
from robust_transfer.studies.rates.lockstep import Ask, in_lockstep
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Fitter, Ledger

Request = tuple[Any, Fitter]
Pretrained = tuple[Any, Ledger]


@dataclass(frozen=True, eq=False)
class _Waiting(Fitter):
    ask: Ask = field(kw_only=True)

    def __call__(self, stage: Stage | SolverStage) -> Fitted:
        fitted: Fitted = self.ask((stage, self))
        return fitted


@dataclass(eq=False)
class _Member(Learner):
    ask: Ask = field(kw_only=True)

    def adapt(self, train: Task) -> nn.Module:
        return self._adapt(train, "adapt")

    def _phase(self, path: str, work: Callable[[Fitter], Any]) -> Any:
        return super()._phase(path, lambda fit: work(_Waiting(**vars(fit), ask=self.ask)))


@dataclass(frozen=True, eq=False)
class Learned:
    model: nn.Module
    transferred: Any
    ledger: Ledger


@dataclass(eq=False)
class Trainer:
    """`obstacles` collects, by stage, why any had to be trained one replicate at a time."""

    batched: bool = True
    obstacles: dict[str, str] = field(default_factory=dict)

    def pretrain(self, jobs: Sequence[Job]) -> list[Pretrained]:
        def work(job: Job, ask: Ask) -> Pretrained:
            member = _Member(job, World(), Ledger(), ask=ask)
            member.pretrain()
            return member.transferred, member.ledger

        return in_lockstep([partial(work, job) for job in jobs], self._serve)

    def adapt(self, orders: Sequence[tuple[Job, Pretrained, Task]]) -> list[Learned]:
        """Each order holds a job, what `pretrain` gave for it, and the rows to adapt to."""

        def work(job: Job, pretrained: Pretrained, train: Task, ask: Ask) -> Learned:
            transferred, earlier = pretrained
            ledger = Ledger(dict(earlier.fits), dict(earlier.facts), list(earlier.warnings))
            member = _Member(job, World(), ledger, transferred=transferred, ask=ask)
            return Learned(member.adapt(train), transferred, ledger)

        return in_lockstep([partial(work, *order) for order in orders], self._serve)

    def _serve(self, requests: list[Request]) -> list[Fitted]:
        groups: list[tuple[Any, list[Request]]] = []
        for stage, fit in requests:
            if (outline := self._outline(stage, fit)) is None:
                Fitter.__call__(fit, stage)
            elif group := next((group for key, group in groups if key == outline), None):
                group.append((stage, fit))
            else:
                groups.append((outline, [(stage, fit)]))
        for _, group in groups:
            self._train(group)
        return [fit.ledger.fits[f"{fit.path}/{stage.name}"] for stage, fit in requests]

    def _outline(self, stage: Stage | SolverStage, fit: Fitter) -> Any:
        if isinstance(stage, SolverStage):
            obstacle = None if stage.request else "it has a solver of its own"
        else:
            obstacle = descent.obstacle(stage, fit)
        if obstacle:
            self.obstacles[stage.name] = obstacle
        if obstacle or not self.batched:
            return None
        if isinstance(stage, SolverStage):
            return (
                replicates.outline(stage.request.problem),
                stage.request.tolerance,
                stage.max_steps,
            )
        return descent.outline(stage, fit)

    def _train(self, group: list[Request]) -> None:
        stages, fits = zip(*group, strict=True)
        if isinstance(stages[0], SolverStage):
            objectives, steps = _solve(stages), 0
        else:
            try:
                objectives, steps = descent.descend(stages, fits)
            except RuntimeError as error:  # a plugin's penalty may do what `vmap` cannot follow
                self.obstacles[stages[0].name] = str(error).partition("\n")[0][:120]
                for stage, fit in group:
                    Fitter.__call__(fit, stage)
                return
        for stage, fit, objective in zip(stages, fits, objectives, strict=True):
            stage.model.eval()
            fit.ledger.fits[f"{fit.path}/{stage.name}"] = Fitted(stage, objective, steps, 0.0)


def _solve(stages: Sequence[SolverStage]) -> list[float]:
    requests: list[solvers.Request] = [stage.request for stage in stages]
    problem = replicates.stack([request.problem for request in requests])
    state = solvers.solve(problem, requests[0].tolerance, stages[0].max_steps)
    for index, request in enumerate(requests):
        request.accept(replicates.take(state, slice(index, index + 1)))
    return state.objective.tolist()
