"""Making a trained module callable on the target's rows, with logits as its outputs."""

from dataclasses import asdict, replace

import torch
from torch import Tensor, nn

from robust_transfer.adapter import Adapted, adapt, private_copy, set_eval
from robust_transfer.adapter.calling import weights_of
from robust_transfer.adapter.probabilities import find_link, without_link
from robust_transfer.adapter.probing import ModelFails
from robust_transfer.auxiliary.origins import Found
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.contracts import Task
from robust_transfer.errors import InputError, require
from robust_transfer.nn import as_graph, unknown_layers


def callable_on(found: Found, x: Tensor, entry: AuxiliaryConfig, target: Task) -> Found:
    """The model, frozen and on the CPU, with the adapter that it needs noted in its recipe."""
    module = set_eval(found.module.cpu())
    for parameter in module.parameters():
        parameter.requires_grad = False
    # Trying a large batch is worth its cost only where inputs are small.
    batch_size = 256 if x[0].numel() <= 4096 else len(x)
    classes = len(entry.classes or target.classes or "1")
    sizes = ((1, 2) if classes == 2 else (classes,), batch_size, len(target))
    try:
        module, doubts = _in_single_precision(module, x, sizes)
    except ModelFails as error:
        raise InputError(
            f"{found.name} {error} Set size, crop, channels or shape to give it what it expects."
        ) from error.__cause__
    if target.classes and found.recipe is not None and found.returns == "auto":
        link, seen = find_link(module, x, entry.returns, batch_size)
        shorter = without_link(module, link, seen)
        # A factory builds the model with its last layer, so only known layers can do without it.
        if not isinstance(shorter, Adapted) and unknown_layers(as_graph(shorter, x)):
            shorter = without_link(module, link, seen=False)
        module = set_eval(shorter)
        if link and not seen and entry.returns == "auto":
            doubts.append(
                "seems to return probabilities, so their logits are used. If its outputs are "
                "logits already, set `returns: logits`."
            )
    found = replace(found, no_gradient=_lacks_gradient(module, x, found.name))
    recipe = found.recipe
    if recipe is not None and isinstance(module, Adapted):
        recipe = {**recipe, "calling": asdict(module.calling)}
    return replace(found, module=module, recipe=recipe, doubts=(*found.doubts, *doubts))


def _in_single_precision(
    module: nn.Module, x: Tensor, sizes: tuple[tuple[int, ...], int, int]
) -> tuple[nn.Module, list[str]]:
    """Weights become float32, unless the forward itself casts to another type."""
    if any(tensor.dtype != torch.float32 for tensor in weights_of(module)):
        try:
            converted, _, doubts = adapt(private_copy(module).float(), x, *sizes)
            return converted, doubts
        except ModelFails:
            pass
    module, _, doubts = adapt(module, x, *sizes)
    return module, doubts


def _lacks_gradient(module: nn.Module, x: Tensor, name: str) -> str | None:
    require(module(x.clone()).isfinite().all(), f"{name} returns NaN or infinite outputs.")
    with torch.enable_grad():
        try:
            differentiable = module(x.clone().requires_grad_().clone()).requires_grad
        except RuntimeError:
            differentiable = False
    reason = f"{name} passes no gradient to its inputs, so attacks would miss it."
    return None if differentiable else reason
