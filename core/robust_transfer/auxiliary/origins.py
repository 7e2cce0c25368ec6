"""Loading a trained model from each place that it can come from, such as a run, a hub or a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from robust_transfer.adapter import private_copy
from robust_transfer.adapter.modules import unwrapped
from robust_transfer.auxiliary import huggingface
from robust_transfer.auxiliary.onnx_file import OnnxFile
from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.auxiliary.pipeline_columns import paired_columns
from robust_transfer.auxiliary.preprocessing import Processor
from robust_transfer.auxiliary.recipes import build_timm, call_factory, timm_processor
from robust_transfer.auxiliary.scikit_learn import Pipeline, as_module
from robust_transfer.auxiliary.weights import load_weights
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.contracts import Inputs, Tasks
from robust_transfer.errors import InputError, require

_CHECKED_ROWS = 512

OpenRun = Callable[[str, str | None], tuple[nn.Module, Mapping[str, Any], SeenRows]]
"""From a run's id and store to its model, its description and the rows that it learnt from."""


@dataclass(frozen=True, eq=False)
class Found:
    """A model as its origin gives it. What the origin does not say is None."""

    name: str
    module: nn.Module
    recipe: Mapping[str, Any] | None = None
    regression: bool | None = None
    classes: tuple[str, ...] | None = None
    shape: tuple[int, ...] | None = None
    features: tuple[str, ...] | None = None
    preferred: Mapping[str, Any] = field(default_factory=dict)
    """Its own settings for `size`, `channels`, `mean` and `std`."""
    seen: SeenRows | None = None
    no_gradient: str | None = None
    doubts: Sequence[str] = ()
    """Warnings that complete "The model ..."."""
    processor: Processor | None = None
    """The publisher's preprocessing."""
    returns: Literal["auto", "logits", "features"] = "auto"
    check: Callable[[nn.Module, Tensor], None] | None = None
    """Raises InputError unless a module computes the original's outputs on some rows."""


def find(entry: AuxiliaryConfig, open_run: OpenRun, folders: Sequence[Path], tasks: Tasks) -> Found:
    live, doubts = unwrapped(entry.model), list[str]()
    if entry.run is not None:
        module, description, seen = open_run(entry.run, entry.store)
        classes, inputs = description["classes"], description["inputs"]
        return Found(
            f"run {entry.run}",
            module,
            regression=classes is None,
            classes=classes and tuple(classes),
            shape=tuple(inputs["shape"]),
            features=inputs["names"] and tuple(inputs["names"]),
            seen=seen,
        )
    if entry.timm is not None:
        module = build_timm(entry.timm, pretrained=entry.weights is None)
        if entry.weights:
            doubts = load_weights(module, entry.weights, entry.weights_key)
        settings: Any = module.pretrained_cfg
        channels, *size = settings["input_size"]
        preferred = {"channels": channels, "size": tuple(size)}
        preferred |= {key: tuple(settings[key]) for key in ("mean", "std")}
        return Found(
            entry.timm,
            module,
            {"timm": entry.timm},
            regression=False,
            preferred=preferred,
            doubts=doubts,
            processor=timm_processor(module) if entry.resize == "publisher" else None,
        )
    if entry.huggingface is not None:
        return _hugging_face(entry.huggingface, entry.resize == "publisher", folders)
    if entry.onnx is not None:
        return _onnx(entry.onnx, bool(tasks.train.classes) and entry.returns != "logits")
    if entry.factory is not None:
        module, recipe = call_factory(entry.factory, folders)
        if entry.weights:
            doubts = load_weights(module, entry.weights, entry.weights_key)
        if live is not None:
            require(isinstance(live, nn.Module), "factory goes with an nn.Module only.")
            try:
                module.load_state_dict(live.state_dict())
            except RuntimeError as error:
                raise InputError(f"The factory does not build the live model: {error}") from error
        return Found(entry.factory, module, recipe, doubts=doubts)
    if isinstance(live, nn.Module):
        name = type(live).__name__
        return Found(name, private_copy(live), {"live": name})
    return _scikit_learn(entry, tasks)


def _hugging_face(name: str, preprocess: bool, folders: Sequence[Path]) -> Found:
    places = (folder / Path(name).expanduser() for folder in (*folders, Path.cwd()))
    place = next((str(place) for place in places if place.is_dir()), name)
    require(Path(place).is_dir() or not name.startswith((".", "/", "~")), f"{name} is no folder.")
    module, recipe = huggingface.load(place)
    config, classifies = recipe["huggingface"], recipe["output"] == "logits"
    return Found(
        name,
        module,
        recipe,
        regression=None if len(config["id2label"]) == 1 else False,
        classes=huggingface.class_names(config) if classifies else None,
        preferred={"channels": config.get("num_channels", 3)},
        processor=huggingface.processor_of(place) if preprocess else None,
        returns="logits" if classifies else "features",
    )


def _onnx(path: Path, to_logits: bool) -> Found:
    file = OnnxFile(path, to_logits)
    module = file.module()
    return Found(
        path.name,
        module,
        {"onnx": module.graph},
        regression=False if file.classes else None,
        classes=file.classes,
        shape=file.shape,
        features=tuple(file.inputs) if len(file.inputs) > 1 else None,
        returns="logits" if file.gives_logits else "auto",
        check=file.check,
    )


def _scikit_learn(entry: AuxiliaryConfig, tasks: Tasks) -> Found:
    estimator, name = entry.model, type(entry.model).__name__
    require(
        hasattr(estimator, "predict"),
        f"model must be an nn.Module or a scikit-learn model, not {name}. "
        "For a file, give factory and weights.",
    )
    require(hasattr(estimator, "n_features_in_"), f"The {name} is not fitted.")
    inputs, train = tasks.described_inputs, tasks.train
    rows = train.inputs(slice(None, None, -(-len(train) // _CHECKED_ROWS))).double().numpy()
    if len(inputs.shape) > 1 or entry.mean or entry.std:  # it takes what other layers make
        inputs = Inputs((estimator.n_features_in_,))
        rows = np.random.default_rng(0).random((_CHECKED_ROWS, *inputs.shape))
        names = getattr(estimator, "feature_names_in_", None)
    else:
        names = None
    columns, doubts = paired_columns(estimator, inputs, entry.match == "position")
    pipeline = Pipeline(estimator, columns)
    classes = pipeline.classes
    module, no_gradient = as_module(pipeline, rows)
    return Found(
        name,
        module,
        no_gradient=no_gradient,
        regression=classes is None,
        classes=None if classes is None else tuple(map(_label, classes.tolist())),
        shape=inputs.shape,
        features=None if names is None else tuple(map(str, names)),
        doubts=doubts,
    )


def _label(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
