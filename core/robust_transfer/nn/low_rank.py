"""Low-rank updates of frozen weights (LoRA; Hu et al., 2022)."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class LowRank(nn.Module):
    """A linear layer or a convolution whose weight is W + scale · up · down. It starts at W."""

    def __init__(self, layer: Any, rank: int, scale: float, generator: torch.Generator) -> None:
        super().__init__()
        weight = layer.weight.flatten(1)
        down = torch.randn(rank, weight.shape[1], generator=generator) * weight.shape[1] ** -0.5
        self.layer, self.scale = layer, scale
        self.down = nn.Parameter(down.to(weight))
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank))

    @property
    def weight(self) -> Tensor:
        frozen: Tensor = self.layer.weight
        return frozen + self.scale * (self.up @ self.down).view_as(frozen)

    def __getattr__(self, name: str) -> Any:
        """The model around it may read the layer's bias or its settings."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "layer":
                raise
            return getattr(self.layer, name)

    def plain(self) -> nn.Module:
        """The layer with the present weight, whose gradient leads back to the factors."""
        layer: nn.Module = copy.copy(self.layer)
        vars(layer)["_parameters"] = {**layer._parameters, "weight": self.weight}
        return layer

    def forward(self, x: Tensor) -> Any:
        if type(self.layer) is nn.Linear:  # this way needs no gradient of the whole weight
            return self.layer(x) + (x @ self.down.T) @ (self.scale * self.up.T)
        return self.plain()(x)


def add_low_rank(
    model: nn.Module, rank: int, scale: float, generator: torch.Generator
) -> list[nn.Parameter]:
    """Give each linear layer and convolution in the model an update, and return the factors."""
    wrapped: dict[nn.Module, LowRank] = {}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        # A hook may compute the weight, as pruning does.
        if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d) and not layer._forward_pre_hooks:
            if layer not in wrapped:
                wrapped[layer] = LowRank(layer, rank, scale, generator)
            model.set_submodule(name, wrapped[layer])
    return [factor for layer in wrapped.values() for factor in (layer.down, layer.up)]


@torch.no_grad()
def merge_low_rank(model: nn.Module) -> None:
    """Put the plain layers back, with the updates in their weights."""
    updates = model.named_modules(remove_duplicate=False)
    found = [(name, part, part.weight) for name, part in updates if isinstance(part, LowRank)]
    for name, part, weight in found:
        part.layer.weight = nn.Parameter(weight, requires_grad=False)
        model.set_submodule(name, part.layer)
