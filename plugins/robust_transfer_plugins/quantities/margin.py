"""The inputs of the margin bound, for the best of a fixed list of classes of linear models.

A class is a ball of weights around zero or around something that was transferred, on features
that owe nothing to the training rows. A positive multiple of the model's weights predicts as the
model does, so the largest multiple in the ball stands for it. How the model was trained, tuned
or normalised therefore plays no part.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Quantity, RunView, Unavailable
from robust_transfer.nn import is_affine
from robust_transfer.nn.enclosed_rows import BallImage, affine_weights
from robust_transfer.nn.gaussian_prior import source_heads
from robust_transfer.nn.rounding import require_fine_inputs
from robust_transfer.theory.linear_complexity import margin_bound, robust_linear_complexity
from robust_transfer_plugins.quantities.anatomy import BATCH_ROWS
from robust_transfer_plugins.quantities.table import Provider, Table

# Fixed before any data are seen. The guarantee pays for every entry, used or not.
BIAS_FEATURES = (1 / 8, 1.0, 8.0)
"""Sizes of the constant feature that carries the bias."""
WEIGHT_RADII = tuple(2 ** (-step / 2) for step in range(14))
"""Radii of the ball around a centre of length 1."""
MARGIN_SCALES = 2 ** (torch.arange(-20, 21, dtype=torch.float64) / 2)

ROUNDING = 1e-3
"""The ramp starts at this share of its width, to allow for single precision."""


def _is_fixed_head(run: RunView) -> bool:
    with suppress(Unavailable):
        return bool(run.get("fixed/representation").value)
    return False


def _frame(run: RunView) -> tuple[nn.Module, Tensor, list[Tensor]]:
    """A fixed feature map, then the model's weights and the transferred ones on its features."""
    sources, shape = run.source_parts, run.outline.shape
    beta_is_fixed = run.outline.facts.get("beta_chosen_by") == "fixed"
    if (sources.heads or not sources.auxiliary) and _is_fixed_head(run):
        parts, heads = run.model_parts, source_heads(sources, 1)
        assert parts.head is not None
        centres = [] if heads is None else [heads.mean(0)]
        centres += [parts.centre] if parts.centre is not None and beta_is_fixed else []
        weights, *centres = (each[0].cpu().double() for each in (parts.head, *centres))
        return parts.features.cpu(), weights, centres
    centres = []
    if sources.auxiliary and all(map(is_affine, sources.auxiliary)):
        each = torch.cat([affine_weights(function, shape) for function in sources.auxiliary])
        centres = [*each, each.mean(0)] if len(each) > 1 else [*each]
        if beta_is_fixed and "beta" in run.outline.facts:
            centres = [each.new_tensor(run.outline.facts["beta"]) @ each]
    return nn.Flatten(), affine_weights(run.model, shape)[0], centres


def _multiples(weights: Tensor, centre: Tensor) -> Iterator[tuple[float, float]]:
    """Each radius, with the largest multiple of the unit weights that lies within it."""
    if not centre.any():
        yield 1.0, 1.0
        return
    cosine = float(weights @ centre)
    for radius in WEIGHT_RADII:
        room = radius**2 - (1 - cosine**2) - 1e-12
        if room >= 0 and cosine + math.sqrt(room) > 0:
            yield radius, cosine + math.sqrt(room)


def _unit(weights: Tensor, bias_feature: float) -> Tensor:
    scaled = torch.cat([weights[:-1], weights[-1:] / bias_feature])
    return scaled / scaled.norm() if scaled.any() else scaled


def _ramp_risks(margins: Tensor) -> Callable[[Tensor], Tensor]:
    """The mean of clip(1 + ROUNDING − margin / width, 0, 1) for many widths, from one sort."""
    ordered = margins.sort().values
    sums = nn.functional.pad(ordered.clamp_min(0).cumsum(0), (1, 0))

    def risks(widths: Tensor) -> Tensor:
        start, end = (torch.searchsorted(ordered, widths * at) for at in (ROUNDING, 1 + ROUNDING))
        sloped = (1 + ROUNDING) * (end - start).double() - (sums[end] - sums[start]) / widths
        return ((start + sloped) / len(ordered)).clamp(0, 1)

    return risks


