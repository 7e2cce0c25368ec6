"""The checks for a layer rule: every bound that it gives, against many points."""

import json

import torch
from torch import Tensor, nn

from robust_transfer.conformance.verdicts import NotTried, expect
from robust_transfer.nn import Box, ElementwiseRule, LayerRule
from robust_transfer.nn.box import flat
from robust_transfer.nn.relaxations import back, dot
from robust_transfer.registry import Registry

ROWS, POINTS = 6, 60
ROUNDING = 1e-7


@torch.no_grad()
def check_layer(rule: LayerRule, registry: Registry) -> str:
    layer = _example(rule)
    x = torch.randn(ROWS, *rule.example_shape, dtype=torch.float64)
    outputs = layer(x.clone())
    expect(rule.accepts(layer), "it does not accept its own example")
    expect(
        torch.allclose(layer(x[:1].clone()), outputs[:1]),
        "a row's output must depend neither on chance nor on the rest of its batch",
    )
    loaded = rule.build(json.loads(json.dumps(rule.settings(layer)))).double().eval()
    loaded.load_state_dict(layer.state_dict())
    expect(
        torch.equal(loaded(x.clone()), outputs), "`arguments` must name all the layer's settings"
    )
    for size in (0.0, 0.01, 0.5, 4.0):
        for centre in (x, 4 * x):
            _check_box(rule, layer, Box(centre, centre, size * torch.rand_like(x)))
    if isinstance(rule, ElementwiseRule):
        _check_curve(rule, layer)
    given = {"linear bounds": rule.has_relaxation, "Lipschitz": rule.has_lipschitz(layer)}
    return ", ".join(["storage", "intervals", *(name for name, has in given.items() if has)])


def _example(rule: LayerRule) -> nn.Module:
    """With random weights, since a fresh layer's are often too simple to show a mistake."""
    try:
        layer = (
            rule.module(**rule.example_settings)
            if rule.module
            else rule.build(rule.example_settings)
        )
    except (TypeError, KeyError) as error:
        raise NotTried(f"it needs arguments ({error}); `example_settings` can give them") from error
    for weight in layer.parameters():
        weight.add_(torch.randn_like(weight))
    return layer.double().eval()


def _check_box(rule: LayerRule, layer: nn.Module, box: Box) -> None:
    shifts = 2 * torch.rand(POINTS, *box.clean.shape, dtype=torch.float64) - 1
    shifts[::2].sign_()
    points = box.centre + shifts * box.radius
    values, clean = (
        torch.stack([layer(point.clone()) for point in points]),
        layer(box.clean.clone()),
    )
    after = rule.interval(layer, box)
    expect(torch.allclose(after.clean, clean), "`interval` must give the clean output as `clean`")
    inside = (after.lower - ROUNDING <= values) & (values <= after.upper + ROUNDING)
    expect(inside.all(), "the layer leaves the interval that the rule gives")
    moves, changes = _by_row(points - box.clean), _by_row(values - clean)
    if rule.has_relaxation:
        units = torch.eye(changes.shape[2], dtype=torch.float64)
        directions = torch.cat([units, -units]).expand(ROWS, -1, -1)
        shaped = directions.reshape(*directions.shape[:2], *clean.shape[1:])
        slopes, offset = back(rule.relax(layer, box), shaped, {})
        holds = (
            dot(slopes, move) + offset <= dot(directions, change) + ROUNDING
            for move, change in zip(moves, changes, strict=True)
        )
        expect(all(part.all() for part in holds), "the layer crosses its linear bounds")
    if (constant := rule.lipschitz(layer, box.clean.shape[1:])) is not None:
        stretched = changes.norm(dim=2) > constant * moves.norm(dim=2) + ROUNDING
        expect(not stretched.any(), "the layer stretches a distance beyond its Lipschitz constant")


def _by_row(values: Tensor) -> Tensor:
    return torch.stack([flat(part) for part in values])


def _check_curve(rule: ElementwiseRule, layer: nn.Module) -> None:
    """Differences on a fine grid, which find a slightly wrong constant where points do not."""
    if layer.state_dict():
        return  # its weights may need inputs of one shape
    curve, step = rule.curve(layer), 1e-3
    z = torch.arange(-15_000, 15_000, dtype=torch.float64) * step
    slopes = layer(z[None].clone())[0].diff() / step
    steepest = float(slopes.abs().max())
    expect(steepest <= curve.slope + ROUNDING, f"its slope reaches {steepest:.4g}, above `slope`")
    smooth = torch.ones_like(z[1:-1], dtype=torch.bool)
    for point in curve.breaks or ():
        smooth &= (z[1:-1] - point).abs() > 1.01 * step
    sharpest = float((slopes.diff() / step)[smooth].abs().max())
    expect(
        sharpest <= curve.curvature + 1e-5,
        f"its curvature reaches {sharpest:.4g}: raise `curvature`, or list the kink in `breaks`",
    )
    turns = z[1:-1][smooth & (slopes[1:] * slopes[:-1] < -1e-18)]
    if curve.breaks is not None and len(turns):
        expect(False, f"it turns near {float(turns[0]):.3f}, which `breaks` must list")
