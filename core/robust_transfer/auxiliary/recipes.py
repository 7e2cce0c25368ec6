"""Building a module of unknown layers, from a factory, timm, Hugging Face or ONNX.

Recipes are read back from stored models. So a factory is called with no arguments and never comes
from Python's own library, and timm is asked only for an architecture on its own list.
"""

import hashlib
import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from robust_transfer.adapter import Adapted, Calling, private_copy
from robust_transfer.adapter.modules import unwrapped
from robust_transfer.auxiliary import huggingface
from robust_transfer.auxiliary.onnx_model import OnnxModel
from robust_transfer.auxiliary.preprocessing import Processor
from robust_transfer.errors import InputError, choices, require

_FACTORY = re.compile(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*):([A-Za-z_]\w*)")


def call_factory(factory: str, folders: Sequence[Path] = ()) -> tuple[nn.Module, dict[str, Any]]:
    """The module and its recipe. `folders` are searched after Python's own path."""
    parts = _FACTORY.fullmatch(factory)
    if parts is None:
        raise InputError(f"factory must have the form module:callable, not {factory!r}.")
    home, name = parts.groups()
    own = f"The factory {factory!r} belongs to Python itself. Name a function that builds a model."
    require(home.partition(".")[0] not in sys.stdlib_module_names, own)
    extra = [str(folder) for folder in (*folders, Path.cwd()) if str(folder) not in sys.path]
    sys.path.extend(extra)
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(home)
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"The factory {factory!r} cannot be imported ({type(error).__name__}: {error}). "
            "Install its module, or put it in the working directory."
        ) from error
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in extra]
    build = getattr(module, name, None)
    if not callable(build):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{home} has no callable {name!r}. {choices(name, public)}")
    origin = getattr(build, "__module__", None) or "builtins"
    require(origin.partition(".")[0] not in sys.stdlib_module_names, own)
    try:
        built = unwrapped(build())
    except Exception as error:
        raise InputError(
            f"The factory {factory!r} failed when called with no arguments "
            f"({type(error).__name__}: {error})."
        ) from error
    if not isinstance(built, nn.Module):
        raise InputError(f"The factory {factory!r} returns {type(built).__name__}, not nn.Module.")
    recipe: dict[str, Any] = {"factory": factory}
    file = Path(getattr(module, "__file__", None) or "")
    if file.is_file() and "." not in home and file.stem == home:
        recipe["file"] = {"path": str(file), "sha256": _digest(file)}
    return private_copy(built), recipe


def build_timm(name: str, *, pretrained: bool) -> nn.Module:
    try:
        import timm  # optional, and slow to import
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"timm cannot be imported ({error}). Run: pip install 'robust-transfer[vision]'"
        ) from error
    if not (re.fullmatch(r"[\w.-]+", name) and timm.is_model(name)):
        raise InputError(
            f"timm has no model {name!r}. {choices(name, timm.list_models(pretrained=True))}"
        )
    try:
        model: nn.Module = timm.create_model(name, pretrained=pretrained)
    except Exception as error:  # the hub's client has many kinds of its own
        raise InputError(
            f"timm cannot load {name!r} ({str(error).partition(chr(10))[0]}). "
            "Without a network, give a file as `weights`."
        ) from error
    return model


def timm_processor(model: nn.Module) -> Processor:
    """timm's own transform for evaluation."""
    from timm import data  # optional, and slow to import

    transform: Processor = data.create_transform(**data.resolve_model_data_config(model))
    return transform


def rebuild(recipe: Mapping[str, Any], folders: Sequence[Path] = ()) -> nn.Module:
    """The structure that a recipe describes. Its weights are loaded afterwards."""
    if "timm" in recipe:
        module = build_timm(str(recipe["timm"]), pretrained=False)
    elif "huggingface" in recipe:
        module = huggingface.build(recipe)
    elif "onnx" in recipe:
        module = OnnxModel(recipe["onnx"])
    elif "factory" in recipe:
        file = Path(recipe.get("file", {}).get("path", ""))
        if file.is_file() and _digest(file) == recipe["file"]["sha256"]:
            folders = [*folders, file.parent]
        module, _ = call_factory(str(recipe["factory"]), folders)
    elif "obstacle" in recipe:
        raise InputError(
            f"The model's structure could not be stored: {recipe['obstacle']}. Its weights are in "
            "weights.safetensors, in the model's folder."
        )
    else:
        raise InputError(
            f"The model holds a live {recipe.get('live', 'module')} that nothing can build again. "
            "Run again with `factory: module:callable` beside its `model`."
        )
    if calling := recipe.get("calling"):
        module = Adapted(module, Calling(**{**calling, "path": tuple(calling["path"])}))
    if recipe.get("without"):
        module.set_submodule(recipe["without"], nn.Identity())
    return module


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
