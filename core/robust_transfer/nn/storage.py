"""A model on disk: its graph and description in JSON, and its weights in safetensors."""

import copy
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from robust_transfer.errors import InputError, require_format
from robust_transfer.nn.graph import UnknownLayer, altered, from_graph, to_graph
from robust_transfer.nn.layers import Frozen, Opaque, Sum
from robust_transfer.nn.tracing import trace
from robust_transfer.randomness import isolated

FORMAT = 4
"""The newest that can be read. A model is stored in the oldest format that can hold it."""
_RECIPE_FORMATS = {"calling": 2, "huggingface": 3, "onnx": 3}
_SMOOTHED_FORMAT = 4
Factory = Callable[[Mapping[str, Any]], nn.Module]
"""Builds a part from its recipe."""


def save_model(folder: Path, model: nn.Module, description: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(isinstance(part, Opaque) for part in model.modules()):
        model = _with_fewest_recipes(copy.deepcopy(model))
    weights = {
        name: t.detach().cpu().contiguous().clone() for name, t in model.state_dict().items()
    }
    keys = (key for part in model.modules() if isinstance(part, Opaque) for key in part.recipe)
    number = max((_RECIPE_FORMATS.get(key, 1) for key in keys), default=1)
    number = max(number, _SMOOTHED_FORMAT if description.get("smoothed") else 1)
    save_file(weights, folder / "weights.safetensors", metadata={"format": str(number)})
    document = {**description, "format": number, "graph": to_graph(model)}
    (folder / "model.json").write_text(json.dumps(document, indent=1), encoding="utf-8")


@torch.no_grad()
def storable(model: nn.Module, x: Tensor, factory: Factory) -> nn.Module:
    """The same function on inputs like x, in a form that loads again.

    A part is captured as a graph if it has no rule, or if it is no longer what `factory` builds
    from its recipe. Raises UnknownLayer, with the reason, if there is a part that cannot be.
    """
    if _has_graph(model) and not any(isinstance(part, Opaque) for part in model.modules()):
        return model
    reason = f"{type(model).__name__} has no layer rule"
    if type(model) is nn.Sequential and not altered(model):
        parts = []
        for part in model:
            parts.append(storable(part, x, factory))
            x = part(x.clone())
        return model if parts == list(model) else nn.Sequential(*parts)
    if type(model) is Frozen and not altered(model):
        inner = storable(model.module, x, factory)
        return model if inner is model.module else inner
    if type(model) is Sum and not altered(model):
        total = Sum(*(storable(branch, x, factory) for branch in model.branches))
        total.weights = model.weights
        return total
    if type(model) is Opaque and not altered(model):
        if _has_graph(model.module) or not _left_its_recipe(model, x, factory):
            return model
        reason = f"{type(model.module).__name__} is no longer what its recipe builds"
    try:
        return trace(model, x)
    except UnknownLayer as error:
        raise UnknownLayer(f"{reason}, and {error}") from error


def _has_graph(model: nn.Module) -> bool:
    with suppress(UnknownLayer):
        return bool(to_graph(model))
    return False


def _left_its_recipe(part: Opaque, x: Tensor, factory: Factory) -> bool:
    """Whether loading would fail or give other outputs, as after an algorithm swapped a layer."""
    try:
        with isolated(0):
            rebuilt = Opaque(factory(part.recipe), part.recipe).to(x.device).eval()
    except Exception:  # such as a live model, of which the run has warned already
        return False
    with isolated(0):
        expected = part(x.clone())
    try:
        with isolated(0):
            rebuilt.load_state_dict(part.state_dict(), assign=True)
            scale = float(expected.abs().max())
            return not rebuilt(x.clone()).allclose(expected, 0, 1e-4 * scale, equal_nan=True)
    except RuntimeError:
        return True


def amend_description(folder: Path, changes: Mapping[str, Any]) -> None:
    document = {**read_description(folder), **changes}
    (folder / "model.json").write_text(json.dumps(document, indent=1), encoding="utf-8")


def _with_fewest_recipes(model: nn.Module) -> nn.Module:
    """Open each opaque part whose own parts can all be stored."""
    if isinstance(model, Opaque):
        return _with_fewest_recipes(model.module) if _has_graph(model.module) else model
    for name, child in list(model.named_children()):
        setattr(model, name, _with_fewest_recipes(child))
    return model


def save_digests(folder: Path, digests: Tensor) -> None:
    """Digests of the rows that the model was trained on."""
    save_file({"digests": digests.unique()}, folder / "rows.safetensors")


def read_digests(folder: Path) -> Tensor:
    path = folder / "rows.safetensors"
    return load_file(path)["digests"].clone() if path.exists() else torch.empty(0, dtype=torch.long)


def read_description(folder: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads((folder / "model.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} holds no readable model.json: {error}") from error
    require_format(document.get("format"), FORMAT, f"The model in {folder}")
    return document


def load_model(folder: Path, factory: Factory) -> nn.Module:
    """The stored model, in evaluation mode. Nothing is unpickled."""
    with isolated(0):  # building layers draws weights
        model = from_graph(read_description(folder)["graph"], factory)
    try:
        # Copies, since tensors in a mapped file are not aligned, which can change their rounding.
        weights = {key: t.clone() for key, t in load_file(folder / "weights.safetensors").items()}
        model.load_state_dict(weights, assign=True)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"The weights in {folder} are damaged or do not fit: {error}") from error
    return model.eval()
