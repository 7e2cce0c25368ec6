"""ONNX's operators in torch.

A function's arguments are the operator's inputs in order, and its attributes by name. Where a later
opset turned an attribute into an input, one argument serves as both.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_FLOATS, _INTEGERS = (1, 11), (6, 7)  # ONNX's codes for 32 and 64 bits


def _numbers(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor) else values


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """A weight on the left is moved to the right, where it is read as a linear layer."""
    return (b.T @ a.T).T if a.ndim == b.ndim == 2 and isinstance(a, nn.Parameter) else a @ b


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **given: float) -> Tensor:
    a, b = a.T if given.get("transA") else a, b.T if given.get("transB") else b
    alpha, beta = given.get("alpha", 1), given.get("beta", 1)
    if alpha == beta == 1 and not isinstance(a, nn.Parameter):
        return functional.linear(a, b.T, c)
    return alpha * _matmul(a, b) + (0 if c is None else beta * c)


def _padded(
    x: Tensor, kernel: Sequence[int], given: dict[str, Any], fill: str = "constant"
) -> tuple[Tensor, list[int], list[int], list[int]]:
    """x with the padding that is not symmetric; and the strides, other padding and dilations."""
    axes, mode = len(kernel), given.get("auto_pad", "NOTSET")
    strides, dilations = (given.get(key) or [1] * axes for key in ("strides", "dilations"))
    pads = given.get("pads") or [0] * 2 * axes
    before, after = pads[:axes], pads[axes:]
    if mode.startswith("SAME"):
        totals = [
            max(0, (side - 1) // stride * stride + (size - 1) * gap + 1 - side)
            for side, size, stride, gap in zip(x.shape[2:], kernel, strides, dilations, strict=True)
        ]
        before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
    if before != after:
        x, before = _pad(x, [0, 0, *before, 0, 0, *after], mode=fill), [0] * axes
    return x, strides, before, dilations


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Any:
    x, *window = _padded(x, weight.shape[2:], given)
    return getattr(functional, f"conv{x.ndim - 2}d")(
        x, weight, bias, *window, given.get("group", 1)
    )


def _max_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **given: Any) -> Any:
    x, *window = _padded(x, kernel_shape, given, "edge")  # a repeated value changes no maximum
    return getattr(functional, f"max_pool{x.ndim - 2}d")(x, kernel_shape, *window, bool(ceil_mode))


def _average_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **given: Any) -> Any:
    pool, counts = getattr(functional, f"avg_pool{x.ndim - 2}d"), given.get("count_include_pad")
    padded, strides, pads, _ = _padded(x, kernel_shape, given)
    settings = (kernel_shape, strides, pads, bool(ceil_mode), bool(counts))
    if padded is x or counts:
        return pool(padded, *settings)
    ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    return pool(padded, *settings) / pool(_padded(ones, kernel_shape, given)[0], *settings)


def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Any:
    pads, axes = _numbers(pads), _numbers(axes) or range(x.ndim)
    by_axis = {axis % x.ndim: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    widths = [width for axis in reversed(range(x.ndim)) for width in by_axis.get(axis, (0, 0))]
    if mode == "constant":
        return functional.pad(x, widths, value=0.0 if value is None else float(value))
    return functional.pad(x, widths[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _batch_norm(x: Tensor, *statistics: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    """Written out, since under vmap torch's own folds the rows into the channels."""
    scale, shift, mean, variance = (each.view(-1, *[1] * (x.ndim - 2)) for each in statistics)
    return (x - mean) * (scale / (variance + epsilon).sqrt()) + shift


def _layer_norm(x: Tensor, *affine: Any, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], *affine, eps=epsilon)  # type: ignore[misc]


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(_numbers(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = _numbers(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends, axes, steps = map(_numbers, (starts, ends, axes, steps))
    for i, axis in enumerate(axes or range(len(starts))):
        kept = range(x.shape[axis])[starts[i] : ends[i] : steps[i] if steps else 1]
        x = _gather(x, torch.tensor(list(kept), dtype=torch.long), axis)
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.chunk(num_outputs, axis) if split is None else x.split(_numbers(split), axis)


def _reduce(function: Any, x: Tensor, axes: Any = None, keepdims: int = 1, **_: int) -> Any:
    return function(x, _numbers(axes) or list(range(x.ndim)), bool(keepdims))


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x.clamp(*(None if end is None else float(end) for end in (min, max)))


def _cast(x: Tensor, to: int, **_: int) -> Tensor:
    if to not in (*_FLOATS, *_INTEGERS):
        raise ValueError("only numbers of 32 and 64 bits are supported")
    return x.long() if to in _INTEGERS else x if x.is_floating_point() else x.float()


def _linear_model(x: Tensor, coefficients: Any, intercepts: Any = (0.0,), **given: Any) -> Tensor:
    weight = torch.tensor(coefficients).view(-1, x.shape[1])
    return x @ weight.to(x.device, x.dtype).T + _like(x, intercepts)


def _like(x: Tensor, values: Any) -> Tensor:
    return torch.tensor(values, dtype=x.dtype, device=x.device)


def _constant_of_shape(shape: Tensor, value: Any = (0.0,)) -> Tensor:
    return torch.full(shape.tolist(), value[0])


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: _max_pool(x, list(x.shape[2:])),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    # Arithmetic
    "Add": operator.add,
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Equal": torch.eq,
    "Where": torch.where,
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    **{name: getattr(torch, name.lower()) for name in ("Neg", "Abs", "Pow", "Sqrt", "Exp", "Log")},
    # Activations
    **{name: getattr(torch, name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "Selu", "Erf")},
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.relu() - slope * (-x).relu(),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Gelu": functional.gelu,
    "TwiceGelu": lambda x: 2 * functional.gelu(x),  # not ONNX's own, but what exports spell out
    "Swish": lambda x, alpha=1.0: functional.silu(alpha * x) / alpha,
    "Softplus": functional.softplus,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Clip": _clip,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    # Shapes
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": _cast,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Reshape": _reshape,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_numbers(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    # What skl2onnx makes of scikit-learn's scalers and linear models
    "Scaler": lambda x, offset, scale: (x - _like(x, offset)) * _like(x, scale),
    "ArrayFeatureExtractor": lambda x, indices: x[..., indices.flatten()],
    "LinearClassifier": lambda *inputs, **given: (None, _linear_model(*inputs, **given)),
    "LinearRegressor": _linear_model,
}
