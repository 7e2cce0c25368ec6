"""Splitting a model with one output into features, head and auxiliary part, as theorems do."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import RunView, Task, Unavailable
from robust_transfer.nn import Sum, is_affine
from robust_transfer_plugins.quantities.estimators.geometry import some_rows
from robust_transfer_plugins.quantities.estimators.heads import HeadClass, head_class

BATCH_ROWS = 256
HEAD_DRAWS = 8
"""Heads are cheap, so they get this many times `evaluation.sign_draws`."""
_EXACT_ROWS, _SEARCHED_ROWS, _MOST_VALUES = 2048, 128, 2**24
_MOST_SEARCHED_VALUES = 2**17


@dataclass(frozen=True, eq=False)
class Anatomy:
    """model(x) = head · (body(x), 1) + auxiliary(x), with one output."""

    body: nn.Module
    head: Tensor
    auxiliary: nn.Module | None = None

    @property
    def affine(self) -> bool:
        return is_affine(self.body) and (self.auxiliary is None or is_affine(self.auxiliary))


def mixture(run: RunView) -> nn.Module | None:
    """Σ β_j f_j."""
    if not (beta := run.model_parts.beta):
        return None
    total = Sum(*run.source_parts.auxiliary)
    total.weights.data = run.model_parts.weights.new_tensor(beta)
    return total.eval()


def anatomy(run: RunView) -> Anatomy:
    """The head is h's: the weights that the penalty is on."""
    parts = run.model_parts
    if parts.top is not None:
        raise Unavailable("a two-layer hypothesis is not linear in its weights")
    if len(parts.weights) != 1:
        raise Unavailable("the model has more than one output")
    return Anatomy(parts.features, parts.weights[0], run.shared(mixture))


def single_head(run: RunView) -> Anatomy:
    """The whole model as one head on its features."""
    body, head = run.shared(anatomy).body, run.model_parts.head
    if head is None:
        raise Unavailable("the model adds auxiliary models that are not heads on its own features")
    return Anatomy(body, head[0])


def made_up_inputs(run: RunView) -> Tensor:
    """Two inputs that are no rows of the run, for what depends on their shape and type alone."""
    x = torch.rand(2, *run.outline.shape)
    return run.tensors(Task("made up", x, torch.zeros(2), None))[0]


def training_inputs(run: RunView) -> Tensor:
    """As many of the training inputs as are cheap to pass through the model."""
    return run.tensors(some_rows(run.train, _SEARCHED_ROWS, run.generator("inputs")))[0]


def cheap_rows(parts: Anatomy, task: Task, many: bool = False) -> int:
    """How many rows are cheap to attack. With `many`, a network gets more if they are narrow."""
    values = _MOST_VALUES if parts.affine else _MOST_SEARCHED_VALUES * many
    return max(_SEARCHED_ROWS, min(_EXACT_ROWS, values // math.prod(task.shape)))


def heads_on(run: RunView, parts: Anatomy, task: Task, many: bool = False) -> HeadClass:
    """The heads on the model's features, for as many of the task's rows as are cheap.

    With `many`, a shorter search for the worst case pays for more rows.
    """
    setup, generator = run.outline.setup, run.generator("heads")
    return head_class(
        body=parts.body,
        task=some_rows(task, cheap_rows(parts, task, many), generator),
        threat=setup.threat,
        loss=setup.loss,
        generator=generator,
        auxiliary=parts.auxiliary,
        aim=parts.head,
        aim_only=many,
    )
