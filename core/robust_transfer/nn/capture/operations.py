"""The layers that do what torch's own operations do, below `torch.nn` and below autograd."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.nn.capture.entries import (
    MIXES_ROWS,
    Entries,
    Unconfirmed,
    Value,
    normalize,
    scaled,
)
from robust_transfer.nn.graph import UnknownLayer
from robust_transfer.nn.rules import rule_for_call
from robust_transfer.nn.rules.base import LayerRule
from robust_transfer.nn.rules.elementwise import ElementwiseRule

Arguments = dict[str, Any]

COPIES = {
    *("clone", "_to_copy", "copy", "cat", "stack", "flip", "roll", "repeat", "fill", "zero"),
    *("index", "_unsafe_index", "index_select", "index_put", "gather", "where", "masked_fill"),
    *("constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d"),
    *("replication_pad2d", "upsample_nearest1d", "upsample_nearest2d", "pixel_shuffle"),
    *("pixel_unshuffle", "slice_scatter", "select_scatter"),
}
"""Each entry of their result is an entry of an argument, or a constant."""


def convert(entries: Entries, name: str, given: Arguments, defaults: Arguments) -> Value | None:
    """The result of an operation that is about to run, or None if no layer does it."""
    if operation := _OPERATIONS.get(name):
        return operation(entries, name, {**defaults, **given})
    (_, x), *rest = given.items()
    if (rule := rule_for_call(name)) is None or any(entries.varies(v) for _, v in rest):
        return None
    settings = {key: value for key, value in defaults.items() if key in rule.arguments}
    settings |= {
        key: value
        for key, value in rest
        if isinstance(value, Tensor) or key not in defaults or value != defaults[key]
    }
    return applied(entries, rule, rule.from_call(name, settings), x)


def applied(entries: Entries, rule: LayerRule, layer: nn.Module | None, x: Tensor) -> Value | None:
    """The layer on x. Only one that treats every entry alike may have the rows on any axis."""
    if layer is None or not rule.accepts(layer):
        return None
    if isinstance(rule, ElementwiseRule) and not layer.state_dict():
        return entries.read(x).then(layer)
    return _rows_first(entries, x).through(layer)


def _rows_first(entries: Entries, x: Tensor) -> Value:
    value = entries.read(x, 0)
    if value.shape != x.shape[1:]:
        raise UnknownLayer("it folds other axes into the batch")
    return value


def _arithmetic(entries: Entries, name: str, given: Arguments) -> Value | None:
    if name == "neg":
        return scaled(entries.read(given["self"]), factor=-1.0)
    operands = [given["self"], given["other"]]
    shape = torch.broadcast_tensors(*map(torch.as_tensor, operands))[0].shape
    varying = [entries.varies(operand) for operand in operands]
    first = entries.read(operands[varying.index(True)].expand(shape))

    def constant(operand: Any) -> Tensor:
        numbers = torch.as_tensor(operand, dtype=torch.float64)
        return entries.one_row(numbers.expand(shape or (1,)), first.axis)

    if name == "mul" and not all(varying):
        return scaled(first, factor=constant(operands[varying.index(False)]))
    if name == "div" and not varying[1] and given.get("rounding_mode") is None:
        return first.then(normalize("deviation", constant(operands[1])))
    if name in ("mul", "div"):
        return None
    alpha = float(given["alpha"])
    weights = {"add": (1.0, alpha), "sub": (1.0, -alpha), "rsub": (-alpha, 1.0)}[name]
    if all(varying):
        second = entries.read(operands[1].expand(shape), first.axis)
        return entries.total([(weights[0], first), (weights[1], second)])
    fixed = varying.index(False)
    return scaled(first, weights[1 - fixed], weights[fixed] * constant(operands[fixed]))


def _product(entries: Entries, name: str, given: Arguments) -> Value | None:
    """A product with a constant matrix on either side, perhaps added to another tensor."""
    *added, left, right = (value for value in given.values() if isinstance(value, Tensor))
    on_left = entries.varies(left)
    if on_left == entries.varies(right) or given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
        return None
    right = right[:, None] if right.ndim == 1 else right
    shape = (*left.shape[:-1], right.shape[-1])
    x, weight = (left, right.mT) if on_left else (right.mT, left)
    value = entries.read(x)
    if value.axis == x.ndim - 1 or (weight.ndim == 3 and not (weight == weight[0]).all()):
        return None
    weight = weight[0] if weight.ndim == 3 else weight
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = _parameter(weight)
    if on_left and added and added[0].shape == weight.shape[:1] and not entries.varies(added[0]):
        layer.bias = _parameter(added.pop())
    value = replace(value.then(layer), shape=(*value.shape[:-1], len(weight)))
    if not on_left:  # the result is the layer's, transposed
        if value.axis != x.ndim - 2 or x.shape[-2] != entries.rows or name.endswith("mv"):
            return None
        value = replace(value, axis=x.ndim - 1)
    if added and entries.varies(added[0]):
        return entries.total(
            [(1.0, value), (1.0, entries.read(added[0].expand(shape), value.axis))]
        )
    if added and name != "addmv":
        return scaled(value, shift=entries.one_row(added[0].expand(shape), value.axis))
    return None if added else value


def _convolution(entries: Entries, name: str, given: Arguments) -> Value | None:
    weight, bias, groups = given["weight"], given["bias"], given["groups"]
    if given["transposed"] or weight.ndim > 4 or entries.varies(weight) or entries.varies(bias):
        return None
    kind: Any = nn.Conv1d if weight.ndim == 3 else nn.Conv2d
    axes = weight.ndim - 2
    sizes = [tuple((given[key] * axes)[:axes]) for key in ("stride", "padding", "dilation")]
    channels = (weight.shape[1] * groups, len(weight))
    layer = kind(*channels, tuple(weight.shape[2:]), *sizes, groups, bias=False, device="meta")
    layer.weight, layer.bias = _parameter(weight), None if bias is None else _parameter(bias)
    return _rows_first(entries, given["input"]).through(layer)


def _batch_norm(entries: Entries, name: str, given: Arguments) -> Value | None:
    x, weight, bias = given["input"], given["weight"], given["bias"]
    value = _rows_first(entries, x)
    if given.get("training"):
        if entries.rows > 1:
            raise Unconfirmed(f"{MIXES_ROWS}, through the statistics of a BatchNorm")
        return None
    statistics = {key: given[key] for key in ("running_mean", "running_var")}
    if x.ndim > 4 or any(map(entries.varies, (weight, bias, *statistics.values()))):
        return None
    eps = given["eps" if "eps" in given else "epsilon"]
    kind = nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d
    layer = kind(x.shape[1], eps, affine=weight is not None or bias is not None)
    for key, tensor in statistics.items():
        setattr(layer, key, _plain(tensor))
    for key, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            setattr(layer, key, _parameter(tensor))
    return value.then(layer)


def _average(entries: Entries, name: str, given: Arguments) -> Value | None:
    """A mean or a sum over some axes."""
    x = given["self"]
    axis = entries.read(x).axis
    reduced = sorted(dim % x.ndim for dim in given.get("dim") or range(x.ndim))
    if axis in reduced:
        if entries.rows > 1:
            raise Unconfirmed(f"{MIXES_ROWS}, through a {name} over them")
        return None
    kept = [dim for dim in range(x.ndim) if dim not in reduced]
    value = entries.read(x.permute(*kept, *reduced), kept.index(axis))
    count = math.prod(x.shape[dim] for dim in reduced)
    if (len(value.shape), len(reduced)) != (3, 2):
        value = value.reshaped((x.numel() // entries.rows // count, count, 1))
    value = replace(value.then(nn.AdaptiveAvgPool2d(1)), shape=(value.shape[0], 1, 1))
    value = replace(value, axis=axis) if given.get("keepdim") else value
    return scaled(value, factor=count if name == "sum" else 1)


def _log_softmax(entries: Entries, name: str, given: Arguments) -> Value | None:
    """It has no rule, but as a classifier's last layer it changes no margin."""
    x = given["self"]
    over_classes = x.ndim == 2 and given["dim"] in (1, -1)
    return _rows_first(entries, x).then(nn.LogSoftmax(1)) if over_classes else None


def _parameter(tensor: Tensor) -> nn.Parameter:
    """A copy in double precision, which remembers the memory that it came from."""
    parameter = nn.Parameter(_plain(tensor), requires_grad=False)
    vars(parameter)["origin"] = memory_of(tensor)
    return parameter


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _plain(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float64, device=tensor.device).copy_(tensor)


_OPERATIONS: dict[str, Callable[[Entries, str, Arguments], Value | None]] = {
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "neg"), _arithmetic),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"), _product),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("mean", "sum"), _average),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), _batch_norm),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_log_softmax": _log_softmax,
}
AFFINE = COPIES | _OPERATIONS.keys() - {"_log_softmax"}
