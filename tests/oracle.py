"""Robust linear learning written for CVXPY, as an independent check."""

import math

import cvxpy as cp
import numpy as np


def rows(kind, count=40, seed=0):
    """Five features in [0, 1], many of them at its ends."""
    random = np.random.default_rng(seed)
    x = random.uniform(-0.3, 1.3, (count, 5)).clip(0, 1).astype(np.float32).astype(float)
    signal = (x - 0.5) @ [2, -1.5, 0, 0.1, 1] + 0.3 * random.normal(size=count)
    if kind == "regression":
        return x, signal.astype(np.float32).astype(float)
    return x, np.digitize(signal, [0] if kind == "binary" else [-0.4, 0.4])


def _support(slopes, x, threat):
    """The most that each row's slopes (n, d) gain in a ball cut by a box, by Lagrange duality."""
    dual = {1: "inf", 2: 2, math.inf: 1}[threat.norm]
    scale = np.broadcast_to(threat.scale or 1.0, x.shape)
    if threat.domain is None:
        return threat.eps * cp.norm(cp.multiply(scale, slopes), dual, axis=1)
    up, down = cp.Variable(x.shape, nonneg=True), cp.Variable(x.shape, nonneg=True)
    walls = cp.multiply(up, threat.domain[1] - x) + cp.multiply(down, x - threat.domain[0])
    inner = cp.norm(cp.multiply(scale, slopes - up + down), dual, axis=1)
    return threat.eps * inner + cp.sum(walls, axis=1)


def optimum(
    x, y, kind, loss, threat, lam=0.01, lasso=0.0, limit=None, free_bias=False, centre=0, span=()
):
    """`centre` is added to the weights; so are the rows of `span`, under 0.01 · ‖β‖² / 2."""
    classes = int(y.max()) + 1 if kind == "multiclass" else 1
    v = cp.Variable((classes, x.shape[1] + 1))
    beta = cp.Variable(max(len(span), 1))
    matrix = v + centre + sum(beta[j] * row for j, row in enumerate(span))

    def worst(directions):
        faced = directions @ matrix
        clean = cp.sum(cp.multiply(faced[:, :-1], x), axis=1) + faced[:, -1]
        return clean + _support(faced[:, :-1], x, threat)

    if loss in ("squared", "absolute", "huber"):
        label, ones = (y if kind == "regression" else 2 * y - 1), np.ones((len(y), 1))
        size = cp.maximum(worst(ones) - label, worst(-ones) + label, 0)
        losses = {"squared": cp.square(size), "absolute": size, "huber": cp.huber(size) / 2}[loss]
    else:
        eye = np.eye(classes)
        sides = [(1.0 - 2 * y)[:, None]]
        if kind == "multiclass":
            sides = [eye[(y + shift) % classes] - eye[y] for shift in range(1, classes)]
        scores = [worst(side) + (loss != "logistic") for side in sides]
        scores = cp.vstack([np.zeros(len(y)), *scores])
        losses = cp.log_sum_exp(scores, axis=0) if loss == "logistic" else cp.max(scores, axis=0)
        losses = cp.square(cp.pos(losses)) if loss == "squared_hinge" else losses
    counted = v[:, :-1] if free_bias else v
    cost = cp.mean(losses) + lam * cp.sum_squares(counted) + lasso * cp.sum(cp.abs(counted))
    limits = [] if limit is None else [cp.norm(counted, "fro") <= limit]
    cost += 0.01 * cp.sum_squares(beta) / 2
    return cp.Problem(cp.Minimize(cost), limits).solve(solver="CLARABEL")
