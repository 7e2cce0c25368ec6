"""`mtrl` with a first stage on episodes (Snell, Swersky and Zemel, 2017).

With thousands of source classes, a learned head sees each of its classes too seldom to guide the
representation. A class's mean in the episode needs no learning.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from robust_transfer.contracts import (
    Constrained,
    Episodes,
    Fit,
    Setup,
    Stage,
    Task,
    Training,
    is_frozen,
)
from robust_transfer.errors import require
from robust_transfer.nn import MultiTask
from robust_transfer_plugins.algorithms.mtrl import MTRL

_SOURCE = Training("certified", batch_size=48, ramp=0.2, clean_weight=0.3)


@dataclass(frozen=True)
class Prototypes(MTRL):
    """Learn a representation whose class means classify, freeze it, and fit the target's head."""

    source: Training = _SOURCE
    """How the representation trains on episodes of the source tasks."""
    ways: int = 12
    """The most classes in an episode. A step takes as many episodes as fit in `batch_size`."""
    shots: int = 4
    """The most rows of each class in an episode."""
    shrink: float = 0.0
    """An l1 penalty. Each step moves the weights of every layer but the first towards zero, by this
    multiple of the learning rate. Sparse layers have tighter interval bounds."""

    claims = ()
    """The first paper's source stage minimises each task's own loss, which episodes do not."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(self.ways, self.shots) > 1, "ways and shots must be at least 2.")
        require(self.shrink >= 0, "shrink cannot be negative.")

    def check(self, sources: Sequence[Task], target_train: Task, setup: Setup) -> None:
        require(sources, "The algorithm prototypes needs source tasks, but the data has none.")
        super().check(sources, target_train, setup)
        require(
            not is_frozen(setup.representation),
            "A frozen representation has no first stage. Use algorithm=mtrl.",
        )
        for task in sources:
            require(
                task.classes and (task.y.bincount() > 1).sum() > 1,
                f"Episodes need two classes of two rows, which the source {task.name!r} lacks.",
            )

    def pretrain(self, sources: Sequence[Task], fit: Fit) -> MultiTask:
        model = MultiTask(fit.body(sources), sources, fit.setup.head)
        model.heads.requires_grad_(False)
        layers = [m for m in model.body.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        representation, shrink = fit.setup.representation, self.shrink

        def after_step(step_size: float) -> None:
            for layer in layers[1:] if shrink else ():
                layer.weight.copy_(nn.functional.softshrink(layer.weight, shrink * step_size))
            if isinstance(representation, Constrained):
                representation.constrain(model.body[-1])  # type: ignore[index]

        episodes = Episodes(self.ways, self.shots)
        fit(Stage("source", model, sources, self.source, proximal=after_step, episodes=episodes))
        for index, task in enumerate(sources):
            model.set_nearest_mean(index, _class_means(model.body, task))
        return model


@torch.no_grad()
def _class_means(body: nn.Module, task: Task) -> torch.Tensor:
    features = torch.cat([body(x) for _, x in task.batches(None if task.lazy else 256)])
    members = nn.functional.one_hot(task.y, len(task.classes or ())).to(features)
    return members.T @ features / members.sum(dim=0).clamp(min=1)[:, None]


OFFERS = {"prototypes": Prototypes}
