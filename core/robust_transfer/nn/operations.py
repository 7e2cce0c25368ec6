"""The layers that do what a call in a `forward` does.

Each rule takes the call's arguments after the first, which is the tensor that depends on the input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.nn.layers import Normalize, Permute, Reshape, Slice

ROWS = 1_000_003
"""Stands for the number of rows while tracing, because `len` must return a real integer."""

Layers = list[nn.Module]


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError("no layer does this")


def _listed(values: Sequence[Any]) -> tuple[Any, ...]:
    """The sizes of `view(1, 2)` or of `view((1, 2))`."""
    return tuple(values[0] if isinstance(values[0], Sequence) else values)


def _normalize(mean: Any = 0.0, deviation: Any = 1.0) -> Layers:
    """In double precision; the tracer then converts it to the model's."""
    mean, deviation = torch.broadcast_tensors(
        *(torch.as_tensor(v, dtype=torch.float64, device="cpu") for v in (mean, deviation))
    )
    layer = Normalize(mean.shape)
    layer.mean, layer.deviation = mean.detach().clone(), deviation.detach().clone()
    return [layer]


def _multiply(other: Any) -> Layers:
    return _normalize(deviation=1 / torch.as_tensor(other, dtype=torch.float64))


def _reshape(*sizes: Any) -> Layers:
    rows, *shape = _listed(sizes)
    _expect(rows in (ROWS, -1) and all(isinstance(size, int) and size < ROWS for size in shape))
    return [Reshape(shape)]


def _unsqueeze(dim: int) -> Layers:
    _expect(dim != 0)
    return [Reshape(add=dim)]


def _permute(*dims: Any) -> Layers:
    _expect(_listed(dims)[0] == 0)
    return [Permute(_listed(dims))]


def _index(index: Any) -> Layers:
    rows, column = index
    _expect(rows == slice(None))
    if column is None:
        return [Reshape(add=1)]
    if isinstance(column, slice):
        _expect(column.step is None)
        return [Slice(column.start, column.stop)]
    _expect(isinstance(column, int))
    return [Slice(column, column + 1 or None), Reshape(drop=1)]


def _mean(dim: Sequence[int], keepdim: bool = False) -> Layers:
    _expect(sorted(dim) in ([2, 3], [-2, -1]))
    return [nn.AdaptiveAvgPool2d(1), *([] if keepdim else [nn.Flatten()])]


def _dropout(p: float = 0.5, training: bool = True, inplace: bool = False) -> Layers:
    _expect(not training or p == 0)
    return []


def _convert(target: Any = None, **options: Any) -> Layers:
    """A move between devices, or to a precision that loses nothing worth allowing for."""
    dtype = options.get("dtype", target if isinstance(target, torch.dtype) else None)
    _expect(dtype in (None, torch.float32, torch.float64) and not isinstance(target, Tensor))
    return []


def _max_pool(
    kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **options: Any
) -> Layers:
    _expect(not options.get("return_indices"))
    return [nn.MaxPool2d(kernel_size, stride or None, padding, dilation, **options)]


def _holding(layer: nn.Linear | nn.Conv2d, weight: Tensor, bias: Tensor | None) -> Layers:
    for name, value in (("weight", weight), ("bias", bias)):
        shared = value is None or isinstance(value, nn.Parameter)
        setattr(layer, name, value if shared else nn.Parameter(torch.detach(value), False))  # type: ignore[arg-type]
    return [layer]


def _linear(weight: Tensor, bias: Tensor | None = None) -> Layers:
    outputs, inputs = weight.shape
    _expect(bias is None or bias.shape == (outputs,))
    return _holding(nn.Linear(inputs, outputs, device="meta"), weight, bias)


def _matmul(other: Tensor) -> Layers:
    return [*_linear(other[None]), Reshape(drop=-1)] if other.ndim == 1 else _linear(other.mT)


def _conv(
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Layers:
    outputs, inputs, height, width = weight.shape
    layer = nn.Conv2d(
        inputs * groups, outputs, (height, width), stride, padding, dilation, groups, device="meta"
    )
    return _holding(layer, weight, bias)


RULES: dict[str, Callable[..., Layers]] = {
    "relu": lambda inplace=False: [nn.ReLU()],
    "tanh": lambda: [nn.Tanh()],
    "sigmoid": lambda: [nn.Sigmoid()],
    "log_softmax": lambda dim, _stacklevel=3, dtype=None: [nn.LogSoftmax(dim)],
    "add": lambda other: _normalize(-other),
    "sub": lambda other: _normalize(other),
    "rsub": lambda other: _normalize(other, -1.0),
    "neg": lambda: _normalize(deviation=-1.0),
    "mul": _multiply,
    "div": lambda other: _normalize(deviation=other),
    "truediv": lambda other: _normalize(deviation=other),
    "linear": _linear,
    "matmul": _matmul,
    "conv2d": _conv,
    "avg_pool2d": lambda *sizes, **options: [nn.AvgPool2d(*sizes, **options)],
    "adaptive_avg_pool2d": lambda output_size: [nn.AdaptiveAvgPool2d(output_size)],
    "max_pool2d": _max_pool,
    "mean": _mean,
    "clone": lambda: [],
}
VIEWS: dict[str, Callable[..., Layers]] = {
    "view": _reshape,
    "reshape": _reshape,
    "flatten": lambda start_dim=0, end_dim=-1: [
        nn.Flatten(start_dim, end_dim) if start_dim else Reshape(())
    ],
    "unflatten": lambda dim, sizes: [nn.Unflatten(dim, tuple(sizes))],
    "squeeze": lambda dim=None: [Reshape(drop=dim)],
    "unsqueeze": _unsqueeze,
    "permute": _permute,
    "getitem": _index,
    "dropout": _dropout,
    "dropout2d": _dropout,
    "to": _convert,
    **{name: lambda: [] for name in ("contiguous", "detach", "float", "double")},
}
"""Rules for calls whose result may share memory with their input."""
