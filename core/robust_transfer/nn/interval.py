"""Interval bound propagation (Gowal et al., 2018), differentiable so that it can train."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Ball, Enclosed, Threat
from robust_transfer.errors import InputError
from robust_transfer.nn.graph import MOVES, RESHAPES, UnknownLayer, chain, unknown_layers
from robust_transfer.nn.layers import CustomLeaf, Normalize, Sum

_AVERAGES = (nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_INCREASING = (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d)


def flat(values: Tensor) -> Tensor:
    """(rows, features), also from (rows,)."""
    return values.flatten(1) if values.ndim > 1 else values[:, None]


@dataclass(frozen=True)
class Box:
    """All values that a layer can take, centre ± radius, and its value at the clean input."""

    clean: Tensor
    centre: Tensor
    radius: Tensor
    ball: Ball | None = None
    """A ball around `clean` that also holds them. It lasts until the first layer with weights."""

    @classmethod
    def between(
        cls, clean: Tensor, lower: Tensor, upper: Tensor, ball: Ball | None = None
    ) -> "Box":
        return cls(clean, (upper + lower) / 2, (upper - lower) / 2, ball)

    @classmethod
    def around(cls, x: Tensor, threat: Threat) -> "Box":
        if not isinstance(threat, Enclosed):
            raise InputError(f"Interval bounds need a box around the set; {threat} has none.")
        ball: Ball | None = threat.ball(x) if hasattr(threat, "ball") else None
        if ball is None or ball.norm > 2:
            return cls.between(x, *threat.enclosure(x))
        # There are rules for l1 and l2 balls. Every other ball up to l2 lies in one of them.
        ball = Ball(1.0 if ball.norm <= 1 else 2.0, ball.radii.to(x).expand_as(x[:1]))
        return cls.between(x, *threat.enclosure(x), ball)

    @classmethod
    def weighted_sum(cls, weights: Tensor, boxes: Sequence["Box"]) -> "Box":
        parts = list(zip(weights, boxes, strict=True))
        return cls(
            torch.stack([w * part.clean for w, part in parts]).sum(0),
            torch.stack([w * part.centre for w, part in parts]).sum(0),
            torch.stack([w.abs() * part.radius for w, part in parts]).sum(0),
        )

    def select(self, rows: Tensor | slice) -> "Box":
        return Box(self.clean[rows], self.centre[rows], self.radius[rows], self.ball)

    @property
    def lower(self) -> Tensor:
        return self.centre - self.radius

    @property
    def upper(self) -> Tensor:
        return self.centre + self.radius

    def smallest(self, directions: Tensor) -> Tensor:
        """The least of each direction (rows, J, k) · value over the box: (rows, J)."""
        centre, radius = flat(self.centre)[..., None], flat(self.radius)[..., None]
        bound = (directions @ centre - directions.abs() @ radius)[..., 0]
        if self.ball is None:
            return bound
        dual = 2 if self.ball.norm == 2 else torch.inf
        reach = torch.linalg.vector_norm(directions * self.ball.radii.flatten(), dual, dim=2)
        return bound.maximum((directions @ flat(self.clean)[..., None])[..., 0] - reach)


def enclose(model: nn.Module, box: Box) -> Box:
    """A box that holds the model's output for every input in the given box."""
    _require_known(model)
    return _through(chain(model), box)


