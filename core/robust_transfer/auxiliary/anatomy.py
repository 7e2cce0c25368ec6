"""Dividing a model into a storable body and its last linear layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.adapter import fixed_rows, private_copy
from robust_transfer.nn import Frozen, Opaque, Sum, unknown_layers
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.graph import RESHAPES, UnknownLayer, altered
from robust_transfer.nn.layers import Reshape
from robust_transfer.nn.tracing import same_outputs, trace


@torch.no_grad()
def divide(
    module: nn.Module, x: Tensor, recipe: Mapping[str, Any] | None
) -> tuple[nn.Module, nn.Linear, str]:
    """A body that returns (rows, k), the linear layer that completes the model, and the reason
    why the body is not made of known layers, if it is not.

    A model that does not end in such a layer is all body. `recipe` is None for a stored model.
    """
    x = x[torch.arange(fixed_rows(module) or len(x)) % len(x)]
    outputs = module(x.clone()).reshape(len(x), -1)
    graph, obstacle = module, ""
    if recipe is not None and unknown_layers(module):
        try:
            graph = trace(module, x, fixed_rows(module))
        except UnknownLayer as error:
            obstacle = str(error)
    if recipe is not None and unknown_layers(graph):
        body, last = _opaque(module, x, recipe)
    else:
        layers = _steps(graph)
        while layers and type(layers[-1]) in RESHAPES:
            layers.pop()
        ends_linear = layers and type(layers[-1]) is nn.Linear and not altered(layers[-1])
        body, last = nn.Sequential(*layers[:-1]), layers[-1] if ends_linear else None
    try:
        features = body(x.clone())
    except Exception:  # the rest of a user's forward may need the layer that was taken out
        features = None
    if isinstance(last, nn.Linear) and isinstance(features, Tensor):
        fits = features.shape[1:] == (last.in_features,) and features.dtype == last.weight.dtype
        if fits and same_outputs(last(features), outputs):
            return body, last, obstacle
    whole = Opaque(module, recipe) if isinstance(body, Opaque) and recipe else graph
    return nn.Sequential(whole, Reshape([-1])), linear_layer(torch.eye(outputs.shape[1])), obstacle


def _steps(model: nn.Module) -> list[nn.Module]:
    """Like `chain`, but a part that has a recipe stays whole."""
    if type(model) is Frozen and not altered(model):
        return _steps(model.module)
    if type(model) is Sum and not altered(model) and model.weights.tolist() == [1]:
        return _steps(model.branches[0])
    if type(model) is nn.Sequential and not altered(model):
        return [layer for child in model for layer in _steps(child)]
    return [model]


def _opaque(
    module: nn.Module, x: Tensor, recipe: Mapping[str, Any]
) -> tuple[nn.Module, nn.Module | None]:
    """Take out the linear layer whose result the model returns, if there is one."""
    body, results = private_copy(module), dict[str, Tensor]()
    hooks = [
        layer.register_forward_hook(lambda _, __, out, name=name: results.update({name: out}))
        for name, layer in body.named_modules()
        if name and type(layer) is nn.Linear
    ]
    outputs = body(x.clone())
    for hook in hooks:
        hook.remove()
    same = (
        name for name, found in results.items() if torch.equal(found.flatten(), outputs.flatten())
    )
    name = next(same, None)
    if name is None:
        return Opaque(body, recipe), None
    last = body.get_submodule(name)
    body.set_submodule(name, nn.Identity())
    return Opaque(body, {**recipe, "without": name}), last
