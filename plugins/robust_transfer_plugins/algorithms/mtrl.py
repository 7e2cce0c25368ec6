"""Adversarial multi-task representation learning (Algorithm 1), and its no-transfer baseline."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from robust_transfer.contracts import Fit, Setup, Stage, Task, Training
from robust_transfer.errors import require
from robust_transfer.nn import Frozen, MultiTask

_NETWORK = Training(ramp=0.5)
_HEAD = Training(min_steps=300, learning_rate=0.05, lam=1e-3)


def train_heads(
    name: str, body: nn.Module, tasks: Sequence[Task], training: Training, fit: Fit
) -> MultiTask:
    """Minimise the mean over tasks of robust loss + lam · penalty(head), within the norm limits."""
    model, setup = MultiTask(body, tasks, fit.setup.head), fit.setup
    constrain = (
        None if isinstance(body, Frozen) else getattr(setup.representation, "constrain", None)
    )

    def stay_in_class(step_size: float) -> None:
        model.limit_heads()
        if constrain:
            constrain(body[-1])  # type: ignore[index]

    def penalty() -> Any:
        return training.lam * model.penalty(setup.regularizer)

    fit(Stage(name, model, tasks, training, penalty if training.lam else None, stay_in_class))
    return model


def _is_pretrained(setup: Setup) -> bool:
    """A representation that declares itself `frozen` takes the place of stage 1."""
    return bool(getattr(setup.representation, "frozen", False))


@dataclass(frozen=True)
class MTRL:
    """Learn one representation from all sources, freeze it, and fit the target's head on it."""

    source: Training = _NETWORK
    target: Training = _HEAD

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        require(
            sources or _is_pretrained(setup),
            "The algorithm mtrl needs source tasks, but the data has none. Use algorithm=scratch.",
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
            lam=self.target.lam,
            epochs=None,
            min_steps=min(steps, 2000) + self.target.min_steps,
        )
        return {"scratch": {"algorithm": {"name": "scratch", "target": asdict(training)}}}

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> MultiTask | None:
        if _is_pretrained(fit.setup):
            return None
        return train_heads("source", fit.body(sources), sources, self.source, fit)

    def adapt(self, transferred: MultiTask | None, target_train: Task, fit: Fit) -> nn.Module:
        body = Frozen(copy.deepcopy(transferred.body if transferred else fit.body([target_train])))
        fit.record({"lam": self.target.lam})
        return train_heads("target", body, [target_train], self.target, fit).task_model(0)


@dataclass(frozen=True)
class Scratch:
    """Train the representation and the head on the target's rows alone."""

    target: Training = _NETWORK

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> None:
        """Nothing is transferred."""

    def adapt(self, transferred: None, target_train: Task, fit: Fit) -> nn.Module:
        body = fit.body([target_train])
        fit.record({"lam": self.target.lam})
        return train_heads("target", body, [target_train], self.target, fit).task_model(0)


OFFERS = {"mtrl": MTRL, "scratch": Scratch}
