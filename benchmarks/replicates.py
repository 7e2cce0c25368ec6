"""Fits a second: many robust linear and kernel problems as one batch, against CVXPY.

CVXPY gets the quickest of its solvers that is installed, and the better of two ways: a problem
compiled once with parameters, or stated anew each time. Both sides use one thread, and CPU time.
"""

import math
import time
import warnings

import cvxpy as cp
import numpy as np
import torch

from robust_transfer import solvers

ROWS, INPUTS, LAM, EPS = 200, 20, 0.01, 0.05
REPLICATES, PEER_FITS, CENTRES = 256, 6, 40
CASES = [("logistic", math.inf, False), ("logistic", 2, False), ("hinge", math.inf, False)]
CASES += [("logistic", math.inf, True)]


def draw(kernel):
    """Centres, radii and labels. A kernel's features come as boxes, as in a certified run."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(REPLICATES, ROWS, INPUTS, generator=generator, dtype=torch.float64)
    y = (x[..., :3].sum(dim=2) + torch.randn(REPLICATES, ROWS, generator=generator) > 0).long()
    if not kernel:
        return x, torch.full((1, 1, INPUTS), EPS, dtype=torch.float64), y
    apart = (x[:, :, None] - x[:, None, :CENTRES]).abs()
    low, high = (
        (-(apart + shift).clamp_min(0).square().sum(dim=3) / (2 * INPUTS)).exp()
        for shift in (EPS / 5, -EPS / 5)
    )
    return (high + low) / 2, (high - low) / 2, y


def batched(x, radii, y, loss, norm):
    start = time.process_time()
    boxes = radii.shape[1] > 1
    region = solvers.Region.boxes(x, radii) if boxes else solvers.Region.balls(x, radii, norm)
    state = solvers.solve(solvers.Problem(region, y, "binary", loss, ridge=LAM))
    return state.objective.numpy(), len(x) / (time.process_time() - start)


def stated(signed, radii, loss, norm):
    v = cp.Variable(signed.shape[1])
    if radii is None:
        reach = EPS * cp.norm(v[:-1], 1 if norm == math.inf else 2)
    else:
        reach = radii @ cp.abs(v[:-1])
    margins = signed @ v - reach
    losses = cp.logistic(-margins) if loss == "logistic" else cp.pos(1 - margins)
    return cp.Problem(cp.Minimize(cp.mean(losses) + LAM * cp.sum_squares(v)))


def peer(x, radii, y, loss, norm, solver, compiled):
    signed = (torch.nn.functional.pad(x, (0, 1), value=1.0) * (2 * y - 1)[..., None]).numpy()
    radii = radii.numpy() if radii.shape[1] > 1 else None
    rows, boxes = cp.Parameter(signed.shape[1:]), None
    if radii is not None:
        boxes = cp.Parameter(radii.shape[1:], nonneg=True)
    problem = stated(rows, boxes, loss, norm)

    def fit(index):
        own = None if radii is None else radii[index]
        if not compiled:
            return stated(signed[index], own, loss, norm).solve(solver=solver)
        rows.value = signed[index]
        if boxes is not None:
            boxes.value = own
        return problem.solve(solver=solver)

    fit(-1)  # compiling is not counted
    start = time.process_time()
    objectives = np.array([fit(index) for index in range(PEER_FITS)])
    return objectives, PEER_FITS / (time.process_time() - start)


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    names = [name for name in ("CLARABEL", "ECOS", "SCS") if name in cp.installed_solvers()]
    print(f"{ROWS} rows, {INPUTS} inputs, {REPLICATES} replicates; CVXPY with {', '.join(names)}\n")
    print("| Problem | Batched | CVXPY | Ratio | Largest excess over CVXPY's objective |")
    print("|---|---|---|---|---|")
    for loss, norm, kernel in CASES:
        x, radii, y = draw(kernel)
        batched(x[:2], radii[:2], y[:2], loss, norm)  # torch's first calls are slow
        ours, speed = batched(x, radii, y, loss, norm)
        rivals = []
        for name in names:
            for compiled in (True, False):
                theirs, rate = peer(x, radii, y, loss, norm, name, compiled)
                if np.abs(theirs - ours[:PEER_FITS]).max() < 1e-6:  # at an equal objective
                    rivals.append((rate, name, (ours[:PEER_FITS] - theirs).max()))
        rate, name, excess = max(rivals)
        label = f"{loss}, l{norm:g}" + (f", Gaussian kernel with {CENTRES} centres" * kernel)
        print(
            f"| {label} | {speed:.0f} | {rate:.1f} ({name}) | {speed / rate:.1f} | {excess:.0e} |"
        )


if __name__ == "__main__":
    main()
