"""A run's model, built again from the store or from its folder."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from torch import nn

from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.auxiliary.recipes import rebuild
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Representation
from robust_transfer.errors import require
from robust_transfer.evaluation.voting import Smoothed
from robust_transfer.experiment.reuse.plugin_files import (
    Plugins,
    offering_copies,
    recorded_registry,
)
from robust_transfer.experiment.reuse.threshold import as_trained
from robust_transfer.nn import LayerRule, Opaque
from robust_transfer.nn.storage import load_model, read_description
from robust_transfer.registry import Registry

if TYPE_CHECKING:
    from robust_transfer.tracking.store import Store


def load(
    run_id: str | Path, *, tracking_uri: str | None = None, plugins: Plugins = ()
) -> nn.Module:
    """Load a trained model. It takes raw inputs, and is in evaluation mode.

    The model returns (rows, classes) logits. With two classes, or for regression, it returns (rows,
    1). If the run set a decision threshold, the threshold's logit is subtracted, so the sign of the
    output is the decision. A smoothed model returns the logits of the classes' shares of the votes,
    and abstains by returning a tie.

    Parameters
    ----------
    run_id
        The id of a run, or a folder that holds a stored model.
    tracking_uri
        The store that holds the run. The default is `MLFLOW_TRACKING_URI`, or else `./mlruns`.
    plugins
        Plugin files to use in place of the run's own, if those have changed or moved.
    """
    with model_folder(run_id, tracking_uri, plugins) as (folder, trusted):
        return load_folder(folder, plugins, trusted)


@contextmanager
def model_folder(
    source: str | Path, tracking_uri: str | None = None, plugins: Plugins = ()
) -> Iterator[tuple[Path, bool]]:
    """The folder of a run's model, or the given folder; and whether it came from the store."""
    path = Path(source).expanduser()
    if isinstance(source, os.PathLike) or path.name != source or path.is_dir():
        require(path.is_dir(), f"{source} is neither a folder nor the id of a run.")
        folder = path / "model" if (path / "model" / "model.json").is_file() else path
        files = read_description(folder).get("plugin_files", ())
        beside = folder if (folder / "plugins").is_dir() else folder.resolve().parent
        with offering_copies(files, plugins, False, lambda: beside / "plugins"):
            yield folder, False
        return
    from robust_transfer.tracking.store import Store  # slow to import

    store = Store(tracking_uri, create=False)
    with run_folder(store, source, plugins) as folder:
        yield folder, True


@contextmanager
def run_folder(store: "Store", run_id: str, plugins: Plugins) -> Iterator[Path]:
    with store.artifact(run_id, "model") as folder:
        files = read_description(folder)["plugin_files"]
        with offering_copies(files, plugins, True, partial(_stored_plugins, store, run_id)):
            yield folder


def _stored_plugins(store: "Store", run_id: str) -> Path:
    """The run's copies of its plugin files. Those of a remote store are fetched, but not run."""
    from urllib.request import url2pathname  # slow to import

    place = urlsplit(store.get(run_id).info.artifact_uri)
    local = Path(url2pathname(place.path), "plugins")
    if place.scheme in ("", "file") and local.is_dir():
        return local
    with store.artifact(run_id, "plugins") as fetched:
        return shutil.copytree(fetched, Path(tempfile.mkdtemp(prefix="robust-transfer-"), run_id))


def load_folder(folder: Path, plugins: Plugins = (), trusted: bool = True) -> nn.Module:
    """Unless the folder is `trusted`, no file runs because the folder names it."""

    @cache
    def registry_with(path: str | None, sha256: str) -> Registry:
        return recorded_registry(
            [{"path": path, "sha256": sha256}] if path else [], plugins, trusted
        )

    def factory(recipe: Mapping[str, Any]) -> nn.Module:
        if origin := recipe.get("plugin"):  # a layer whose rule a plugin gave
            registry = registry_with(origin.get("path"), origin.get("sha256"))
            rule: LayerRule = registry.find("layer", recipe["type"])()
            return rule.build(recipe["settings"])
        if "representation" not in recipe:
            known = {key: value for key, value in recipe.items() if trusted or key != "file"}
            return rebuild(known, [Path(plugin).resolve().parent for plugin in plugins])
        files = recipe.get("plugin_files", read_description(folder)["plugin_files"])
        converter = Converter(recorded_registry(files, plugins, trusted))
        representation: Representation = converter.component(
            recipe["representation"], "representation", "model"
        )
        return representation.build(tuple(recipe["shape"]))

    model, description = load_model(folder, factory), read_description(folder)
    if description.get("smoothed"):
        converter = Converter(recorded_registry(description["plugin_files"], plugins, trusted))
        certifier = converter.component(description["certifiers"][0], "certifier", "model")
        model = Smoothed(model, certifier).eval()
    return SeenRows.read(folder).attach(model)


def stored_model(
    run_id: str, tracking_uri: str | None, plugins: Plugins
) -> tuple[nn.Module, dict[str, Any], SeenRows]:
    """A run's model as a part of another, its description, and the rows that it learnt from."""
    from robust_transfer.tracking.store import Store  # slow to import

    with run_folder(Store(tracking_uri, create=False), run_id, plugins) as folder:
        model, description = load_folder(folder, plugins), read_description(folder)
        for part in model.modules():
            if isinstance(part, Opaque) and "representation" in part.recipe:
                part.recipe.setdefault("plugin_files", description["plugin_files"])
        return as_trained(model, description), description, SeenRows.carried_by(model)
