"""Converting affine layers to matrices, and matrices to linear layers."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def linear_layer(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A frozen layer with copies of these weights, in the default precision."""
    layer = nn.Linear(1, 1, bias is not None, device="meta")  # torch warns of an empty one
    layer.out_features, layer.in_features = weight.shape
    for name, values in (("weight", weight), ("bias", bias)):
        if values is not None:
            own = torch.empty(values.shape, device=values.device).copy_(values.detach())
            setattr(layer, name, nn.Parameter(own, requires_grad=False))
    return layer


def affine_matrix(layers: Sequence[nn.Module], shape: Sequence[int]) -> Tensor:
    """What affine layers do to inputs of a shape: (outputs, inputs + 1) doubles, the bias last."""
    model = copy.deepcopy(nn.Sequential(*layers)).double().eval()
    with torch.enable_grad():
        bias = model(torch.zeros(1, *shape, dtype=torch.float64)).detach().flatten()
        x = torch.zeros(len(bias), *shape, dtype=torch.float64, requires_grad=True)
        (slopes,) = torch.autograd.grad(model(x.clone()).reshape(len(x), -1).trace(), x)
    return torch.cat([slopes.flatten(1), bias[:, None]], dim=1)
