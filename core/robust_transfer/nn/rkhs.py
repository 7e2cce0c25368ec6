"""Certificates for a kernel expansion f = ⟨w, φ(x)⟩, from the RKHS norm ‖w‖.

With R the remainder of φ's tangent at x, f(x + δ) ≥ f(x) + ∇f(x) · δ − ‖w‖ ‖R(δ)‖. The linear term
is bounded over the threat, and the kernel gives ‖R‖, which is of second order in δ.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from robust_transfer.nn.cost import chunks
from robust_transfer.nn.graph import chain, is_affine
from robust_transfer.nn.interval import Box, enclose
from robust_transfer.nn.kernels import GaussianKernel, Power
from robust_transfer.nn.layers import Sum
from robust_transfer.nn.lipschitz import peel, reach_of
from robust_transfer.nn.norms import layers_without_constant
from robust_transfer.nn.relaxations import dot

_GRAM_VALUES = 2**22


def ends_in_kernel(model: nn.Module) -> bool:
    """Whether the model is layers with Lipschitz constants, a kernel, and then affine layers."""
    layers = chain(model)
    while layers and not isinstance(layers[-1], Sum) and is_affine(layers[-1]):
        layers = layers[:-1]
    size = _kernel_size(layers)
    return bool(size) and not layers_without_constant(nn.Sequential(*layers[:-size]))


def _kernel_size(layers: Sequence[nn.Module]) -> int:
    """How many of the last layers make up a kernel."""
    kinds = [type(layer) for layer in layers[-2:]]
    return 1 if kinds[-1:] == [GaussianKernel] else 2 if kinds == [nn.Linear, Power] else 0


def rkhs_lower_bounds(model: nn.Module, box: Box, directions: Tensor) -> Tensor:
    """Lower bounds (rows, J) on directions (rows, J, K) · output, if `ends_in_kernel(model)`."""
    layers, weights, offset = peel(model, box.clean, directions)
    size = _kernel_size(layers)
    before, first, last = layers[:-size], layers[-size], layers[-1]
    x, reach = reach_of(before, box)
    if x.ndim != 2:
        return torch.full_like(offset, -torch.inf)
    inputs, clean = (
        enclose(nn.Sequential(*before), box),
        dot(weights, nn.Sequential(*layers[-size:])(x)),
    )
    if isinstance(last, GaussianKernel):
        slopes, bend, fall = _gaussian(last, x, reach, weights)
    else:
        assert isinstance(first, nn.Linear) and isinstance(last, Power)
        slopes, bend = _polynomial(first, last.degree, x, reach, weights)
        fall = torch.full_like(bend, torch.inf)
    linear = (inputs.smallest(slopes) - dot(slopes, x)).maximum(
        -slopes.norm(dim=2) * reach[:, None]
    )
    return offset + clean + (linear - bend).maximum(-fall)


def _gaussian(
    kernel: GaussianKernel, x: Tensor, reach: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients, ‖w‖ ‖R‖, and ‖w‖ ‖φ(x + δ) − φ(x)‖. Both norms grow with ‖δ‖."""
    pulls, t = weights * kernel(x)[:, None], (reach[:, None] / kernel.bandwidth) ** 2
    slopes = (
        pulls @ kernel.centres - pulls.sum(2, keepdim=True) * x[:, None]
    ) / kernel.bandwidth**2
    norm, distance = (
        _norm(weights, lambda part: kernel(kernel.centres[part])),
        -2 * (-t / 2).expm1(),
    )
    return slopes, norm * ((1 + t) * distance - t).relu().sqrt(), norm * distance.sqrt()


def _polynomial(
    layer: nn.Linear, degree: int, x: Tensor, reach: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients, and ‖w‖ ‖R‖ for φ(x) = (x, s) ⊗ … ⊗ (x, s)."""
    slopes = (weights * degree * layer(x)[:, None] ** (degree - 1)) @ layer.weight
    bias = torch.zeros_like(layer.weight[:, 0]) if layer.bias is None else layer.bias
    # Any s > 0 is valid. This one gives the constant as much weight as the other features.
    s = (bias.norm() / layer.weight.norm()).nan_to_num(1.0, 1.0).clamp_min(1e-12)
    centres = torch.cat([layer.weight, bias[:, None] / s], dim=1)
    length = (x.square().sum(dim=1) + s**2).sqrt()
    rest = (length + reach) ** degree - length ** (degree - 1) * (length + degree * reach)
    norm = _norm(weights, lambda part: (centres[part] @ centres.T) ** degree)
    return slopes, norm * rest.relu()[:, None]


def _norm(weights: Tensor, gram: Callable[[slice], Tensor]) -> Tensor:
    """√(αᵀKα) for each α in `weights` (rows, J, centres), from some rows of K at a time."""
    count = weights.shape[2]
    squares = torch.zeros_like(weights[..., 0])
    for part in chunks(count, count, _GRAM_VALUES):
        squares += ((weights[..., part] @ gram(part)) * weights).sum(dim=2)
    return squares.relu().sqrt()
