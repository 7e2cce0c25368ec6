"""The augmented Lagrangian of a problem: its value, gradient, Hessian and dual bound.

Every corner of the objective is a maximum over some multiplier. Charging each multiplier for its
distance from an anchor makes the objective smooth, and moving the anchors to the maximisers makes
the smooth minimum converge to the true one. Any multipliers give a lower bound on the minimum.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from robust_transfer.solvers import losses
from robust_transfer.solvers.problem import Problem


@dataclass(frozen=True, eq=False)
class Multipliers:
    """One tensor for each kind of corner. It also holds how soft each kind is."""

    region: Tensor
    loss: Tensor
    lasso: Tensor
    limit: Tensor

    replicated: ClassVar[bool] = True

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.region, self.loss, self.lasso, self.limit


@dataclass(frozen=True, eq=False)
class Point:
    """The smooth objective at some v."""

    v: Tensor
    value: Tensor
    gradient: Tensor
    slack: Tensor
    """What the multipliers were charged."""
    multipliers: Multipliers
    slopes: Tensor
    """Of each row's loss in its scores."""
    intercept: Tensor
    tilt: Tensor
    """intercept + tilt · v' is below the unpenalised objective at every feasible v'."""

    replicated: ClassVar[bool] = True


def blank(problem: Problem, v: Tensor) -> Multipliers:
    index = problem.sides[1]
    slots = losses.slots(problem.loss, index.shape[2])
    return Multipliers(
        problem.region.blank(problem.at_centres(v)[0], index),
        v.new_full((*index.shape[:2], slots), 1 / max(slots, 1)),
        torch.zeros_like(v),
        torch.zeros_like(v),
    )


def natural_softness(problem: Problem) -> Multipliers:
    """The softness at which each corner bends about as much as the data do."""
    region, ones = problem.region, problem.ridges.new_ones(problem.replicates, 1, 1)
    unit = ones
    if problem.kind == "regression":
        spread = problem.y.std(dim=1, correction=0)[:, None, None]
        unit = ones * spread.where(spread > 0, 1.0)
    ridge = problem.ridges.mean(dim=1)[:, None, None]
    variance = region.centre.var(dim=1, keepdim=True, correction=0) + region.radii.square()
    felt = ridge
    if problem.mixing is not None:  # the ridge acts on the mixed features, whose scale may differ
        gain = problem.mixing[..., :-1].square().sum(dim=1, keepdim=True)
        felt = (ridge / gain).where(gain > 0, 0.0)
    reach = region.radii.square() / (variance + 4 * felt + 1e-30)
    if region.norm != math.inf:
        reach = reach.mean(dim=2, keepdim=True)
    bend = variance.mean(dim=2) / 4 + 2 * ridge[:, 0] + 1e-6
    lasso = ones[:, 0] * (1.0 if problem.lasso is None else problem.lasso / bend + 1e-30)
    return Multipliers(unit * reach + 1e-30, unit, lasso, ones[:, 0] / bend)


def evaluate(problem: Problem, v: Tensor, anchors: Multipliers, softness: Multipliers) -> Point:
    region, (table, index, _) = problem.region, problem.sides
    slopes, scores = problem.at_centres(v)
    z, worst, charged = region.smoothed(slopes, index, anchors.region, softness.region)
    loss = losses.smoothed(
        problem.loss, problem.threshold, scores + worst, anchors.loss, softness.loss
    )
    factors = loss.slopes * problem.weights[..., None]
    spread = _spread(factors, index, len(table))
    by_output = (spread @ table).mT
    weights = by_output @ region.centre + table.T @ region.gradient(z, index, factors, spread)
    tilt = problem.pulled_back(torch.cat([weights, by_output.sum(dim=2, keepdim=True)], dim=2))
    value = (problem.weights * loss.value).sum(dim=1)
    slack = (problem.weights * loss.slack).sum(dim=1) + (factors * charged).sum(dim=(1, 2))

    push, signs = anchors.limit, anchors.lasso
    if problem.limit is not None:
        outside = anchors.limit * softness.limit + v
        push = (outside - problem.feasible(outside)) / softness.limit
        cost = (softness.limit / 2 * (push - anchors.limit).square()).sum(dim=1)
        value = value + (push * v).sum(dim=1) - push.norm(dim=1) / problem.limit.amax(dim=1) - cost
        tilt, slack = tilt + push, slack + cost
    intercept = value + slack - (tilt * v).sum(dim=1)
    value, gradient = value + (problem.ridges * v * v).sum(dim=1), tilt + 2 * problem.ridges * v
    if problem.lasso is not None:
        signs = (anchors.lasso + v / softness.lasso).clamp(-1, 1)
        cost = (problem.lasso * softness.lasso / 2 * (signs - anchors.lasso).square()).sum(dim=1)
        value, slack = value + (problem.lasso * signs * v).sum(dim=1) - cost, slack + cost
        gradient = gradient + problem.lasso * signs
    multipliers = Multipliers(z, loss.shares, signs, push)
    return Point(v, value, gradient, slack, multipliers, loss.slopes, intercept, tilt)


