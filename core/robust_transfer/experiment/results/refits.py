"""Training and evaluating again on other rows, exactly as the run did on the target's."""

from dataclasses import dataclass, replace

from torch import nn

from robust_transfer.contracts import FromScratch, Unavailable
from robust_transfer.errors import InputError
from robust_transfer.evaluation import Plan, Report, assess
from robust_transfer.experiment.prepare.held_out_tasks import (
    Episode,
    candidates,
    exchangeable_episodes,
    requirement,
    share_inputs,
)
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.screening import foreign_classes
from robust_transfer.experiment.prepare.screening_copies import overlap
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.experiment.running.decision import decide
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.training.fitter import Ledger

_MOST_KEPT_WEIGHTS = 2_000_000


def learn_episode(learner: Learner, episode: Episode, label: str) -> nn.Module:
    """The run's adaptation and decision threshold, with the episode's rows for the target's."""
    tasks = replace(learner.job.tasks, train=episode.train, validation=episode.validation)
    other = replace(learner, job=replace(learner.job, tasks=tasks), ledger=Ledger())
    return decide(other, other.refit(episode.train, label))[0].to(learner.world.device)


def episode_plan(job: Job, episode: Episode) -> Plan:
    return replace(plan_of(job), train=episode.train)


@dataclass(eq=False)
class _Trial:
    """A `HeldOutTask`."""

    learner: Learner
    episode: Episode
    label: str
    shares_inputs: bool
    fresh: bool
    model: nn.Module | None = None

    @property
    def name(self) -> str:
        return self.episode.test.name

    def certify(self, *, tighten: bool = True) -> Report | None:
        try:
            model = self.model or learn_episode(self.learner, self.episode, self.label)
        except (InputError, FloatingPointError):
            return None
        if sum(weights.numel() for weights in model.parameters()) <= _MOST_KEPT_WEIGHTS:
            self.model = model
        plan = episode_plan(self.learner.job, self.episode)
        plan = replace(plan, attacks=(), loss=None, tighten=tighten)
        return assess(model, self.episode.test, plan)


def held_out_trials(learner: Learner) -> list[_Trial]:
    job, tasks = learner.job, learner.job.tasks
    if isinstance(job.config.algorithm, FromScratch) and job.config.algorithm.from_scratch:
        raise Unavailable("the algorithm uses no source tasks")
    if tasks.held_out_tasks and job.setup.unlabelled:
        raise Unavailable("the target learns from unlabelled rows, which held-out tasks lack")
    if tasks.sampling != "shots" and (foreign := foreign_classes(tasks)):
        raise Unavailable(
            f"the target's model lacks {len(foreign)} of the source tasks' classes, such as "
            f"{foreign[0]!r}, so it can make errors that their models do not. Label a row of each "
            "class, or merge or drop classes with data.classes"
        )
    if not tasks.held_out_tasks:
        raise Unavailable(
            f"{len(candidates(tasks))} of the {len(tasks.sources)} source tasks "
            f"{requirement(tasks)}"
        )
    held, episodes = tasks.held_out_tasks, exchangeable_episodes(tasks, job.config.seed)
    distinct, inputs = episodes[:1] if share_inputs(held) else episodes, tasks.described_inputs
    fresh = not (
        tasks.sources_tied
        or overlap(held, tasks.sources, inputs)
        or overlap([each.test for each in distinct], [each.train for each in distinct], inputs)
    )
    return [
        _Trial(learner, episode, f"held-out/{index}", share_inputs(held), fresh)
        for index, episode in enumerate(episodes)
    ]
