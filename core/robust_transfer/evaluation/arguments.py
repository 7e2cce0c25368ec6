"""From the model and arrays that were passed to `evaluate`, to a task and a model of logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.adapter import Adapted, Calling, adapt
from robust_transfer.adapter.logits import Link
from robust_transfer.adapter.probabilities import Returns, find_link, without_link
from robust_transfer.adapter.probing import ModelFails
from robust_transfer.contracts import ChecksInputs, Task, Threat
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation.subject import placement
from robust_transfer.evaluation.units import in_own_units, is_bounded, rounding_matters
from robust_transfer.lazy import LazyRows

_PROBED_ROWS = 32


@dataclass(frozen=True, eq=False)
class Arguments:
    model: nn.Module
    task: Task
    train: Task | None
    warnings: tuple[str, ...]
    link: Link | None = None
    """The function that the user's model applies to the logits that `model` returns."""
    probabilities: bool = False


def read_arguments(
    model: nn.Module,
    rows: tuple[Any, Any],
    train: tuple[Any, Any] | None,
    threat: Threat,
    regression: bool,
    returns: Returns,
    batch_size: int,
) -> Arguments:
    x, y = _labelled(*rows, "x", "y")
    device, dtype = placement(model, x)
    warnings = []
    lazy = Task("probe", x, y, None).lazy
    pixels = x.dtype == torch.uint8 and not in_own_units(
        threat, lazy.glance.extremes if lazy else x
    )
    if pixels and not is_bounded(threat, x[:2] / 255):
        warnings.append(
            "x is uint8, so it was divided by 255, and eps is in those units. If the model "
            "takes values up to 255, give the threat the domain [0, 255]."
        )
    wanted = torch.float64 if rounding_matters(threat, x) else dtype

    def read(values: Tensor) -> Tensor:
        if pixels and values.dtype == torch.uint8:  # a task divides bytes a batch at a time
            return values if wanted == torch.float32 or lazy else values.to(wanted) / 255
        return values.to(wanted)

    x = read(x)
    inputs = Task("probe", x, y, None).inputs
    if isinstance(threat, ChecksInputs):  # streamed rows are checked again, a chunk at a time
        threat.check(inputs(slice(2) if lazy else slice(None)))
    probe = inputs(slice(None, None, -(-len(x) // _PROBED_ROWS))).to(device, wanted)
    try:
        model, example, doubts = adapt(model, probe, _widths(y, regression), batch_size, len(x))
    except ModelFails as error:
        raise InputError(
            f"The model {error} If it takes only one batch size, give that as batch_size."
        ) from error.__cause__
    if placement(model, x)[1] != wanted:  # it takes float64, though its weights are float32
        model = Adapted(model, Calling())
    require(
        example.numel() in (1, *example.shape),
        "The model must return a tensor (rows,) or (rows, outputs), "
        f"not {('rows', *example.shape[1:])}.".replace("'", ""),
    )
    if example.ndim > 2 and not isinstance(model, Adapted):
        model = Adapted(model, Calling())
    task = _task(x, y, example.numel(), regression, dtype)
    warnings += [f"The model {doubt}" for doubt in doubts]
    given = Arguments(model, task, _like(task, train, read, dtype), tuple(warnings))
    if task.kind == "regression":
        return given
    return _with_logits(given, *find_link(model, probe, returns, batch_size), returns)


def _with_logits(given: Arguments, link: Link | None, seen: bool, returns: Returns) -> Arguments:
    if (
        link is None or link == "log_softmax"
    ):  # that shifts a row's logits alike, so no margin moves
        return given
    if given.task.kind == "multiclass" and link != "softmax":
        # Sigmoids that round to 1 tie, so their logits may rank the classes in another way.
        warning = (
            f"The model ends in a {link} for each class. Its errors are measured correctly, but "
            "any loss takes those values for logits, and saturation can hide gradients."
        )
        return replace(given, warnings=(*given.warnings, warning), probabilities=True)
    warning = (
        f"The model returns probabilities from a final {link}, so the logits before it were "
        "attacked and scored."
        if seen
        else "The model's outputs were read as probabilities"
        + ", with 0.5 as the threshold" * (link == "sigmoid")
        + ". Where they saturate, attacks lose their gradient, so prefer a model that returns "
        "logits." + ' If they are logits, pass returns="logits".' * (returns == "auto")
    )
    model = without_link(given.model, link, seen)
    return replace(
        given, model=model, warnings=(*given.warnings, warning), link=link, probabilities=True
    )


def _labelled(x: Any, y: Any, x_name: str, y_name: str) -> tuple[Tensor, Tensor]:
    x, y = _tensor(x, x_name), _tensor(y, y_name)
    require(x.ndim >= 2, f"{x_name} must be (rows, features, ...), not {tuple(x.shape)}.")
    require(
        len(x) == y.numel(), f"{x_name} has {len(x)} rows, but {y_name} has shape {tuple(y.shape)}."
    )
    return x, y.flatten()


def _tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, LazyRows):
        return cast(Tensor, values)
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    require(tensor.ndim and len(tensor), f"{name} has no rows.")
    parts = tensor.split(256)  # for memory
    require(all(part.isfinite().all() for part in parts), f"{name} holds NaN or infinite values.")
    tensor = tensor.detach().cpu()
    return tensor.clone() if tensor.is_inference() else tensor


def _two_classes(y: Tensor) -> bool:
    values = set(y.unique().tolist())
    return values <= {0, 1} or values <= {-1, 1}


def _widths(y: Tensor, regression: bool) -> tuple[int, ...]:
    """The numbers of outputs that would suit these labels exactly."""
    if regression or (y != y.long()).any():
        return (1,)
    return (1, 2) if _two_classes(y) else (int(y.max()) + 1,)


def _task(x: Tensor, y: Tensor, width: int, regression: bool, dtype: torch.dtype) -> Task:
    if width == 1 and (regression or (y.is_floating_point() and not _two_classes(y))):
        return Task("target", x, y.to(dtype), None)
    if width == 1:
        require(
            _two_classes(y),
            "One output means two classes, labelled 0 and 1 or -1 and 1. "
            "For regression pass float labels or a tolerance.",
        )
        return Task("target", x, (y > 0).long(), ("0", "1"))
    require(not regression, f"tolerance is for regression, but the model has {width} outputs.")
    require(
        set(y.unique().tolist()) <= set(range(width)),
        f"With {width} outputs, labels must be 0 to {width - 1}.",
    )
    return _EveryLogit("target", x, y.long(), tuple(map(str, range(width))))


def _like(
    task: Task, train: tuple[Any, Any] | None, read: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> Task | None:
    """The training rows, read in the same way as the task's."""
    if train is None:
        return None
    require(isinstance(train, tuple | list) and len(train) == 2, "train must be a pair (x, y).")
    x, y = _labelled(*train, "train's x", "train's y")
    require(
        x.shape[1:] == task.x.shape[1:],
        f"train's inputs have shape {tuple(x.shape[1:])}, but x's have {task.shape}.",
    )
    width = len(task.classes or ()) if task.kind == "multiclass" else 1
    return _task(read(x), y, width, task.kind == "regression", dtype)


class _EveryLogit(Task):
    """A task whose model has a logit for each class, even when there are only two."""

    @property
    def kind(self) -> Any:
        return "multiclass"
