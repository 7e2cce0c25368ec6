"""Adversarial multi-task representation learning (Algorithm 1), and its no-transfer baseline."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal

from torch import nn

from robust_transfer.contracts import (
    Auxiliary,
    Fit,
    ModelParts,
    Ranked,
    Setup,
    Situation,
    SourceParts,
    Task,
    Threat,
    Training,
    is_frozen,
    traits_of,
)
from robust_transfer.errors import require
from robust_transfer.nn import MultiTask, chain
from robust_transfer.nn.parts import multitask_parts, split_head
from robust_transfer.solvers import deal_folds, search_penalty
from robust_transfer.solvers.heads import (
    HeadSolver,
    MultiTaskSolver,
    Penalty,
    head_solver,
    train_heads,
)
from robust_transfer_plugins.algorithms.heads.prior import prior_root, with_prior, without_prior
from robust_transfer_plugins.algorithms.heads.ranking import rank_tasks

_USUAL_LAM = 1e-3
_LAM_GRID = (1.0, 0.1, 0.01, 0.001, 0.0001)


@dataclass(frozen=True)
class HeadTraining(Training):
    """How the target's head trains. Only the `gradient` solver reads the keys about steps."""

    lam: float | Literal["auto", "cv"] | None = "auto"  # type: ignore[assignment]
    """The weight of the penalty: a number, or `cv` to choose it by cross-validation. `auto` means
    `cv`, or 0.001 if there is only one row. With null, the convex solver uses `auto` and the slower
    ones use 0.001."""

    def __post_init__(self) -> None:
        self.with_lam(self.lam_or_usual)
        require(self.lam_or_usual < math.inf, "lam must be finite.")

    @property
    def lam_or_usual(self) -> float:
        return _USUAL_LAM if self.lam is None or isinstance(self.lam, str) else self.lam

    def with_lam(self, lam: float) -> Training:
        return Training(**{**vars(self), "lam": lam})


_NETWORK = Training(ramp=0.5)
_HEAD = HeadTraining(min_steps=300, learning_rate=0.05)


@dataclass(frozen=True)
class MTRL:
    """Learn one representation from all sources, freeze it, and fit the target's head on it."""

    source: Training = _NETWORK
    """How the representation trains on the source tasks."""
    target: HeadTraining = _HEAD
    """How the head trains on the target."""
    solver: Literal["auto", "gradient"] = "auto"
    """`auto` fits the head on cached features where it can. `gradient` always takes gradient
    steps."""
    lam_grid: tuple[float, ...] = _LAM_GRID
    """The penalties that cross-validation tries. The default grid is extended if the best value is
    at one of its ends."""
    folds: int = 5
    """The number of folds for cross-validation."""
    source_prior: bool = False
    """Let the penalty favour heads that are combinations of the source heads, which helps when many
    sources ask related questions. It needs at least two sources, and no `head.norm_limit`."""

    claims: ClassVar[tuple[str, ...]] = (
        *(f"mtrl_theorem_{number}" for number in range(1, 9)),
        *("mtrl_lipschitz_rate", "mtrl_smooth_rate"),
    )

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
        """Mix in the clean loss, since interval bounds alone tend to give a constant network."""
        source = {"clean_weight": 0.5, "learning_rate": 0.01}
        certified = traits_of(self.source.objective).plain_loss == "certified"
        return {"algorithm": {"source": source}} if certified else {}

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        require(
            sources or is_frozen(setup.representation),
            "The algorithm mtrl needs source tasks, but the data has none. Use algorithm=scratch.",
        )
        require(
            len(target_train) > 1 or self.target.lam != "cv",
            "Cross-validation needs at least 2 rows.",
        )

    def baselines(self, sources: Sequence[Task], setup: Setup) -> dict[str, Any]:
        """Scratch gets the source settings, the target's objective and both stages' steps."""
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
        if is_frozen(fit.setup.representation):
            return None
        return train_heads("source", fit.body(sources), sources, self.source, fit)

    def rank(
        self, transferred: MultiTask, sources: Sequence[Task], target_train: Task, fit: Fit
    ) -> list[Ranked]:
        return rank_tasks(transferred, sources, target_train, self.target, fit)

    def adapt(self, transferred: MultiTask | None, target_train: Task, fit: Fit) -> nn.Module:
        body = copy.deepcopy(transferred.body if transferred else fit.body([target_train]))
        heads = self.source_parts(transferred).heads if self.source_prior else ()
        if len(heads) < 2 or fit.setup.head.norm_limit:
            if self.source_prior:
                fit.warn("source_prior is ignored: it takes two source heads and no norm limit.")
            return self._with_head(body, target_train, fit)
        root = prior_root(heads)
        fitted = self._with_head(with_prior(body, root), target_train, fit)
        return without_prior(body, root, chain(fitted)[-1])

    def _with_head(self, body: nn.Module, target_train: Task, fit: Fit) -> nn.Module:
        training = self.target.with_lam(self.target.lam_or_usual)
        solver: HeadSolver = (
            head_solver(body.eval(), target_train, training, fit)
            if self.solver == "auto"
            else MultiTaskSolver(body, target_train, training)
        )
        fit.record({"objective": training.objective, "solver": solver.name})
        solution = solver.fit("target", Penalty(self._lam(solver, target_train, fit)), fit)
        if solver.name == "convex":
            fit.record({"suboptimality": solution.suboptimality})
        return solution.model

    def source_parts(self, transferred: MultiTask | None) -> SourceParts:
        return SourceParts() if transferred is None else multitask_parts(transferred)

    def model_parts(
        self, transferred: MultiTask | None, model: nn.Module, facts: Mapping[str, Any]
    ) -> ModelParts:
        return split_head(model, self.target)

    def _lam(self, solver: HeadSolver, task: Task, fit: Fit) -> float:
        """The given penalty, or the one with the least held-out robust loss."""
        given = self.target.lam
        chosen = solver.name == "convex" if given is None else isinstance(given, str)
        if not chosen or len(task) == 1:
            fit.record({"lam": self.target.lam_or_usual, "lam_chosen_by": "fixed"})
            return self.target.lam_or_usual
        folds = deal_folds(task, self.folds, fit.generator("folds"))
        losses = search_penalty(
            lambda lam: solver.held_out_losses([Penalty(lam)], folds, fit)[0],
            self.lam_grid,
            extend=given is not None and self.lam_grid == _LAM_GRID,
        )
        lam = min(losses, key=losses.__getitem__)
        table = [{"lam": tried, "loss": loss} for tried, loss in losses.items()]
        fit.record({"lam": lam, "lam_chosen_by": "cv", "cross_validation": table})
        return lam


@dataclass(frozen=True)
class Scratch:
    """Train the representation and the head on the target's rows alone."""

    target: Training = _NETWORK
    """How the whole model trains on the target."""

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
