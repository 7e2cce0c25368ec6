"""A run's model, built again from the store."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from robust_transfer.auxiliary.recipes import rebuild
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Representation
from robust_transfer.nn import Opaque
from robust_transfer.nn.storage import load_model, read_description, read_digests
from robust_transfer.registry import Registry, discover


def load(
    run_id: str, *, tracking_uri: str | None = None, plugins: Sequence[str | Path] = ()
) -> nn.Module:
    """A run's model, on raw inputs and in evaluation mode.

    It returns (rows, classes) logits, or (rows, 1): one logit for two classes, or a regression.
    `plugins` stands in for the run's own plugin files when they have moved.
    """
    from robust_transfer.tracking.store import Store  # slow to import

    with Store(tracking_uri, create=False).artifact(run_id, "model") as folder:
        return load_folder(folder, plugins)


def load_folder(folder: Path, plugins: Sequence[str | Path] = ()) -> nn.Module:
    def factory(recipe: Mapping[str, Any]) -> nn.Module:
        if "representation" not in recipe:
            return rebuild(recipe, [Path(plugin).resolve().parent for plugin in plugins])
        files = recipe.get("plugin_files", read_description(folder)["plugin_files"])
        representation: Representation = Converter(recorded_registry(files, plugins)).component(
            recipe["representation"], "representation", "model"
        )
        return representation.build(tuple(recipe["shape"]))

    return load_model(folder, factory)


def stored_model(
    run_id: str, tracking_uri: str | None, plugins: Sequence[str | Path]
) -> tuple[nn.Module, dict[str, Any], Tensor]:
    """A run's model as a part of another, its description, and its training rows' digests."""
    from robust_transfer.tracking.store import Store  # slow to import

    with Store(tracking_uri, create=False).artifact(run_id, "model") as folder:
        model, description = load_folder(folder, plugins), read_description(folder)
        for part in model.modules():
            if isinstance(part, Opaque) and "representation" in part.recipe:
                part.recipe.setdefault("plugin_files", description["plugin_files"])
        return model, description, read_digests(folder)


def recorded_registry(
    files: Sequence[Mapping[str, str]], plugins: Sequence[str | Path] = ()
) -> Registry:
    """The given plugin files, and those of the run's own that are still byte for byte the same."""
    replaced = {Path(plugin).name for plugin in plugins}
    intact: list[Path] = []
    lost: list[Path] = []
    for file in (file for file in files if Path(file["path"]).name not in replaced):
        path = Path(file["path"])
        same = path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == file["sha256"]
        (intact if same else lost).append(path)
    registry = discover([*intact, *plugins])
    registry.problems += [
        f"The run's plugin file {path} has changed or moved, so it was not loaded. The run keeps a "
        "copy under plugins/ in its artifacts: pass that as a plugin."
        for path in lost
    ]
    return registry
