"""Testing what a loss, a regularizer or an attack declares about itself, before relying on it.

A subclass inherits its parent's declarations, though it may compute something else. So a declared
formula counts only if it gives the plugin's own values on a wide range of inputs.
"""

import torch
from torch import Tensor

from robust_transfer.contracts import (
    Attack,
    Continuable,
    ElasticNetPenalty,
    ExactOnLinear,
    HasFormula,
    Loss,
    LossConstants,
    LossFormula,
    Regularizer,
    Scoring,
    TaskKind,
)
from robust_transfer.solvers import losses


def confirmed_formula(loss: Loss, kind: TaskKind, outputs: int = 1) -> LossFormula | None:
    """The loss's declared formula, if `value` agrees with it and the convex solver knows it."""
    formula = loss.formula(kind) if isinstance(loss, HasFormula) else None
    if formula is None or not losses.supports(formula.name, kind):
        return None
    if formula.name in losses.TWO_SIDED:
        scores = _probes(1, 1e12)
        residuals = scores - float(kind != "regression")
        adverse = torch.cat([residuals, -residuals], dim=1)
    else:
        scores = _probes(max(outputs - 1, 1), 500)  # exp(500) is still a finite double
        adverse = float("hinge" in formula.name) - scores
    expected = losses.exact(formula.name, formula.threshold, adverse)
    return formula if _same(loss.value(scores, kind), expected) else None


def confirmed_constants(
    loss: Loss, reach: float, kind: TaskKind, outputs: int = 1
) -> LossConstants:
    """The loss's constants, less those that its own values refute along a line of outputs."""
    claims, scoring = loss.constants(reach, kind, outputs), Scoring(kind, loss)
    line = min(reach, 500) * torch.linspace(-1, 1, 801, dtype=torch.float64) ** 3
    direction = line.new_ones(1)
    if kind == "multiclass":  # the first class leads every rival by `line`
        direction = line.new_tensor([1.0] + [-1.0] * max(outputs - 1, 1)) / 2
    y = torch.full((len(line),), int(kind == "binary"))
    values = scoring.losses(line[:, None] * direction, y).double()
    # Each test allows for values that were rounded to single precision.
    steps, noise = line.diff() * direction.norm(), 1e-6 * (1 + values.abs())
    slopes, blur = values.diff() / steps, (noise[1:] + noise[:-1]) / steps
    bends, spans = slopes.diff(), (steps[1:] + steps[:-1]) / 2
    doubt = blur[1:] + blur[:-1]

    def unless_above(claim: float | None, seen: Tensor) -> float | None:
        return None if claim is not None and (seen > claim).any() else claim

    return LossConstants(
        unless_above(claims.lipschitz, slopes.abs() - blur),
        unless_above(claims.smoothness, (bends.abs() - doubt) / spans),
        unless_above(claims.bound, values - noise),
        claims.convex and not (bends < -doubt).any(),
        claims.decreasing and not scoring.two_sided,
    )


def confirmed_l1_ratio(regularizer: Regularizer, size: int) -> float | None:
    """Its declared `l1_ratio`, if `value` is that elastic net on vectors of this size."""
    if not (isinstance(regularizer, ElasticNetPenalty) and 0 <= regularizer.l1_ratio <= 1):
        return None
    ratio, count = regularizer.l1_ratio, max(3, min(25, 2**21 // max(size, 1)))
    scales = torch.logspace(-4, 8, count, dtype=torch.float64)
    weights = scales[:, None] * torch.arange(1, count * size + 1).view(count, size).sin()
    expected = ((1 - ratio) * weights.square() + ratio * weights.abs()).sum(dim=1)
    return ratio if _same(regularizer.value(weights), expected) else None


def confirmed_convexity(regularizer: Regularizer) -> float:
    """Its `strong_convexity`, or 0 if `value` bends less than that between some pair of points."""
    w, v = _pairs()
    ends = (regularizer.value(w) + regularizer.value(v)) / 2
    least = regularizer.strong_convexity / 8 * (w - v).square().sum(dim=1)
    holds = (ends - regularizer.value((w + v) / 2) >= least - 1e-6 * ends.abs()).all()
    return regularizer.strong_convexity if holds else 0.0


def inherits_a_wrong_proximal(regularizer: Regularizer) -> bool:
    """Whether a subclass has replaced `value`, and its parent's `proximal` no longer fits."""
    if _describes(regularizer, "proximal", "value"):
        return False
    w, v = _pairs()
    best = regularizer.proximal(w, 0.3)
    at_best, nearby = (
        0.3 * regularizer.value(p) + (p - w).square().sum(dim=1) / 2
        for p in (best, best + 1e-3 * v)
    )
    return bool((at_best > nearby + 1e-7 * nearby.abs()).any())


def continuation_of(attack: Attack) -> Attack | None:
    """The short attack that carries on this one's search, if it offers one."""
    able = isinstance(attack, Continuable) and _describes(attack, "continuation", "perturb")
    return attack.continuation() if able else None  # type: ignore[attr-defined]


def is_exact_on_linear(attack: Attack) -> bool:
    """Whether the attack declares that it finds a linear model's true worst case."""
    declared = isinstance(attack, ExactOnLinear) and attack.exact_on_linear
    return declared and _describes(attack, "exact_on_linear", "perturb")


def _describes(plugin: object, declaration: str, method: str) -> bool:
    """False if a subclass has replaced the method since the declaration was made."""
    for owner in (plugin, *type(plugin).__mro__):
        if names := {declaration, method} & set(getattr(owner, "__dict__", ())):
            return declaration in names
    return False


def _probes(columns: int, largest: float) -> Tensor:
    """Scores (rows, columns) of both signs and every size, and closely spaced around zero."""
    sizes = largest ** torch.linspace(-1, 1, 100, dtype=torch.float64)
    line = torch.cat([-sizes, torch.arange(-320, 321) / 32, sizes]).sort().values[:, None]
    if columns == 1:
        return line
    line = line[:: 1 + columns // 100]
    mixed = torch.arange(len(line) * columns).view(-1, columns).sin()
    return torch.cat([line.expand(-1, columns), line * mixed, line + mixed])


def _pairs() -> tuple[Tensor, Tensor]:
    """Two batches of weights (200, 4), from small to large."""
    sizes = torch.logspace(-2, 3, 200, dtype=torch.float64)[:, None]
    first, second = sizes * torch.arange(1600).square().view(2, 200, 4).sin()
    return first, second


def _same(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and found.double().allclose(expected, 1e-6, 1e-7)
