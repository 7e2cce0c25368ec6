"""The inputs of the margin bound, for the best of a fixed list of classes of linear models.

A class is a ball of weights around zero or around something that was transferred, on features
that owe nothing to the training rows. A positive multiple of the model's weights predicts as the
model does, so the largest multiple in the ball stands for it. How the model was trained, tuned
or normalised therefore plays no part.
"""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.independence import fixed_body, repeated_rows
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity, Unavailable
from robust_transfer.nn import chain, is_affine
from robust_transfer.nn.enclosed_rows import BallImage, affine_weights, head_weights
from robust_transfer.nn.gaussian_prior import source_heads
from robust_transfer.theory.linear_complexity import margin_bound, robust_linear_complexity

# Fixed before any data are seen. The guarantee pays for every entry, used or not.
BIAS_FEATURES = (1 / 8, 1.0, 8.0)
"""Sizes of the constant feature that carries the bias."""
WEIGHT_RADII = tuple(2 ** (-step / 2) for step in range(14))
"""Radii of the ball around a centre of length 1."""
MARGIN_SCALES = 2 ** (torch.arange(-20, 21, dtype=torch.float64) / 2)

ROUNDING = 1e-3
"""The ramp starts at this share of its width, to allow for single precision."""


def _frame(evidence: Evidence) -> tuple[nn.Module, Tensor, list[Tensor]]:
    """A fixed feature map, then the model's weights and the transferred ones on its features."""
    if (body := fixed_body(evidence)) is not None:
        heads = source_heads(evidence.transferred, 1)
        centres = [] if heads is None else [heads.mean(0)[0]]
        return body, head_weights(chain(evidence.model)[-1])[0], centres
    return (
        nn.Flatten(),
        affine_weights(evidence.model, evidence.train.shape)[0],
        _mixtures(evidence),
    )


def _mixtures(evidence: Evidence) -> list[Tensor]:
    """Σ β_j f_j over the auxiliary models, for each β that was settled without the target."""
    functions, facts = getattr(evidence.transferred, "functions", ()), evidence.outline.facts
    if not functions or not all(map(is_affine, functions)):
        return []
    each = torch.cat([affine_weights(function, evidence.train.shape) for function in functions])
    if facts.get("beta_chosen_by") == "fixed" and "beta" in facts:
        return [each.new_tensor(facts["beta"]) @ each]
    return [*each, each.mean(0)] if len(each) > 1 else [*each]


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


def _candidates(evidence: Evidence) -> Iterator[dict[str, float]]:
    train = evidence.train
    body, weights, transferred = _frame(evidence)
    ball = BallImage.through(body, train.shape, evidence.plan.threat)
    if ball is None or train.kind != "binary" or not is_affine(evidence.model):
        raise Unavailable("it needs two classes, a linear model and a threat within a norm ball")
    exact = copy.deepcopy(body).cpu().double().eval()
    outputs, squares = [], 0.0
    for rows in torch.arange(len(train)).split(evidence.plan.batch_size):
        features = exact(train.inputs(rows).double())
        outputs.append(features @ weights[:-1] + weights[-1])
        squares += float(features.square().sum())
    # The domain is ignored: cutting the ball to it would give each row a threat of its own.
    margins = (2 * train.y - 1) * torch.cat(outputs) - ball.reach(weights[:-1])
    margins[repeated_rows(train, evidence.sources)] = 0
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
def _best_class(known: Quantities) -> dict[str, float]:
    evidence = known.evidence

    def promise(candidate: dict[str, float]) -> float:
        return margin_bound(
            ramp_risk=candidate["ramp_risk"],
            complexity=candidate["complexity"],
            margin_scale=candidate["scale"],
            samples=len(evidence.train),
            delta=evidence.outline.delta,
            choices=int(candidate["choices"]),
        ).total

    return min(_candidates(evidence), key=promise)


def _part(name: str, known: Quantities) -> Quantity:
    best = known.shared(_best_class)
    if name not in ("ramp_risk", "complexity"):
        return Quantity(best[name], "exact")
    centre = "transferred weights of length 1" if best["centred"] else "zero"
    note = f"weights within {best['weight_radius']:.3g} of {centre}"
    return Quantity(best[name], "upper_bound", rows="train", note=note)


_NAMES = ("ramp_risk", "complexity", "scale", "choices")
PROVIDERS: dict[str, Provider] = {
    "margin/linear": lambda known: Quantity(float(is_affine(known.evidence.model)), "exact"),
    **{f"margin/{name}": partial(_part, name) for name in _NAMES},
}
