"""A shared body with one linear head for each task."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Head, Regularizer, Task
from robust_transfer.errors import PluginError


def group_tasks(tasks: Sequence[Task]) -> list[list[int]]:
    """Indices of the tasks, grouped by kind and number of outputs, so that nothing is padded."""
    groups: dict[tuple[str, int], list[int]] = {}
    for index, task in enumerate(tasks):
        groups.setdefault((task.kind, task.outputs), []).append(index)
    return list(groups.values())


def nearest_mean_head(means: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and biases whose outputs fall with the squared distance to means (..., K, k)."""
    scale = 4 / means.shape[-1]  # features of unit size then give logits of a few units
    return 2 * scale * means, -scale * means.square().sum(dim=-1)


class Heads(nn.Module):
    """Heads of one size, (tasks, outputs, features + 1), with the bias last.

    Regression heads are parametrised in units of their labels' spread around their mean, so one
    learning rate suits labels of any size. `matrix()` always gives the true weights.
    """

    unit: Tensor
    start: Tensor

    def __init__(self, tasks: Sequence[Task], features: int) -> None:
        super().__init__()
        shape = (len(tasks), tasks[0].outputs, features + 1)
        self.free = nn.Parameter(torch.zeros(shape))
        self.register_buffer("unit", torch.ones(len(tasks), 1, 1))
        self.register_buffer("start", torch.zeros(shape))
        for index, task in enumerate(tasks):
            if task.kind == "regression":
                self.unit[index] = float(task.y.std(correction=0)) or 1.0
                self.start[index, :, -1] = task.y.mean()

    def matrix(self) -> Tensor:
        return self.start + self.unit * self.free

    def forward(self, features: Tensor, task: Tensor, rows: Tensor | None = None) -> Tensor:
        """Outputs (pairs, K): row `rows[i]` of the features through the head of `task[i]`."""
        return _paired(self.matrix(), features, task, rows)

    def spread(self, radius: Tensor, task: Tensor, rows: Tensor | None = None) -> Tensor:
        """How far those outputs can move when each feature moves by up to its radius."""
        sizes = nn.functional.pad(self.matrix()[..., :-1].abs(), (0, 1))
        return _paired(sizes, radius, task, rows)


def _paired(matrix: Tensor, features: Tensor, task: Tensor, rows: Tensor | None) -> Tensor:
    """One matrix product for all tasks is quicker than copying out a head for each pair."""
    flat = matrix.flatten(0, 1)
    outputs = nn.functional.linear(features, flat[:, :-1], flat[:, -1])
    if rows is None:
        if len(matrix) == 1:
            return outputs
        rows = torch.arange(len(features), device=features.device)
    return outputs.view(-1, matrix.shape[1]).index_select(0, rows * len(matrix) + task)


class MultiTask(nn.Module):
    """A shared network, the `body`, with one linear head for each task.

    Tasks with the same kind and number of outputs share one tensor of heads. `groups[g]` lists the
    tasks that `heads[g]` serves.
    """

    def __init__(self, body: nn.Module, tasks: Sequence[Task], head: Head) -> None:
        super().__init__()
        self.body, self.head = body, head
        self.groups = group_tasks(tasks)
        x = tasks[0].inputs(slice(2))
        with torch.no_grad():
            features = body.eval()(x)
        if features.ndim != 2:
            raise PluginError(
                f"A representation must return (rows, features), not {tuple(features.shape)}."
            )
        self.heads = nn.ModuleList(
            Heads([tasks[index] for index in group], features.shape[1]) for group in self.groups
        ).to(x.dtype)
        if any(parameter.requires_grad for parameter in body.parameters()):
            for heads in self.all_heads():  # zero heads would send the body no gradient
                nn.init.normal_(heads.free, std=0.5 * features.shape[1] ** -0.5)
        self.limit_heads()

    def all_heads(self) -> list[Heads]:
        """Each group's heads. Their `matrix()` is (tasks, outputs, features + 1), bias last."""
        return [heads for heads in self.heads if isinstance(heads, Heads)]

    def _counted(self, matrix: Tensor) -> Tensor:
        return matrix[..., :-1] if self.head.free_bias else matrix

    def penalty(self, regularizer: Regularizer) -> Tensor:
        """The mean over tasks of the penalty on the task's head."""
        weights = (self._counted(heads.matrix()).flatten(1) for heads in self.all_heads())
        return torch.cat([regularizer.value(w) for w in weights]).mean()

    @torch.no_grad()
    def limit_heads(self) -> None:
        """Project each task's head onto the ball of the norm limit, if there is one."""
        if self.head.norm_limit is None:
            return
        for heads in self.all_heads():
            matrix = heads.matrix()
            counted = self._counted(matrix)
            counted *= (self.head.norm_limit / counted.norm(dim=(1, 2), keepdim=True)).clamp(max=1)
            heads.free.copy_((matrix - heads.start) / heads.unit)

    def _place(self, index: int) -> tuple[Heads, int]:
        group = next(g for g, members in enumerate(self.groups) if index in members)
        return self.all_heads()[group], self.groups[group].index(index)

    @torch.no_grad()
    def set_nearest_mean(self, index: int, means: Tensor) -> None:
        """Make a classification task's head choose the nearest of its classes' means."""
        heads, position = self._place(index)
        weights, bias = nearest_mean_head(means)
        matrix = torch.cat([weights, bias[:, None]], dim=1)
        heads.free[position] = matrix if heads.free.shape[1] > 1 else matrix.diff(dim=0)

    def task_model(self, index: int) -> nn.Sequential:
        """One task's model: the shared body itself, then a copy of the task's head."""
        heads, position = self._place(index)
        matrix = heads.matrix()[position].detach()
        linear = nn.Linear(matrix.shape[1] - 1, matrix.shape[0], device="meta")
        linear.weight = nn.Parameter(matrix[:, :-1].clone())
        linear.bias = nn.Parameter(matrix[:, -1].clone())
        return nn.Sequential(self.body, linear)