def lower_bound(problem: Problem, point: Point, objective: Tensor) -> Tensor:
    """The minimum of the point's linear minorant plus the exact penalty.

    Without a ridge, the lasso confines a weight to objective / lasso. Nothing confines a weight
    with no penalty at all, so for those the bound assumes a generous distance and is no proof.
    """
    lasso = torch.zeros_like(problem.ridges) if problem.lasso is None else problem.lasso
    excess = (point.tilt.abs() - lasso).clamp_min(0)
    free = point.tilt * point.v - 10 * excess * (1 + point.v.abs())
    flat = (-excess * objective[:, None] / lasso).where(lasso > 0, free)
    least = (-excess.square() / (4 * problem.ridges)).where(problem.ridges > 0, flat)
    return point.intercept + least.sum(dim=1)


def hessian(problem: Problem, point: Point, anchors: Multipliers, softness: Multipliers) -> Tensor:
    """(R, p, p), for a model with one output."""
    region, (table, index, _) = problem.region, problem.sides
    found, root = point.multipliers, problem.weights.sqrt()[..., None]
    factors = point.slopes * problem.weights[..., None]
    slopes = table @ problem.model(point.v)[..., :-1]
    corners = (anchors.region, softness.region, found.region)
    total = region.curvature(slopes, index, *corners, factors, _spread(factors, index, 2))
    total = pad(total, (0, 1, 0, 1))
    for part in losses.curvature(
        problem.loss, problem.threshold, point.slopes, found.loss, softness.loss
    ):
        signed = part * root * table[:, 0][index]
        sign = signed.sum(dim=2, keepdim=True)
        rows = region.changes(found.region, signed, _spread(signed, index, 2))
        rows.addcmul_(sign, region.centre)
        total[:, :-1, :-1] += rows.mT @ rows
        total[:, -1:, :-1] += sign.mT @ rows
        total[:, -1:, -1:] += sign.mT @ sign
    total[:, :-1, -1] = total[:, -1, :-1]
    if problem.mixing is not None or problem.auxiliary is not None:
        total = problem.pulled_back(problem.pulled_back(total[:, :, None]).mT[:, :, None])
    diagonal = 2 * problem.ridges
    if problem.lasso is not None:
        diagonal = diagonal + problem.lasso / softness.lasso * (found.lasso.abs() < 1)
    if problem.limit is not None:
        outside = (anchors.limit * softness.limit + point.v) * problem.limit
        shrink = 1 / outside.norm(dim=1, keepdim=True).clamp_min(1)
        diagonal = diagonal + (problem.limit > 0) * (1 - shrink) / softness.limit
        normal = outside * shrink * (shrink < 1)
        total = total + (shrink / softness.limit * normal)[:, :, None] * normal[:, None]
    total.diagonal(dim1=1, dim2=2).add_(diagonal)
    return total


def _spread(factors: Tensor, index: Tensor, size: int) -> Tensor:
    """Each row's factors (R, n, J) in their places in the table of sides, (R, n, P)."""
    return factors.new_zeros(*index.shape[:2], size).scatter_(2, index, factors)
