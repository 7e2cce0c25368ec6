"""The models, rows and reports from which quantities are computed, during or after training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.contracts import (
    Effort,
    Fitted,
    HeldOutTask,
    RunOutline,
    SourceParts,
    Task,
    Unavailable,
)
from robust_transfer.contracts.quantity import Split
from robust_transfer.evaluation import Plan, Report, assess
from robust_transfer.evaluation.subject import placement
from robust_transfer.randomness import stream


@dataclass(frozen=True, eq=False)
class Evidence:
    outline: RunOutline
    model: nn.Module
    transferred: Any
    sources: tuple[Task, ...]
    train: Task
    heldout: Task | None
    """The test rows at the end of a run. During training: the validation rows, if there are any."""
    plan: Plan
    fits: Mapping[str, Fitted]
    refit: Callable[[Task, str], nn.Module]
    """Run the algorithm's `adapt` again on other rows, with the random stream of a label."""
    truth: Any = None
    caveats: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()
    filled_from_train: bool = False
    reports: dict[str, Report] = field(default_factory=dict)
    effort: Effort = field(default_factory=Effort)
    algorithm: Any = None
    source_parts: SourceParts | Exception = field(default_factory=SourceParts)
    """As they were before `adapt` ran, or else what went wrong in handing them over."""
    threat_saw_target: bool = False
    doubtful_share: float = 0.0
    held_out_tasks: Callable[[], Sequence[HeldOutTask]] = tuple
    sources_overlap: Callable[[], bool] = bool
    """Whether source tasks hold each other's inputs, more often than chance explains."""

    @property
    def device(self) -> torch.device:
        return placement(self.model, self.train.x)[0]

    def tensors(self, task: Task) -> tuple[Tensor, Tensor]:
        device, dtype = placement(self.model, task.x)
        y = task.y.to(device, dtype) if task.y.is_floating_point() else task.y.to(device)
        return task.inputs().to(device, dtype), y

    def generator(self, label: str) -> torch.Generator:
        """A random stream of its own, on the device that holds the model."""
        return stream(self.plan.seed, "bounds", label, device=self.device)

    def task(self, split: Split) -> Task:
        task = self.train if split == "train" else self.heldout
        if task is None and not self.outline.facts.get("unfinished"):
            raise Unavailable("the run has no test rows")
        if task is None:
            raise Unavailable("there are no validation rows, and training never reads test rows")
        return task

    def report(self, split: Split) -> Report:
        if split not in self.reports:
            self.reports[split] = assess(self.model, self.task(split), self.plan)
        return self.reports[split]