def interval_lower_bounds(model: nn.Module, box: Box, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The clean outputs (rows, K), and lower bounds (rows, J) on directions (rows, J, K) · output.

    The directions are folded into the last linear layer of every branch, which is tighter than
    bounding each output alone.
    """
    _require_known(model)
    return _folded(chain(model), box, directions)


def _require_known(model: nn.Module) -> None:
    if unknown := unknown_layers(model):
        raise UnknownLayer(f"Interval bounds have no rule for the layer {', '.join(unknown)}.")


def _folded(layers: list[nn.Module], box: Box, directions: Tensor) -> tuple[Tensor, Tensor]:
    while layers and isinstance(layers[-1], RESHAPES):
        layers = layers[:-1]
    last = layers[-1] if layers else None
    if isinstance(last, Normalize) and last.deviation.numel() == 1:  # such as a temperature
        mean, deviation = last.mean.view(()), last.deviation.view(())
        outputs, lower = _folded(layers[:-1], box, directions / deviation)
        return (outputs - mean) / deviation, lower - directions.sum(2) * mean / deviation
    if not isinstance(last, nn.Linear | Sum):
        box = _through(layers, box)
        return flat(box.clean), box.smallest(directions)
    box = _through(layers[:-1], box)
    if isinstance(last, Sum):
        clean, bound = [], []
        for weight, branch in zip(last.weights, last.branches, strict=True):
            outputs, lower = _folded(chain(branch), box, weight * directions)
            clean.append(weight * outputs)
            bound.append(lower)
        return torch.stack(clean).sum(0), torch.stack(bound).sum(0)
    if box.clean.ndim != 2:
        box = through_layer(last, box)
        return flat(box.clean), box.smallest(directions)
    lower = box.smallest(directions @ last.weight)
    return last(box.clean), lower if last.bias is None else lower + directions @ last.bias


def _through(layers: list[nn.Module], box: Box) -> Box:
    for layer in layers:
        box = through_layer(layer, box)
    return box


def through_layer(layer: nn.Module, box: Box) -> Box:
    """`enclose` for one layer that is known to be part of the vocabulary."""
    if isinstance(layer, nn.Linear | nn.Conv2d):
        return _weighted(layer, box)
    if isinstance(layer, _INCREASING):
        # The copy protects the clean values of other branches from an in-place ReLU.
        clean = box.clean.clone() if getattr(layer, "inplace", False) else box.clean
        return Box.between(layer(clean), layer(box.lower), layer(box.upper))
    if isinstance(layer, MOVES) or (isinstance(layer, nn.Dropout) and not layer.training):
        ball = box.ball and Ball(box.ball.norm, layer(box.ball.radii))
        return Box(layer(box.clean), layer(box.centre), layer(box.radius), ball)
    if isinstance(layer, Normalize):
        gain = 1 / layer.deviation.abs()
        ball = box.ball and Ball(box.ball.norm, box.ball.radii * gain)
        return Box(layer(box.clean), layer(box.centre), box.radius * gain, ball)
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        return _batch_norm(layer, box)
    if isinstance(layer, nn.Dropout):
        mask = layer(torch.ones_like(box.clean))
        return Box(box.clean * mask, box.centre * mask, box.radius * mask)
    if isinstance(layer, Sum):
        return Box.weighted_sum(layer.weights, [_through(chain(b), box) for b in layer.branches])
    if isinstance(layer, CustomLeaf):
        return Box.between(layer(box.clean), *layer.interval(box.lower, box.upper))
    if isinstance(layer, _AVERAGES):
        return Box(layer(box.clean), layer(box.centre), layer(box.radius).abs())
    raise UnknownLayer(f"Interval bounds have no rule for the layer {type(layer).__name__}.")


def _weighted(layer: nn.Linear | nn.Conv2d, box: Box) -> Box:
    def apply(x: Tensor, weight: Tensor) -> Tensor:
        if isinstance(layer, nn.Linear):
            return nn.functional.linear(x, weight)
        convolved: Tensor = layer._conv_forward(x, weight, None)
        return convolved

    size = layer.weight.abs()
    result = Box(layer(box.clean), layer(box.centre), apply(box.radius, size))
    # Padding that repeats a pixel lets it count twice, which the ball's bound does not allow for.
    if box.ball is None or getattr(layer, "padding_mode", "zeros") != "zeros":
        return result
    if box.ball.norm == 2:
        reach = (apply(box.ball.radii.square(), size.square()) + 1e-30).sqrt()
    elif isinstance(layer, nn.Linear):
        reach = (size * box.ball.radii[..., None, :]).amax(-1)
    else:
        reach = size.amax((1, 2, 3))[:, None, None] * box.ball.radii.max()
    lower = result.lower.maximum(result.clean - reach)
    return Box.between(result.clean, lower, result.upper.minimum(result.clean + reach))


def _batch_norm(layer: nn.BatchNorm1d | nn.BatchNorm2d, box: Box) -> Box:
    """While training, the clean batch supplies the statistics (Shi et al., 2021)."""
    variance = layer.running_var
    if layer.training or variance is None:
        variance = box.clean.var([0, *range(2, box.clean.ndim)], correction=0)
    gain = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
    gain = gain.view(-1, *[1] * (box.clean.ndim - 2))
    clean = layer(box.clean)
    return Box(clean, clean + gain * (box.centre - box.clean), gain.abs() * box.radius)