def _candidates(run: RunView) -> Iterator[dict[str, float]]:
    train, ball = run.train, None
    if train.kind == "binary" and is_affine(run.model):
        body, weights, transferred = _frame(run)
        ball = BallImage.through(body, train.shape, run.outline.setup.threat)
    if ball is None:
        raise Unavailable("it needs two classes, a linear model and a threat within a norm ball")
    require_fine_inputs(run.outline.setup.threat, train)
    exact = copy.deepcopy(body).double().eval()
    outputs, squares = [], 0.0
    for rows in torch.arange(len(train)).split(BATCH_ROWS):
        features = exact(train.inputs(rows).double())
        outputs.append(features @ weights[:-1] + weights[-1])
        squares += float(features.square().sum())
    # The domain is ignored: cutting the ball to it would give each row a threat of its own.
    margins = (2 * train.y - 1) * torch.cat(outputs) - ball.reach(weights[:-1])
    margins[run.seen_before()] = 0
    centres = [torch.zeros_like(weights), *(centre for centre in transferred if centre.any())]
    attack_radius, ramp_risks = ball.radius, _ramp_risks(margins)

    for (index, centre), bias in product(enumerate(centres), BIAS_FEATURES):
        length = math.hypot(float(weights[:-1].norm()), float(weights[-1]) / bias) or 1.0
        centre, size = _unit(centre, bias), math.sqrt(squares / len(train) + bias**2)
        # Each centre has an equal share of delta, and spreads it over its own grid.
        grid = len(BIAS_FEATURES) * len(MARGIN_SCALES) * (len(WEIGHT_RADII) if index else 1)
        for radius, multiple in _multiples(_unit(weights, bias), centre):
            complexity = robust_linear_complexity(
                weight_radius=radius,
                input_rms_norm=size,
                samples=len(train),
                dimension=len(weights),
                radius=attack_radius,
                order=2,
                centre_dual_norm=float(ball.reach(centre[:-1])) / (attack_radius or 1.0),
            ).total
            ramps = ramp_risks(MARGIN_SCALES * length / multiple)
            best = (ramps + 2 * complexity / MARGIN_SCALES).argmin()
            yield {
                "ramp_risk": float(ramps[best]),
                "complexity": complexity,
                "scale": float(MARGIN_SCALES[best]),
                "choices": len(centres) * grid,
                "weight_radius": radius,
                "centred": float(index > 0),
            }


@torch.no_grad()
def _best_class(run: RunView) -> dict[str, float]:

    def promise(candidate: dict[str, float]) -> float:
        return margin_bound(
            ramp_risk=candidate["ramp_risk"],
            complexity=candidate["complexity"],
            margin_scale=candidate["scale"],
            samples=len(run.train),
            delta=run.outline.delta,
            choices=int(candidate["choices"]),
        ).total

    return min(_candidates(run), key=promise)


def _part(name: str, run: RunView) -> Quantity:
    best = run.shared(_best_class)
    if name not in ("ramp_risk", "complexity"):
        return Quantity(best[name], "exact")
    centre = "transferred weights of length 1" if best["centred"] else "zero"
    note = f"weights within {best['weight_radius']:.3g} of {centre}"
    return Quantity(best[name], "upper_bound", rows="train", note=note)


_NAMES = ("ramp_risk", "complexity", "scale", "choices")
_PROVIDERS: dict[str, Provider] = {
    "margin/linear": lambda run: Quantity(float(is_affine(run.model)), "exact"),
    **{f"margin/{name}": partial(_part, name) for name in _NAMES},
}


class MarginClass(Table):
    """The inputs of the margin bound, for the class of linear models that makes it tightest."""

    providers = _PROVIDERS


QUANTITIES = dict.fromkeys(_PROVIDERS, MarginClass)
