"""The gradient stages of many replicates as one tensor program, where the models are affine.

The weights are stacked, and the first stage's model, penalty and proximal step are mapped over the
stack. The attack has a closed form. All else is as in `training.module`: the same rows in the same
order, and the same optimiser and schedule.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from robust_transfer.contracts import Scalable, Scoring, Stage
from robust_transfer.nn import MultiTask, is_affine
from robust_transfer.randomness import derive, stream
from robust_transfer.solvers.affine import WorstCase
from robust_transfer.solvers.declarations import is_exact_on_linear
from robust_transfer.solvers.heads.objective import plain_loss
from robust_transfer.studies.rates.affine import matrix_of
from robust_transfer.training.divergence import require_finite
from robust_transfer.training.fitter import Fitter
from robust_transfer.training.optimizers import make_optimizer, step_size, threat_share

_MOST_INPUTS = 512


def obstacle(stage: Stage, fit: Fitter) -> str | None:
    """Why the stage has to be trained by itself, if it has."""
    training, tasks, setup = stage.training, stage.tasks, fit.setup
    first, model = tasks[0], stage.model
    example = first.inputs(slice(1))
    if not is_affine(model.body if isinstance(model, MultiTask) else model):
        return "its model is not linear"
    if example.numel() > _MOST_INPUTS:
        return f"it has more than {_MOST_INPUTS} inputs"
    scoring = Scoring(first.kind, setup.loss)
    if first.outputs > 1 or not WorstCase(setup.threat, example).knows(scoring):
        return "its worst case has no closed form"
    loss = plain_loss(training, setup)
    if loss is None:
        return "its objective is not a plain loss, or it uses weight_decay, ema, keep or patience"
    if loss == "attacked" and not is_exact_on_linear(setup.attack):
        return "its attack is not exact_linear, or another that is exact"
    if training.class_weight != "none" or training.clip_norm or first.augment or first.stored:
        return "it uses class_weight, clip_norm, augmentation or streamed rows"
    if training.accumulate > 1:
        return "it accumulates gradients"
    alike = len({(len(task), task.kind) for task in tasks}) == 1
    if not alike or len({id(task.x) for task in tasks}) < len(tasks):
        return "its tasks differ in size or kind, or share rows"
    return None


class _Calling(nn.Module):
    """Lets `functional_call` put other weights into a model while any function runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Tensor:
        result = work()
        return torch.zeros(()) if result is None else result

    def tensors(self) -> dict[str, Tensor]:
        return dict((*self.named_parameters(), *self.named_buffers()))


def descend(stages: Sequence[Stage], fits: Sequence[Fitter]) -> tuple[list[float], int]:
    """Train alike stages in place. Returns each one's objective, and the number of steps."""
    lead, setup = stages[0], fits[0].setup
    training, first, host = lead.training, lead.tasks[0], _Calling(lead.model.train())
    own = [_Calling(stage.model).tensors() for stage in stages]
    weights = {
        name: torch.stack([each[name].detach() for each in own]).requires_grad_(like.requires_grad)
        for name, like in own[0].items()
    }
    tasks = [task for stage in stages for task in stage.tasks]
    x = torch.stack([task.inputs().flatten(1) for task in tasks])
    y = torch.stack([task.y for task in tasks])
    scoring, example = Scoring(first.kind, setup.loss), first.inputs(slice(1))
    whole = WorstCase(setup.threat, example)
    clean_share = 1 if plain_loss(training, setup) == "clean" else training.clean_weight

    def across(work: Callable[[], Any]) -> Tensor:
        result: Tensor = vmap(lambda state: functional_call(host, state, (work,)))(weights)
        return result

    def objectives(worst: WorstCase, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        matrix = across(partial(_matrices, lead.model, first.shape)).flatten(0, 1)[:, None]
        losses = (
            (1 - clean_share) * worst.losses(matrix, x, y, scoring).flatten()
            if clean_share < 1
            else torch.zeros(())
        )
        if clean_share:
            outputs = (matrix[..., :-1] @ x.mT + matrix[..., -1:]).view(-1, 1)
            losses = losses + clean_share * scoring.losses(outputs, y.flatten())
        values = (losses.view(len(stages), -1) * shares).sum(dim=1)
        return values + across(lead.penalty) if lead.penalty else values

    optimizer = make_optimizer(training, [w for w in weights.values() if w.requires_grad])
    rows = len(first) * len(lead.tasks)
    steps = training.epochs_for(rows) * -(-rows // training.batch_size)
    for step, batch in enumerate(_batches(stages, fits, x, y)):
        worst, share = whole, threat_share(training, step, steps)
        if share < 1 and isinstance(setup.threat, Scalable):
            worst = WorstCase(setup.threat.scaled(share), example)
        rate = optimizer.param_groups[0]["lr"] = step_size(training, step, steps)
        optimizer.zero_grad()
        value = objectives(worst, *batch).sum()
        require_finite(float(value.detach()), lead.name, f"at step {step + 1}")
        value.backward()
        with torch.no_grad():
            optimizer.step()
            if lead.proximal:
                across(partial(lead.proximal, rate))
    with torch.no_grad():
        values = objectives(whole, x, y, torch.tensor(1 / rows))
        values = values + across(lead.proximal_penalty) if lead.proximal_penalty else values
        require_finite(float(values.sum()), lead.name, "at its last step")
        for index, each in enumerate(own):
            for name, tensor in each.items():
                tensor.copy_(weights[name][index])
    return values.tolist(), steps


def outline(stage: Stage, fit: Fitter) -> Any:
    """Stages with equal outlines can descend together."""
    tensors = _Calling(stage.model).tensors().items()
    shapes = [(name, tensor.shape, tensor.requires_grad) for name, tensor in tensors]
    sizes = [task.x.shape for task in stage.tasks]
    return fit.path, stage.name, stage.training, fit.setup.threat, shapes, sizes


def _matrices(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Each task's affine map, (tasks, d + 1)."""
    if not isinstance(model, MultiTask):
        return matrix_of(model, shape)
    heads = model.all_heads()[0].matrix()[:, 0]
    return matrix_of(lambda x: model.body(x) @ heads[:, :-1].T + heads[:, -1], shape)


def _batches(
    stages: Sequence[Stage], fits: Sequence[Fitter], x: Tensor, y: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each step's inputs and labels, and the rows' shares of a replicate's objective."""
    training, tasks = stages[0].training, len(stages[0].tasks)
    rows, members = tasks * x.shape[1], torch.arange(len(stages))[:, None]
    per_epoch = -(-rows // training.batch_size)
    seeds = [derive(fit.seed, f"{fit.path}/{stages[0].name}") for fit in fits]
    for epoch in range(training.epochs_for(rows)):
        if per_epoch == 1 and stages[0].order is None:
            yield x, y, torch.tensor(1 / rows)
            continue
        orders = [
            torch.randperm(rows, generator=stream(seed, "order", epoch))
            if stage.order is None
            else stage.order
            for stage, seed in zip(stages, seeds, strict=True)
        ]
        for chosen in torch.stack(orders).tensor_split(per_epoch, dim=1):
            shares = torch.full(chosen.shape, 1 / chosen.shape[1])
            if tasks == 1:
                yield x[members, chosen], y[members, chosen], shares
            else:  # one product with every task's rows is quicker than a head for each row
                yield x, y, torch.zeros(len(stages), rows).scatter_add(1, chosen, shares)
