"""The pooled model as one linear head on its ramps and hidden units, for the bounds."""

import torch
from torch import Tensor, nn

from robust_transfer.contracts import ModelParts, SourceParts
from robust_transfer.nn import Sum
from robust_transfer.nn.parts import linear_weights, split_head
from robust_transfer_plugins.algorithms.pooling.labels import relabelled_head
from robust_transfer_plugins.algorithms.pooling.network import assembled
from robust_transfer_plugins.algorithms.pooling.pretrained import Pretrained


class WithUnits(nn.Module):
    """The inputs, and beside them a layer of ReLUs on those inputs."""

    def __init__(self, hidden: nn.Module) -> None:
        super().__init__()
        self.hidden = hidden

    def forward(self, ramps: Tensor) -> Tensor:
        return torch.cat([ramps, self.hidden(ramps).relu()], dim=1)


def assembled_parts(model: nn.Module) -> ModelParts:
    """Undo what `assembled` does."""
    ramps, last = model.children()
    if not isinstance(last, Sum):
        return split_head(model)
    direct, through = last.branches
    hidden, _, on_units = through.children()
    own, units = linear_weights(direct), linear_weights(on_units)[:, :-1]
    weights = torch.cat([own[:, :-1], units, own[:, -1:]], dim=1)
    return ModelParts(nn.Sequential(ramps, WithUnits(hidden)), weights)


def pretrained_parts(source: Pretrained) -> SourceParts:
    """Every source has the pooled head. Bounds read heads only if they have one output."""
    head = source.in_label_units(source.head)
    model = assembled(source.ramp_layers(), source.hidden.joined(), head).to(head.dtype)
    features = assembled_parts(model).features
    if len(head) > 1:
        return SourceParts(features)
    heads = {own: relabelled_head(head, source.classes, own) for own in set(source.task_classes)}
    return SourceParts(features, tuple(heads[own] for own in source.task_classes))
