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

FORMAT = 2
"""The newest that can be read. A model is stored in format 1 unless a part has an adapter."""


def save_model(folder: Path, model: nn.Module, description: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(isinstance(part, Opaque) for part in model.modules()):
        model = _with_fewest_recipes(copy.deepcopy(model))
    weights = {
        name: t.detach().cpu().contiguous().clone() for name, t in model.state_dict().items()
    }
    adapted = any(isinstance(part, Opaque) and "calling" in part.recipe for part in model.modules())
    number = 2 if adapted else 1
    save_file(weights, folder / "weights.safetensors", metadata={"format": str(number)})
    document = {"format": number, **description, "graph": to_graph(model)}
    (folder / "model.json").write_text(json.dumps(document, indent=1), encoding="utf-8")


@torch.no_grad()
def storable(model: nn.Module, x: Tensor) -> nn.Module:
    """The same function on inputs like x, with each part that has no rule captured as a graph.

    Raises UnknownLayer, with the reason, if there is a part that cannot be.
    """
    with suppress(UnknownLayer):
        to_graph(model)
        return model
    if type(model) is nn.Sequential and not altered(model):
        parts = nn.Sequential()
        for part in model:
            parts.append(storable(part, x))
            x = part(x.clone())
        return parts
    if type(model) is Frozen and not altered(model):
        return storable(model.module, x)
    if type(model) is Sum and not altered(model):
        total = Sum(*(storable(branch, x) for branch in model.branches))
        total.weights = model.weights
        return total
    try:
        return trace(model, x)
    except UnknownLayer as error:
        raise UnknownLayer(f"{type(model).__name__} has no layer rule, and {error}") from error


def amend_description(folder: Path, changes: Mapping[str, Any]) -> None:
    document = {**read_description(folder), **changes}
    (folder / "model.json").write_text(json.dumps(document, indent=1), encoding="utf-8")


def _with_fewest_recipes(model: nn.Module) -> nn.Module:
    """Open each opaque part whose own parts can all be stored."""
    if isinstance(model, Opaque):
        try:
            to_graph(model.module)
        except UnknownLayer:
            return model
        return _with_fewest_recipes(model.module)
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


def load_model(folder: Path, factory: Callable[[Mapping[str, Any]], nn.Module]) -> nn.Module:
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
