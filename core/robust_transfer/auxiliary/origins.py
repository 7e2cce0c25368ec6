"""Each place that a trained model can come from."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.auxiliary.recipes import build_timm, call_factory
from robust_transfer.auxiliary.weights import load_weights
from robust_transfer.config.auxiliary import AuxiliaryConfig
from robust_transfer.errors import InputError, require

OpenRun = Callable[[str, str | None], tuple[nn.Module, Mapping[str, Any], Tensor]]
"""From a run's id and store to its model, its description and its training rows' digests."""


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
    seen: Tensor | None = None


def find(entry: AuxiliaryConfig, open_run: OpenRun, folders: Sequence[Path]) -> Found:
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
            load_weights(module, entry.weights)
        settings: Any = module.pretrained_cfg
        channels, *size = settings["input_size"]
        preferred = {"channels": channels, "size": tuple(size)}
        preferred |= {key: tuple(settings[key]) for key in ("mean", "std")}
        return Found(entry.timm, module, {"timm": entry.timm}, False, preferred=preferred)
    if entry.factory is not None:
        module, recipe = call_factory(entry.factory, folders)
        if entry.weights:
            load_weights(module, entry.weights)
        if entry.model is not None:
            require(isinstance(entry.model, nn.Module), "factory goes with an nn.Module only.")
            try:
                module.load_state_dict(entry.model.state_dict())
            except RuntimeError as error:
                raise InputError(f"The factory does not build the live model: {error}") from error
        return Found(entry.factory, module, recipe)
    name = type(entry.model).__name__
    if isinstance(entry.model, nn.Module):
        return Found(name, copy.deepcopy(entry.model), {"live": name})
    return _scikit_learn(entry.model, name)


def _scikit_learn(estimator: Any, name: str) -> Found:
    """The estimator's affine map, read from its own answers, so that scalers come with it."""
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    last = getattr(last, "best_estimator_", last)
    require(
        hasattr(estimator, "predict"),
        f"model must be an nn.Module or a scikit-learn linear model, not {name}. "
        "For a file, give factory and weights.",
    )
    require(hasattr(estimator, "n_features_in_"), f"The {name} is not fitted.")
    not_linear = f"The {name} is not linear in its inputs, so it cannot be attacked or certified."
    require(hasattr(last, "coef_"), not_linear)
    classes = getattr(estimator, "classes_", None)
    names = getattr(estimator, "feature_names_in_", None)
    count = estimator.n_features_in_
    trials = np.random.default_rng(0).normal(size=(32, count)) * np.logspace(-1, 2, 32)[:, None]
    rows = np.vstack([np.zeros((1, count)), np.eye(count), trials])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            answer = estimator.predict if classes is None else estimator.decision_function
            if names is None:
                outputs = answer(rows)
            else:
                import pandas as pd  # slow to import

                outputs = answer(pd.DataFrame(rows, columns=names))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The {name} does not take rows of {count} numbers: {error}") from error
    outputs = np.asarray(outputs, dtype=np.float64).reshape(len(rows), -1)
    bias, weight = outputs[0], outputs[1 : count + 1] - outputs[0]
    tolerance = 1e-4 * (np.abs(trials) @ np.abs(weight) + np.abs(bias)) + 1e-9
    require((np.abs(trials @ weight + bias - outputs[count + 1 :]) <= tolerance).all(), not_linear)
    layer = nn.Linear(count, len(bias))
    layer.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
    return Found(
        name,
        layer,
        regression=classes is None,
        classes=None if classes is None else tuple(map(_label, classes.tolist())),
        shape=(count,),
        features=None if names is None else tuple(map(str, names)),
    )


def _label(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
