"""The target's validation rows, and the figures that a stage measures on them after an epoch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robust_transfer.attacking import refusal
from robust_transfer.contracts import AttackSetting, Stage, Task
from robust_transfer.lazy.workers import ReadAhead
from robust_transfer.nn.multitask import group_tasks
from robust_transfer.training.batches import Block, Minibatch, row_weights
from robust_transfer.training.objective_batch import BlockBatch
from robust_transfer.training.objectives import StageObjective, Step

LEVELS = ("clean", "attacked", "certified")
_ROWS_COMPARED = 4


@dataclass(eq=False)
class ValidationRows:
    """The target's validation rows. They are hidden from the algorithm, and validate its stages."""

    rows: Task
    train: Task
    """The training rows that the algorithm was given."""
    tolerance: float | None = None
    steered: bool = False
    """Whether they may have influenced a model, after which they can support no guarantee."""

    def of(self, objective: StageObjective) -> "Validation | None":
        """How the objective's stage is validated, if it trains on the target's own rows."""
        traits, setup = objective.traits, objective.setup
        if (task := target_among(objective.stage, self.train)) is None:
            return None
        levels = ["clean"]
        setting = AttackSetting(setup.threat, self.rows.kind, linear=False)
        if traits.attacks or not (traits.certifies or refusal(setup.attack, setting)):
            levels.append("attacked")
        if traits.certifies:
            levels.append("certified")
        deciding = "attacked" if traits.attacks else "certified" if traits.certifies else "clean"
        return Validation(self.rows, task, self.tolerance, tuple(levels), deciding)


@dataclass(frozen=True, eq=False)
class Validation:
    """How one stage is validated."""

    rows: Task
    task: int
    """The target's place among the stage's tasks."""
    tolerance: float | None
    levels: tuple[str, ...]
    deciding: str
    """The level that `val_error` and `val_loss` repeat."""

    @property
    def measures(self) -> tuple[str, ...]:
        has_errors = self.rows.kind != "regression" or self.tolerance is not None
        return ("error", "loss") if has_errors else ("loss",)

    @property
    def names(self) -> list[str]:
        return [f"validation_{level}_{each}" for level in self.levels for each in self.measures]

    @property
    def short_names(self) -> dict[str, str]:
        return {f"val_{each}": f"validation_{self.deciding}_{each}" for each in self.measures}

    def sums(self, step: Step) -> Tensor:
        """A batch's share of each figure in `names`. A row that is wrong when clean stays wrong."""
        if "attacked" in self.levels:
            step = step.with_attack_fitted_on(step.bound.stage.tasks[self.task])
        batch = BlockBatch(step, step.data.blocks[0])
        scoring, y = replace(batch.scoring, tolerance=self.tolerance), batch.y
        wrong_when_clean = scoring.wrong(scoring.margins(batch.outputs(), y).amin(dim=1))
        sums = []
        for level in self.levels:
            if level == "certified":
                lower = batch.certified_scores()
                margin, losses = scoring.worst_margin(lower), batch.certified_loss()
            else:
                x = batch.attacked() if level == "attacked" else None
                margin, losses = scoring.margins(batch.outputs(x), y).amin(dim=1), batch.loss(x)
            found = {
                "error": (scoring.wrong(margin) | wrong_when_clean).sum(),
                "loss": (step.data.blocks[0].weight * losses).sum(),
            }
            sums += [found[measure].cpu().double() for measure in self.measures]
        return torch.stack(sums)


def target_among(stage: Stage, train: Task) -> int | None:
    """Which of the stage's tasks holds some of the target's own training rows, or begins with all.

    A stage on rows that the algorithm made, such as cached features, cannot read validation rows.
    """
    if stage.episodes:
        return None
    for index, task in enumerate(stage.tasks):
        alike = (task.name, task.shape, task.classes) == (train.name, train.shape, train.classes)
        same = task.x is train.x and task.y is train.y
        if alike and (same or _begins_with(task, train) or _taken_from(task, train)):
            return index
    return None


def _begins_with(task: Task, train: Task) -> bool:
    rows = slice(0, len(train), -(-len(train) // _ROWS_COMPARED))
    same_labels = torch.equal(task.y[: len(train)], train.y)
    return same_labels and torch.equal(task.inputs(rows), train.inputs(rows))


def _taken_from(task: Task, train: Task) -> bool:
    if train.lazy:
        ours, theirs = task.lazy, train.lazy
        return bool(ours and ours.source is theirs.source and ours.rows[0] in theirs.rows)
    for row in range(0, len(task), -(-len(task) // _ROWS_COMPARED)):
        same_label = train.inputs((train.y == task.y[row]).nonzero()[:, 0])
        if not (same_label == task.inputs(slice(row, row + 1))).flatten(1).all(dim=1).any():
            return False
    return True


class ValidationBatches(Dataset[Minibatch]):
    """One rank's share of each batch. Nothing is padded, so a share may be empty."""

    def __init__(self, stage: Stage, validation: Validation, rank: int, ranks: int) -> None:
        self.task, groups = validation.rows, group_tasks(stage.tasks)
        self.group = next(g for g, members in enumerate(groups) if validation.task in members)
        self.position = groups[self.group].index(validation.task)
        self.weight = row_weights(self.task, stage.training)
        batches = torch.arange(len(self.task)).split(stage.training.batch_size)
        self.shares = [rows[rank::ranks] for rows in batches]

    def loader(self) -> DataLoader[Minibatch]:
        if self.task.lazy:
            return ReadAhead(self.__getitem__, range(len(self)), self.task.lazy.workers, again=True)
        return DataLoader(self, batch_size=None)

    def __len__(self) -> int:
        return len(self.shares)

    def __getitem__(self, number: int) -> Minibatch:
        task, rows = self.task, self.shares[number]
        x, head = task.inputs(rows), torch.full_like(rows, self.position)
        tensors = (torch.arange(len(rows)), head, task.y[rows], self.weight[rows].to(x.dtype))
        return Minibatch(x, (Block(self.group, task.kind, task.outputs, *tensors),), number)
