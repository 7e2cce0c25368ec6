"""A run's model taken apart into the pieces that the theorems speak of."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.bounds.estimators.geometry import some_rows, tensors_for
from robust_transfer.bounds.estimators.heads import HeadClass, head_class
from robust_transfer.bounds.hypothesis import Hypothesis, hypothesis_of
from robust_transfer.bounds.quantities import Quantities
from robust_transfer.contracts import Task, Unavailable
from robust_transfer.nn import chain, is_affine

_EXACT_ROWS, _SEARCHED_ROWS, _MOST_VALUES = 2048, 128, 2**24


@dataclass(frozen=True, eq=False)
class Anatomy:
    """model(x) = head · (body(x), 1) + auxiliary(x), with one output."""

    body: nn.Module
    head: Tensor
    auxiliary: nn.Module | None = None

    @property
    def affine(self) -> bool:
        return is_affine(self.body) and (self.auxiliary is None or is_affine(self.auxiliary))


def take_apart(model: nn.Module) -> Anatomy:
    *body, last = chain(model)
    if type(last) is not nn.Linear or last.out_features != 1:
        raise Unavailable("the model does not end in a linear head with one output")
    bias = last.weight.new_zeros(1) if last.bias is None else last.bias
    return Anatomy(nn.Sequential(*body), torch.cat([last.weight[0], bias]).detach())


def hypothesis(known: Quantities) -> Hypothesis:
    return hypothesis_of(known.evidence.model, known.evidence)


def anatomy(known: Quantities) -> Anatomy:
    if "hypothesis" not in known.evidence.outline.facts:
        return take_apart(known.evidence.model)
    parts = known.shared(hypothesis)
    if parts.top is not None:
        raise Unavailable("a two-layer hypothesis is not linear in its weights")
    return Anatomy(parts.features, parts.weights[0], parts.auxiliary)


def training_inputs(known: Quantities) -> Tensor:
    """As many of the training inputs as are cheap to pass through the model."""
    evidence = known.evidence
    rows = some_rows(evidence.train, _SEARCHED_ROWS, evidence.generator("inputs"))
    return tensors_for(evidence.model, rows)[0]


def heads_on(known: Quantities, task: Task) -> HeadClass:
    """The heads on the model's features, for as many of the task's rows as are cheap."""
    evidence, parts = known.evidence, known.shared(anatomy)
    setup, generator = evidence.outline.setup, evidence.generator("heads")
    rows = min(_EXACT_ROWS, _MOST_VALUES // task.x[0].numel()) if parts.affine else 0
    return head_class(
        body=parts.body,
        task=some_rows(task, max(rows, _SEARCHED_ROWS), generator),
        threat=setup.threat,
        loss=setup.loss,
        generator=generator,
        auxiliary=parts.auxiliary,
        aim=parts.head,
    )


def training_heads(known: Quantities) -> HeadClass:
    return heads_on(known, known.evidence.train)
