"""Transfer from a model that is not robust: it labels rows, and a robust student learns from them.

This is robust self-training (Carmon et al., 2019; Uesato et al., 2019) with a pretrained teacher.
The teacher only ever sees clean inputs, and is no part of the student.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Auxiliary,
    Fit,
    Setup,
    Situation,
    Task,
    Threat,
    Training,
    traits_of,
)
from robust_transfer.errors import require
from robust_transfer.solvers import deal_folds
from robust_transfer.solvers.heads import train_heads
from robust_transfer_plugins.algorithms.pooling.labels import share_labels
from robust_transfer_plugins.algorithms.teaching.rows import features_by, joined
from robust_transfer_plugins.algorithms.teaching.teachers import (
    Array,
    Teacher,
    averaged_with_neighbours,
    best_of,
    estimator_of,
    fitted,
    held_out_losses,
    losses_of,
)

_STUDENT = Training(ramp=0.5, min_steps=1000)
_FOLDS = 5


@dataclass(frozen=True, kw_only=True)
class Distill:
    """Let a teacher that need not be robust label more rows, and train a robust student on them."""

    teacher: Any = "auto"
    """`outputs`, the auxiliary models' own predictions; or what is fitted to the labels: `linear`,
    `neighbours`, `boosted_trees`, or a scikit-learn estimator, live or as `module:callable`.
    `auto` cross-validates the first three. With no auxiliary model it tries `boosted_trees` and
    `linear`."""
    teacher_settings: Mapping[str, Any] = field(default_factory=dict)
    """Parameters of that estimator, such as {max_depth: 3}."""
    target: Training = _STUDENT
    """How the student trains. Its layers are the run's `representation`."""

    uses_auxiliary = uses_teachers = uses_unlabelled = True

    @classmethod
    def default_priority(cls, situation: Situation) -> float | None:
        """Trees that know only a table's few labels seldom teach enough to beat `pooled`."""
        if not situation.unlabelled:
            return None
        return 15 if situation.is_table and not situation.auxiliary else 40

    def defaults(self, target: Task, threat: Threat, models: Sequence[Auxiliary]) -> dict[str, Any]:
        """On interval bounds alone, the default network tends to collapse to a constant."""
        certified = traits_of(self.target.objective).plain_loss == "certified"
        student = {"clean_weight": 0.5, "learning_rate": 0.01}
        return {"algorithm": {"target": student}} if certified else {}

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        models = setup.auxiliary
        require(
            setup.unlabelled or sources,
            "The teacher needs rows to label. Give them in data.unlabelled.",
        )
        require(
            all(model.body is not None for model in models),
            "Leave out `auxiliary: sources`: with no auxiliary model, the teacher itself learns "
            "from the sources that have the target's labels.",
        )
        require(
            models or self.teacher not in ("outputs", "neighbours"),
            f"algorithm.teacher={self.teacher} needs a model under `auxiliary`.",
        )
        require(
            not (self.teacher_settings and self.teacher in ("auto", "outputs")),
            "algorithm.teacher_settings needs algorithm.teacher to name an estimator.",
        )
        if self.teacher == "outputs":
            for model in models:
                require(model.head is not None, f"{model.mismatch} Or use algorithm.teacher=auto.")
        elif self.teacher != "auto":
            self._estimator(self.teacher, target_train, len(target_train), 0)

    def baselines(self, sources: Sequence[Task], setup: Setup) -> dict[str, Any]:
        """Scratch has the student's layers and objective. A few rows need fewer steps."""
        training = replace(self.target, epochs=None, min_steps=Training.min_steps)
        return {"scratch": {"algorithm": {"name": "scratch", "target": asdict(training)}}}

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> Sequence[Task]:
        return sources

    def adapt(self, transferred: Sequence[Task], target_train: Task, fit: Fit) -> nn.Module:
        task, unlabelled = target_train, fit.setup.unlabelled
        others = [unlabelled] if unlabelled else list({id(t.x): t for t in transferred}.values())
        body = fit.body([task, *others])
        folds = deal_folds(task, _FOLDS, fit.generator("folds")).numpy()
        if fit.setup.auxiliary:
            teachers = self._on_models(task, others, folds, body, fit)
        else:
            teachers = self._on_inputs(task, transferred, others, folds, fit)
        labels = self._labels(teachers, task, fit)
        fit.record({"objective": self.target.objective, "taught_rows": len(labels)})
        taught = joined(task, others, labels)
        return train_heads("target", body, [taught], self.target, fit).task_model(0)

    def _on_models(
        self, task: Task, others: Sequence[Task], folds: Array, body: nn.Module, fit: Fit
    ) -> dict[str, Teacher]:
        """Teachers that work on the auxiliary models' features."""
        models, count = fit.setup.auxiliary, len(task)
        # A stage's model should give the target's outputs, for the bounds that training plots.
        size = body.eval()(task.inputs(slice(2))).shape[1]
        student = nn.Sequential(body, nn.Linear(size, task.outputs))
        each = [
            features_by(model, [task, *others], f"teacher-{index}".removesuffix("-0"), student, fit)
            for index, model in enumerate(models)
        ]
        features, teachers = torch.cat(each, dim=1), {}
        heads = [model.head for model in models if model.head is not None]
        if self.teacher in ("auto", "outputs") and len(heads) == len(models):
            outputs = sum(head(own) for head, own in zip(heads, each, strict=True)) / len(heads)
            said = _predictions(torch.as_tensor(outputs).detach(), task)
            teachers["outputs"] = Teacher(losses_of(said[:count], task), lambda: said[count:])
        for name, teacher in self._fitted_teachers("neighbours", "linear").items():
            x = (averaged_with_neighbours(features) if name == "neighbours" else features).numpy()
            estimator, y = self._estimator(teacher, task, count, _seed(fit)), task.y.numpy()
            teachers[name] = Teacher(
                held_out_losses(estimator, x[:count], y, folds, task),
                partial(lambda e, x, y: fitted(e, x[:count], y)(x[count:]), estimator, x, y),
            )
        return teachers

    def _on_inputs(
        self, task: Task, sources: Sequence[Task], others: Sequence[Task], folds: Array, fit: Fit
    ) -> dict[str, Teacher]:
        """Teachers that learn from raw inputs: the target's, and those of sources like it."""
        x, y = _with_sources(task, sources)
        fit.record({"teacher_source_rows": len(y) - len(task)})
        marks = x.shape[1] - task.x.shape[1:].numel()

        def label(estimator: Any) -> Array:
            predict = fitted(estimator, x, y)
            batches = (rows.flatten(1) for other in others for _, rows in other.batches())
            as_target = (nn.functional.pad(rows, (0, marks), value=1) for rows in batches)
            return np.concatenate([predict(rows.numpy()) for rows in as_target])

        teachers = {}
        for name, teacher in self._fitted_teachers("boosted_trees", "linear").items():
            estimator = self._estimator(teacher, task, len(y), _seed(fit))
            losses = held_out_losses(estimator, x, y, folds, task)
            teachers[name] = Teacher(losses, partial(label, estimator))
        return teachers

    def _fitted_teachers(self, *usual: str) -> dict[str, Any]:
        if self.teacher in ("auto", "outputs"):
            return {name: name for name in usual if self.teacher == "auto"}
        named = isinstance(self.teacher, str)
        return {self.teacher if named else type(self.teacher).__name__: self.teacher}

    def _estimator(self, teacher: Any, task: Task, rows: int, seed: int) -> Any:
        balanced = self.target.class_weight == "balanced"
        return estimator_of(teacher, self.teacher_settings, task, balanced, rows, seed)

    def _labels(self, teachers: Mapping[str, Teacher], task: Task, fit: Fit) -> Tensor:
        """The labels of the best teacher, with a record of how good each was."""
        weights = np.ones(len(task))
        if task.classes and self.target.class_weight == "balanced":
            weights = 1 / task.y.bincount()[task.y].numpy()
        name = best_of(teachers, weights := weights / weights.mean())
        measure, power = ("error", 1) if task.classes else ("rmse", 0.5)
        figures = {n: float((t.losses * weights).mean() ** power) for n, t in teachers.items()}
        fit.record({"teacher": name, f"teacher_{measure}": figures[name], "teachers": figures})
        y, labels = task.y.numpy(), teachers[name].labels()
        guess = np.asarray(np.bincount(y, weights).argmax() if task.classes else y.mean())
        if figures[name] >= (constant := (losses_of(guess, task) * weights).mean() ** power):
            fit.warn(
                f"The teacher ({name}) does no better on the labelled rows than a constant: its "
                f"{measure} is {figures[name]:.3g} against {constant:.3g}."
            )
        if never := [c for index, c in enumerate(task.classes or ()) if index not in labels]:
            fit.warn(f"The teacher gives no row the classes {', '.join(map(repr, never[:8]))}.")
        return torch.from_numpy(labels)


