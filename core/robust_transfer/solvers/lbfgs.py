"""Minimising a function of one tensor with SciPy's L-BFGS."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def minimise(
    function: Callable[[Tensor], Tensor], start: Tensor, steps: int, tolerance: float = 1e-9
) -> Tensor:
    """It stops after `steps` steps, or once a step gains less than `tolerance` of the value."""
    from scipy.optimize import minimize  # slow to import, and a dry run does not need it

    def value_and_gradient(flat: Any) -> tuple[float, Any]:
        point = torch.from_numpy(flat).to(start).view_as(start).requires_grad_()
        with torch.enable_grad():
            value = function(point)
        (gradient,) = torch.autograd.grad(value, point)
        return float(value.detach()), gradient.flatten().cpu().double().numpy()

    flat = start.detach().flatten().cpu().double().numpy()
    options = {"maxiter": steps, "ftol": tolerance}
    found = minimize(value_and_gradient, flat, jac=True, method="L-BFGS-B", options=options)
    return torch.from_numpy(found.x).to(start).view_as(start)
