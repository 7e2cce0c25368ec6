"""Signs that a robustness figure means less than it seems to."""

import torch
from torch import Tensor

from robust_transfer.evaluation.subject import Subject, outputs_of


def diagnose(subject: Subject, clean: Tensor) -> list[str]:
    warnings = []
    if not clean.isfinite().all():
        warnings.append("The model's outputs are not finite on some rows. They count as errors.")
    if _is_constant(subject, clean):
        warnings.append(
            "The model makes the same prediction for every row, so its robustness is empty. "
            "Training may have collapsed: try a smaller threat or a longer ramp."
        )
    if clean.shape[1] > 1 and (clean >= 0).all() and ((clean.sum(dim=1) - 1).abs() < 1e-4).all():
        warnings.append(
            "The outputs look like probabilities. A softmax can saturate and hide gradients from "
            "attacks: evaluate the logits instead."
        )
    if (share := _flat_share(subject)) >= 0.1:
        warnings.append(
            f"The gradient is zero on {share:.0%} of the rows tried, so gradient attacks may "
            "understate the attacked error."
        )
    return warnings


def _is_constant(subject: Subject, clean: Tensor) -> bool:
    y = subject.task.y
    if len(y) < 10 or (y == y[0]).all():
        return False
    if subject.scoring.kind == "regression":
        return bool(clean.std() < 1e-3 * y.std())
    predictions = clean.argmax(dim=1) if clean.shape[1] > 1 else clean[:, 0] > 0
    return bool((predictions == predictions[0]).all())


def _flat_share(subject: Subject) -> float:
    """The share of the first rows at which the smallest margin has no usable gradient."""
    _, x, y = next(subject.batches(torch.arange(min(len(subject.task), 64))))
    x = x.clone().requires_grad_()
    with torch.enable_grad():
        margin = subject.scoring.margins(outputs_of(subject.model, x), y).min(dim=1).values
        if not margin.requires_grad:
            return 1.0
        (gradient,) = torch.autograd.grad(margin.sum(), x, materialize_grads=True)
    return float((gradient.nan_to_num(0.0) == 0).flatten(1).all(dim=1).float().mean())