def _seed(fit: Fit) -> int:
    return int(torch.randint(2**31, (), generator=fit.generator("teacher")))


def _predictions(outputs: Tensor, task: Task) -> Array:
    if task.kind == "multiclass":
        return outputs.argmax(dim=1).numpy()
    return (outputs[:, 0] if task.classes is None else (outputs[:, 0] > 0).long()).numpy()


def _with_sources(task: Task, sources: Sequence[Task]) -> tuple[Array, Array]:
    """The task's flat rows, then those of the sources that have its labels.

    If there are any of those, a last column is 1 in the task's own rows and 0 in theirs.
    """
    x, y = [task.inputs().flatten(1)], [task.y]
    codes = {name: code for code, name in enumerate(task.classes or ())}
    for source in sources if share_labels(sources, task) else ():
        labels, known = source.y, torch.ones(len(source), dtype=torch.bool)
        if source.classes:
            labels = torch.tensor([codes.get(name, -1) for name in source.classes])[labels]
            known = labels >= 0
        x.append(source.inputs(known).flatten(1))
        y.append(labels[known])
    rows = torch.cat(x)
    if len(rows) > len(task):
        rows = torch.column_stack([rows, torch.arange(len(rows)) < len(task)])
    return rows.numpy(), torch.cat(y).numpy()


OFFERS = {"distill": Distill}
