"""A model on disk: its graph and description in JSON, and its weights in safetensors."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from robust_transfer.errors import InputError, require_format
from robust_transfer.nn.graph import from_graph, to_graph
from robust_transfer.randomness import isolated

FORMAT = 1


def save_model(folder: Path, model: nn.Module, description: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = {
        name: t.detach().cpu().contiguous().clone() for name, t in model.state_dict().items()
    }
    save_file(weights, folder / "weights.safetensors", metadata={"format": str(FORMAT)})
    document = {"format": FORMAT, **description, "graph": to_graph(model)}
    (folder / "model.json").write_text(json.dumps(document, indent=1), encoding="utf-8")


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
        model.load_state_dict(load_file(folder / "weights.safetensors"), assign=True)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"The weights in {folder} are damaged or do not fit: {error}") from error
    return model.eval()
