"""Adversarial multi-task representation learning (Algorithm 1), and its no-transfer baseline."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from torch import nn

from robust_transfer.contracts import (
    Auxiliary,
    Fit,
    Ranked,
    Setup,
    Situation,
    Task,
    Threat,
    Training,
)
from robust_transfer.errors import require
from robust_transfer.nn import MultiTask
from robust_transfer_plugins.algorithms.heads.learners import (
    Enclosed,
    Gradient,
    HeadLearner,
    quickest,
)
from robust_transfer_plugins.algorithms.heads.ranking import rank_tasks
from robust_transfer_plugins.algorithms.heads.stages import train_heads
from robust_transfer_plugins.algorithms.transfer.convex import deal_folds

_USUAL_LAM = 1e-3
_PAST_THE_BEST = 1.02


@dataclass(frozen=True)
class HeadTraining(Training):
    """How stage 2 trains. Its solvers need none of the settings that are about steps."""

    lam: float | Literal["cv"] | None = None  # type: ignore[assignment]
    """A number or `cv`. None: `cv` where the problem is convex, and else 0.001."""

    def __post_init__(self) -> None:
        self.with_lam(self.lam_or_usual)
        require(self.lam_or_usual < math.inf, "lam must be finite.")

    @property
    def lam_or_usual(self) -> float:
        return _USUAL_LAM if self.lam is None or self.lam == "cv" else self.lam

    def with_lam(self, lam: float) -> Training:
        return Training(**{**vars(self), "lam": lam})


_NETWORK = Training(ramp=0.5)
_HEAD = HeadTraining(min_steps=300, learning_rate=0.05)


def _is_pretrained(setup: Setup) -> bool:
    """A representation that declares itself `frozen` takes the place of stage 1."""
    return bool(getattr(setup.representation, "frozen", False))


@dataclass(frozen=True)
class MTRL:
    """Learn one representation from all sources, freeze it, and fit the target's head on it."""

    source: Training = _NETWORK
    target: HeadTraining = _HEAD
    solver: Literal["auto", "gradient"] = "auto"
    """`auto` solves stage 2 on cached features where it can. `gradient` always takes steps."""
    lam_grid: tuple[float, ...] = (1.0, 0.1, 0.01, 0.001, 0.0001)
    """What `target.lam: cv` tries, from the largest down, until the held-out loss has risen."""
    folds: int = 5

    def __post_init__(self) -> None:
        require(self.folds > 1, "folds must be at least 2.")
        require(self.lam_grid, "lam_grid is empty.")
        require(
            all(0 <= lam < math.inf for lam in self.lam_grid),
            "Each entry of lam_grid must be finite and not negative.",
        )

    @classmethod
    def default_priority(cls, situation: Situation) -> float | None:
        return 10 if situation.sources and not situation.auxiliary else None

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        """On interval bounds alone, the default network tends to collapse to a constant."""
        source = {"clean_weight": 0.5, "learning_rate": 0.01}
        return {"algorithm": {"source": source}} if self.source.objective == "certified" else {}

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        require(
            sources or _is_pretrained(setup),
            "The algorithm mtrl needs source tasks, but the data has none. Use algorithm=scratch.",
        )
        require(
            len(target_train) > 1 or self.target.lam != "cv",
            "Cross-validation needs at least 2 rows.",
        )

    def baselines(self, sources: Sequence[Task], setup: Setup) -> dict[str, Any]:
        """Scratch trains as the sources do, on the target's objective, for both stages' steps."""
        rows = sum(map(len, {id(task.x): task for task in sources}.values()))
        rows = rows or self.source.batch_size
        steps = self.source.epochs_for(rows) * -(-rows // self.source.batch_size)
        training = replace(
            self.source,
            objective=self.target.objective,
            class_weight=self.target.class_weight,
            lam=self.target.lam_or_usual,
            epochs=None,
            min_steps=min(steps, 2000) + self.target.min_steps,
        )
        return {"scratch": {"algorithm": {"name": "scratch", "target": asdict(training)}}}

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> MultiTask | None:
        if _is_pretrained(fit.setup):
            return None
        return train_heads("source", fit.body(sources), sources, self.source, fit)

    def rank(
        self, transferred: MultiTask, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> list[Ranked]:
        return rank_tasks(transferred, sources, target_train, self.target, fit)

    def adapt(self, transferred: MultiTask | None, target_train: Task, fit: Fit) -> nn.Module:
        body = copy.deepcopy(transferred.body if transferred else fit.body([target_train]))
        training = self.target.with_lam(self.target.lam_or_usual)
        learner: HeadLearner = (
            quickest(body.eval(), target_train, training, fit)
            if self.solver == "auto"
            else Gradient(body, target_train, training)
        )
        fit.record({"objective": training.objective, "solver": learner.name})
        return learner.fit(self._lam(learner, target_train, fit), fit)

    def _lam(self, learner: HeadLearner, task: Task, fit: Fit) -> float:
        """The given penalty, or the one with the least held-out robust loss."""
        cheap = isinstance(learner, Enclosed) and len(task) > 1
        if self.target.lam != "cv" and not (self.target.lam is None and cheap):
            fit.record({"lam": self.target.lam_or_usual, "lam_chosen_by": "fixed"})
            return self.target.lam_or_usual
        folds = deal_folds(task, self.folds, fit.generator("folds"))
        losses: dict[float, float] = {}
        for lam in sorted(set(self.lam_grid), reverse=True):
            losses[lam] = learner.held_out_loss(lam, folds, fit)
            if losses[lam] > _PAST_THE_BEST * min(losses.values()):
                break  # weaker penalties only overfit more, and are the slowest to solve
        lam = min(losses, key=losses.__getitem__)
        table = [{"lam": tried, "loss": loss} for tried, loss in losses.items()]
        fit.record({"lam": lam, "lam_chosen_by": "cv", "cross_validation": table})
        return lam


@dataclass(frozen=True)
class Scratch:
    """Train the representation and the head on the target's rows alone."""

    target: Training = _NETWORK

    from_scratch = True

    @classmethod
    def default_priority(cls, situation: Situation) -> float | None:
        return None if situation.sources or situation.auxiliary else 0

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> None:
        """Nothing is transferred."""

    def adapt(self, transferred: None, target_train: Task, fit: Fit) -> nn.Module:
        body = fit.body([target_train])
        fit.record({"lam": self.target.lam})
        return train_heads("target", body, [target_train], self.target, fit).task_model(0)


OFFERS = {"mtrl": MTRL, "scratch": Scratch}
