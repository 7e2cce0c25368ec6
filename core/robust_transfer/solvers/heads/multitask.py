"""Gradient training of linear heads, with or without the body under them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor, nn

from robust_transfer.contracts import Constrained, Fit, Stage, Task, Training
from robust_transfer.nn import Frozen, MultiTask
from robust_transfer.nn.enclosed_rows import head_weights
from robust_transfer.solvers.folds import held_out
from robust_transfer.solvers.heads.objective import for_folds, held_out_loss
from robust_transfer.solvers.heads.predictor import Penalty, Solution


def train_heads(
    name: str, body: nn.Module, tasks: Sequence[Task], training: Training, fit: Fit
) -> MultiTask:
    """Minimise the mean over tasks of robust loss + lam · penalty(head), within the norm limits."""
    return _trained(name, body, tasks, training, fit)[0]


def _trained(
    name: str, body: nn.Module, tasks: Sequence[Task], training: Training, fit: Fit
) -> tuple[MultiTask, float]:
    model, setup = MultiTask(body, tasks, fit.setup.head), fit.setup
    own = setup.representation
    constrain = (
        own.constrain if isinstance(own, Constrained) and not isinstance(body, Frozen) else None
    )

    def stay_in_class(step_size: float) -> None:
        model.limit_heads()
        if constrain:
            constrain(body[-1])  # type: ignore[index]

    def penalty() -> Tensor:
        return training.lam * model.penalty(setup.regularizer)

    stage = Stage(name, model, tasks, training, penalty if training.lam else None, stay_in_class)
    return model, fit(stage).objective


@dataclass(frozen=True, eq=False)
class MultiTaskSolver:
    """A `HeadSolver` that takes gradient steps. Each step attacks or bounds its batch anew."""

    body: nn.Module
    task: Task
    training: Training

    name: ClassVar[str] = "gradient"

    def held_out_losses(self, penalties: Sequence[Penalty], folds: Tensor, fit: Fit) -> list[float]:
        """For each penalty, the cross-validated robust loss. The folds train in one stage."""
        tasks = [self.task.select(~held) for held in held_out(folds)]
        training = for_folds(self.training)
        if training.optimizer == "sgd":  # the mean over tasks shrinks each head's gradient
            rate, decay = training.learning_rate * len(tasks), training.weight_decay / len(tasks)
            training = replace(training, learning_rate=rate, weight_decay=decay)

        def loss_at(lam: float) -> float:
            penalised, side = replace(training, lam=lam), fit.at(f"lam-{lam:g}")
            heads = train_heads("folds", Frozen(self.body), tasks, penalised, side)
            return held_out_loss(
                lambda fold, _: heads.task_model(fold), folds, self.task, training, fit.setup
            )

        return [loss_at(penalty.lam) for penalty in penalties]

    def fit(self, name: str, penalty: Penalty, fit: Fit) -> Solution:
        """Fit on all rows, as a stage with this name."""
        training = replace(self.training, lam=penalty.lam)
        heads, objective = _trained(name, Frozen(self.body), [self.task], training, fit)
        model = heads.task_model(0)
        return Solution(model, head_weights(model[-1]), (), objective)
