"""`SourceParts` and `ModelParts` for the two most common layouts of a model."""

import torch
from torch import Tensor, nn

from robust_transfer.contracts import ModelParts, SourceParts, Training, Unavailable
from robust_transfer.nn.graph import chain
from robust_transfer.nn.multitask import MultiTask


def multitask_parts(model: MultiTask) -> SourceParts:
    """The shared body, and the tasks' heads in the order of the tasks."""
    heads = {
        task: head
        for tasks, group in zip(model.groups, model.all_heads(), strict=True)
        for task, head in zip(tasks, group.matrix().detach(), strict=True)
    }
    return SourceParts(model.body, tuple(heads[task] for task in sorted(heads)))


def split_head(model: nn.Module, training: Training | None = None) -> ModelParts:
    """A model that ends in a linear layer, as that layer's weights and the layers before it."""
    *body, last = chain(model)
    return ModelParts(nn.Sequential(*body), linear_weights(last), training=training)


def linear_weights(layer: nn.Module) -> Tensor:
    """(outputs, inputs + 1), with the bias last."""
    if not isinstance(layer, nn.Linear):
        raise Unavailable(f"the model ends in {type(layer).__name__}, not in a linear layer")
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return torch.cat([layer.weight, bias[:, None]], dim=1).detach()
