"""`robust_transfer.evaluate`: any model and any arrays, with no run and no store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.attacking import at_rest
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Attack, Certifier, Loss, Task, Threat
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation.assess import Plan, assess
from robust_transfer.evaluation.report import Report
from robust_transfer.evaluation.subject import outputs_of, placement
from robust_transfer.randomness import isolated
from robust_transfer.registry import discover

Spec = str | Mapping[str, Any]


def evaluate(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    threat: Spec | Threat,
    attacks: Sequence[Spec | Attack] = ("auto",),
    certifiers: Sequence[Spec | Certifier] = ("auto",),
    loss: Spec | Loss | None = None,
    tolerance: float | None = None,
    curve: bool | Sequence[float | str] = False,
    batch_size: int = 256,
    seed: int = 0,
    plugins: Sequence[str | Path] = (),
) -> Report:
    """Attack and certify a model on labelled rows.

    The model returns a logit for each class, one logit for two classes (labels 0 and 1, or −1 and
    1), or one number for regression (float labels; `tolerance` says what counts as an error).
    Components are written as in a config. Losses are reported when `loss` is given, and for
    regression, where it defaults to `squared`. `curve` asks for the errors at other values of
    eps too: a list of them, or True for 0 to twice the threat's.
    """
    require(
        isinstance(model, nn.Module), f"model must be an nn.Module, not {type(model).__name__}."
    )
    require(batch_size > 0, "batch_size must be positive.")
    require(tolerance is None or tolerance > 0, "tolerance must be positive.")
    registry = discover(plugins)
    convert = Converter(registry).convert
    with torch.inference_mode(False):
        task = _as_task(model, _tensor(x, "x"), _tensor(y, "y"), regression=tolerance is not None)
    plan = Plan(
        convert(threat, Threat, "threat"),
        convert(attacks, tuple[Attack, ...], "attacks"),
        convert(certifiers, tuple[Certifier, ...], "certifiers"),
        registry,
        convert(loss or ("squared" if task.kind == "regression" else None), Loss | None, "loss"),
        tolerance,
        batch_size,
        seed,
        curve=convert(curve, tuple[float, ...] | bool, "curve"),
    )
    kinds = getattr(plan.loss, "kinds", None)
    require(
        kinds is None or task.kind in kinds, f"The loss {loss!r} does not suit a {task.kind} task."
    )
    if hasattr(plan.threat, "check"):
        plan.threat.check(task.inputs())
    return assess(model, task, plan)


def _tensor(values: Any, name: str) -> Tensor:
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    require(tensor.ndim and len(tensor), f"{name} has no rows.")
    finite = all(
        part.isfinite().all() for part in tensor.split(256)
    )  # a part at a time, for memory
    require(finite, f"{name} holds NaN or infinite values.")
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.is_inference() else tensor


def _as_task(model: nn.Module, x: Tensor, y: Tensor, regression: bool) -> Task:
    require(x.ndim >= 2, f"x must be (rows, features, ...), not {tuple(x.shape)}.")
    require(len(x) == y.numel(), f"x has {len(x)} rows, but y has shape {tuple(y.shape)}.")
    device, dtype = placement(model, x)
    x, y = x if x.dtype == torch.uint8 else x.to(dtype), y.flatten()
    with torch.no_grad(), isolated(0), at_rest(model):
        probe = Task("probe", x, y, None).inputs(slice(2)).to(device, dtype)
        try:
            width = outputs_of(model, probe).shape[1]
        except RuntimeError as error:
            raise InputError(
                f"The model fails on inputs of shape {tuple(x.shape[1:])}: {error}"
            ) from error
    values = set(y.unique().tolist())
    two_classes = values <= {0, 1} or values <= {-1, 1}
    if width == 1 and (regression or (y.is_floating_point() and not two_classes)):
        return Task("target", x, y.to(dtype), None)
    if width == 1:
        require(
            two_classes,
            "One output means two classes, labelled 0 and 1 or -1 and 1. "
            "For regression pass float labels or a tolerance.",
        )
        return Task("target", x, (y > 0).long(), ("0", "1"))
    require(not regression, f"tolerance is for regression, but the model has {width} outputs.")
    require(values <= set(range(width)), f"With {width} outputs, labels must be 0 to {width - 1}.")
    return _EveryLogit("target", x, y.long(), tuple(map(str, range(width))))


class _EveryLogit(Task):
    """A task whose model has a logit for each class, even when there are only two."""

    @property
    def kind(self) -> Any:
        return "multiclass"
