"""Taking over an algorithm's parts, and checking them before any bound reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from robust_transfer.adapter import private_copy, set_eval
from robust_transfer.bounds.evidence import Evidence
from robust_transfer.contracts import (
    HasModelParts,
    HasSourceParts,
    ModelParts,
    SourceParts,
    Unavailable,
    is_frozen,
)
from robust_transfer.errors import PluginError, cause_of
from robust_transfer.nn import MultiTask
from robust_transfer.nn.parts import multitask_parts, split_head
from robust_transfer.randomness import isolated

Parts = TypeVar("Parts", SourceParts, ModelParts)
_NO_PARTS = "the algorithm has no model_parts, and its model does not end in a plain linear layer"
_PROBED_ROWS = 32
_TOLERANCE = 1e-4
"""Of the size of the terms that an output sums. It allows for rounding in single precision."""


def take_source_parts(algorithm: object, transferred: Any) -> SourceParts | Exception:
    """A copy that `adapt` cannot reach. A fault is kept until a bound asks for the parts."""
    try:
        with _blaming("source_parts"):
            if isinstance(algorithm, HasSourceParts):
                parts = algorithm.source_parts(transferred)
            elif isinstance(transferred, MultiTask):
                parts = multitask_parts(transferred)
            else:
                body = getattr(transferred, "body", transferred)
                parts = SourceParts(body if isinstance(body, nn.Module) else None)
            if not isinstance(parts, SourceParts):
                raise PluginError("it must return a SourceParts")
            return copy_to(parts, torch.device("cpu"))
    except (Unavailable, PluginError) as error:
        return error


def source_parts(evidence: Evidence) -> SourceParts:
    if isinstance(evidence.source_parts, Exception):
        raise evidence.source_parts
    return evidence.source_parts


def model_parts(evidence: Evidence, model: nn.Module) -> ModelParts:
    """The parts that the algorithm hands over for a model, once they are seen to compute it."""
    algorithm, device, own = (
        evidence.algorithm,
        evidence.device,
        set_eval(private_copy(model).cpu()),
    )
    with _blaming("model_parts"), isolated(evidence.plan.seed, "parts"):
        if isinstance(algorithm, HasModelParts):
            parts = algorithm.model_parts(evidence.transferred, own, evidence.outline.facts)
        else:
            parts = _guessed_parts(own)
        if not isinstance(parts, ModelParts):
            raise PluginError("it must return a ModelParts")
        parts = copy_to(parts, device)
        auxiliary = copy_to(source_parts(evidence), device).auxiliary if parts.beta else ()
        try:
            _compare(parts, auxiliary, private_copy(model).to(device), _probes(evidence))
        except PluginError as error:
            if isinstance(algorithm, HasModelParts):
                raise
            raise Unavailable(_NO_PARTS) from error
    return parts


def _guessed_parts(model: nn.Module) -> ModelParts:
    try:
        return split_head(model)
    except Unavailable as error:
        raise Unavailable(_NO_PARTS) from error


@contextmanager
def _blaming(method: str) -> Iterator[None]:
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        raise PluginError(f"the algorithm's {method} is at fault: {cause_of(error)}") from error


def features_are_fixed(evidence: Evidence, parts: ModelParts) -> bool | None:
    """Whether the features are those that were transferred, or that the config alone gives.

    None: the algorithm transfers something, but has handed over no representation to compare with.
    """
    if isinstance(evidence.source_parts, Exception):
        return None
    if (original := copy_to(evidence.source_parts, evidence.device).representation) is not None:
        return _same_features(parts.features, original, evidence)
    representation = evidence.outline.setup.representation
    built = private_copy(representation.build(evidence.train.shape))
    given = is_frozen(representation) or not built.state_dict()
    if given and _same_features(parts.features, set_eval(built.to(evidence.device)), evidence):
        return True
    return False if evidence.transferred is None else None


def _same_features(features: nn.Module, original: nn.Module, evidence: Evidence) -> bool:
    ours, theirs = ([*module.state_dict().values()] for module in (features, original))
    if len(ours) != len(theirs) or not all(
        torch.equal(a, b.to(a.dtype)) for a, b in zip(ours, theirs, strict=True)
    ):
        return False
    x = _probes(evidence)
    with torch.no_grad():
        a, b = (module(x.clone()).flatten(1) for module in (features, original.to(x.dtype)))
    return a.shape == b.shape and torch.allclose(a, b, rtol=_TOLERANCE, atol=1e-6)


def copy_to(parts: Parts, device: torch.device) -> Parts:
    """The parts with private modules and tensors, on the device."""

    def moved(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return set_eval(private_copy(value).to(device))
        if isinstance(value, Tensor):
            return value.detach().to(device, copy=True)
        return tuple(map(moved, value)) if isinstance(value, tuple | list) else value

    return replace(parts, **{name: moved(value) for name, value in vars(parts).items()})


def _probes(evidence: Evidence) -> Tensor:
    """Training rows from all over the task, and an allowed change to each."""
    train = evidence.train
    x = evidence.tensors(train.select(slice(0, None, -(-len(train) // _PROBED_ROWS))))[0]
    return torch.cat([x, evidence.plan.threat.sample(x, evidence.generator("probes"))])


@torch.no_grad()
def _compare(
    parts: ModelParts, auxiliary: tuple[nn.Module, ...], model: nn.Module, x: Tensor
) -> None:
    if len(parts.beta) != len(auxiliary):
        raise PluginError(f"it gives {len(parts.beta)} beta(s) for {len(auxiliary)} model(s)")
    features = nn.functional.pad(parts.features(x.clone()).flatten(1), (0, 1), value=1.0)
    if features.shape[1:] != parts.weights.shape[1:]:
        shape, count = tuple(parts.weights.shape), features.shape[1] - 1
        raise PluginError(f"it gives weights of shape {shape} for {count} features and a bias")
    h, size = features @ parts.weights.T, features.abs() @ parts.weights.abs().T
    if parts.top is not None:
        h, size = h.relu() @ parts.top.T, size @ parts.top.abs().T
    added = [
        beta * function(x.clone()).reshape(len(x), -1)
        for beta, function in zip(parts.beta, auxiliary, strict=True)
    ]
    ways = {"weights": sum(added, h)}
    if parts.centre is not None:
        ways["centre"] = h + features @ parts.centre.T
        size = size + features.abs() @ parts.centre.abs().T
    outputs = set_eval(model)(x.clone()).reshape(len(x), -1)
    allowed = _TOLERANCE * float(sum((term.abs() for term in added), size).max())
    for name, computed in ways.items():
        same_shape = computed.shape == outputs.shape
        miss = float((computed - outputs).abs().max()) if same_shape else float("inf")
        if not miss <= allowed:
            raise PluginError(
                f"the parts do not compute the model (with `{name}`, an output is {miss:.3g} off)"
            )
