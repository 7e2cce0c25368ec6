"""Norm balls cut by a box. Vectors are (..., d); `room` is how far each entry may grow in size."""

import torch
from torch import Tensor

from robust_transfer.nn.devices import doubled


def unit(vectors: Tensor) -> Tensor:
    """Scale to Euclidean length 1, even from 1e-20. A zero vector stays zero."""
    tiny = torch.finfo(vectors.dtype).tiny
    vectors = vectors / vectors.abs().amax(dim=-1, keepdim=True).clamp_min(tiny)
    length: Tensor = vectors.norm(dim=-1, keepdim=True)
    return vectors / length.clamp_min(tiny)


def l2_stretch(size: Tensor, room: Tensor, radius: float) -> Tensor:
    """The largest t, (..., 1), with ‖min(t · size, room)‖₂ ≤ radius; infinite if the box fits.

    The squared length is concave and piecewise linear in t², so Newton's method from zero never
    overshoots and ends on the exact answer.
    """
    squares, caps = size.square(), room.square()
    stretch = torch.zeros_like(size[..., :1])
    for _ in range(100 if size.is_cpu else 16):  # a test for convergence would stall a GPU
        full = (stretch * squares >= caps) | (squares == 0)
        spent = caps.where(full & (squares > 0), 0.0).sum(dim=-1, keepdim=True)
        slope = squares.where(~full, 0.0).sum(dim=-1, keepdim=True)
        further = ((radius**2 - spent) / slope).where(slope > 0, torch.inf).maximum(stretch)
        if size.is_cpu and torch.equal(further, stretch):
            break
        stretch = further
    return stretch.sqrt()


def l2_project(size: Tensor, room: Tensor, radius: float) -> Tensor:
    return (l2_stretch(size, room, radius).clamp(max=1) * size).minimum(room)


def l2_furthest(weights: Tensor, room: Tensor, radius: float) -> Tensor:
    """The sizes within the ball and the box that maximise weights · sizes."""
    weights = unit(weights)
    return (l2_stretch(weights, room, radius) * weights).minimum(room).where(weights > 0, 0.0)


def l2_support(weights: Tensor, room: Tensor, radius: float) -> Tensor:
    """The largest weights · sizes, as the Lagrange dual: valid even if the search stopped early."""
    stretch = l2_stretch(weights.detach(), room, radius)
    sizes = (stretch * weights.detach()).minimum(room).where(weights > 0, 0.0)
    unspent = radius**2 - sizes.square().sum(dim=-1)
    return (weights * sizes).sum(dim=-1) + (unspent / (2 * stretch[..., 0])).nan_to_num(
        0.0, 0.0, 0.0
    )


def l1_project(size: Tensor, room: Tensor, radius: float) -> Tensor:
    """clamp(size − shift, 0, room) for the least shift ≥ 0 that brings the sum within the radius.

    As the shift falls from the largest size, the sum grows piecewise linearly: an entry joins in
    at its size, and stops at its size less its room.
    """
    exact, room = doubled(size), doubled(room).expand_as(size)
    knots, order = torch.cat([exact, (exact - room).clamp_min(0)], dim=-1).sort(-1, descending=True)
    slopes = torch.where(order < size.shape[-1], 1.0, -1.0).double().cumsum(dim=-1)
    totals = (slopes[..., :-1] * -knots.diff(dim=-1)).cumsum(dim=-1)
    totals = torch.cat([torch.zeros_like(totals[..., :1]), totals], dim=-1)
    last = (totals <= radius).sum(dim=-1, keepdim=True) - 1
    shift = knots.gather(-1, last) - (radius - totals.gather(-1, last)) / slopes.gather(-1, last)
    shift = shift.where(totals[..., -1:] > radius, 0.0)
    return (exact - shift).clamp_min(0).minimum(room).to(size.dtype).to(size.device)


def l1_furthest(weights: Tensor, room: Tensor, radius: float) -> Tensor:
    """Spend the budget on the largest weights first, each up to its room."""
    order = weights.argsort(dim=-1, descending=True)
    caps = doubled(room.expand_as(weights).gather(-1, order).clamp(max=radius))
    sizes = (radius - (caps.cumsum(dim=-1) - caps)).clamp_min(0).minimum(caps).to(weights.dtype)
    return (
        torch.zeros_like(weights).scatter(-1, order, sizes.to(order.device)).where(weights > 0, 0.0)
    )
