"""What quantities are computed from, at the end of a run or part of the way through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from robust_transfer.contracts import Fitted, RunOutline, Task, Unavailable
from robust_transfer.evaluation import Plan, Report, assess
from robust_transfer.randomness import stream

Split = Literal["train", "heldout"]


@dataclass(frozen=True)
class Effort:
    """How much the estimators may do. The fields are the `evaluation` keys of those names."""

    sign_draws: int = 2
    stability_refits: int = 0
    diversity_pool: int = 0
    best_in_class: bool = False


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
    """The configured algorithm, for settings that it does not record."""

    def generator(self, label: str) -> torch.Generator:
        """A random stream of its own, on the device that holds the model."""
        device = next((p.device for p in self.model.parameters()), torch.device("cpu"))
        return stream(self.plan.seed, "bounds", label, device=device)

    def task(self, split: Split) -> Task:
        task = self.train if split == "train" else self.heldout
        if task is None:
            raise Unavailable("there are no validation rows, and training never reads test rows")
        return task

    def report(self, split: Split) -> Report:
        if split not in self.reports:
            self.reports[split] = assess(self.model, self.task(split), self.plan)
        return self.reports[split]
