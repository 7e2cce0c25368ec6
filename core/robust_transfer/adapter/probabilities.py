"""Telling whether a classifier returns logits or probabilities."""

from contextlib import suppress
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from robust_transfer.adapter.calling import Adapted, Calling
from robust_transfer.adapter.logits import Link
from robust_transfer.errors import require
from robust_transfer.nn.graph import altered
from robust_transfer.randomness import stream

Returns = Literal["auto", "logits", "probabilities"]

_LAYERS = {"sigmoid": nn.Sigmoid, "softmax": nn.Softmax, "log_softmax": nn.LogSoftmax}


@torch.no_grad()
def find_link(
    model: nn.Module, x: Tensor, returns: Returns, batch_size: int
) -> tuple[Link | None, bool]:
    """The function that the model applies to its logits, and whether it was seen to apply it.

    When it was not, the link is inferred from the values that the model returns.
    """
    if returns == "logits":
        return None, True
    inner, calling = _parts(model)
    adapted = Adapted(inner, replace(calling, most_rows=calling.most_rows or batch_size))
    outputs = adapted(x)
    in_unit_range = _in_unit_range(outputs)
    if in_unit_range or (outputs.nan_to_num(0.0) <= 0).all():
        _, origin = adapted.watched(x[: adapted.calling.most_rows])
        if origin and (origin.link or returns == "auto"):
            return origin.link, True
    several = outputs.shape[1] > 1
    if returns == "probabilities":
        require(in_unit_range, "returns is 'probabilities', but some outputs lie outside [0, 1].")
        return "softmax" if several else "sigmoid", False
    if in_unit_range:
        # Logits may lie between 0 and 1 on some rows, but hardly also far away from them.
        outputs = torch.cat([outputs, *_far_outputs(adapted, x)])
        outputs = outputs[outputs.isfinite().all(dim=1)]
        if _in_unit_range(outputs) and (outputs != outputs[:1]).any():
            if not several:
                return "sigmoid", False
            if ((outputs.sum(dim=1) - 1).abs() < 0.01).all():  # bfloat16 keeps two digits
                return "softmax", False
    return None, True


def _in_unit_range(outputs: Tensor) -> bool:
    return not ((outputs < 0) | (outputs > 1 + 1e-5)).any()


def _far_outputs(model: nn.Module, x: Tensor) -> list[Tensor]:
    noise = torch.randn(x.shape, generator=stream(0, "far")).to(x) * (x.abs().amax(dim=0) + 1)
    found = []
    for distance in (1, -1, 100, -100):
        with suppress(Exception):  # the model may refuse inputs outside its domain
            found.append(model(x + distance * noise))
    return found


def without_link(model: nn.Module, link: Link | None, seen: bool) -> nn.Module:
    """The model up to its logits. It shares the model's weights."""
    if link is None:
        return model
    # Dropping a last layer leaves a plain model, which is quicker to call.
    plain = seen and type(model) is nn.Sequential and not altered(model)
    *layers, last = model if plain and isinstance(model, nn.Sequential) else [model]
    if layers and type(last) is _LAYERS.get(link) and not altered(last):
        return nn.Sequential(*layers)
    inner, calling = _parts(model)
    return Adapted(inner, replace(calling, link=link))


def _parts(model: nn.Module) -> tuple[nn.Module, Calling]:
    return (model.model, model.calling) if isinstance(model, Adapted) else (model, Calling())
