"""Teachers: scikit-learn estimators that learn from the few labels, and the choice among them."""

import pkgutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from torch import Tensor

from robust_transfer.contracts import Task
from robust_transfer.errors import InputError, choices, require

Array = NDArray[Any]
NAMES = ("auto", "outputs", "neighbours", "linear", "boosted_trees")
_NEIGHBOURS, _MOST_SEARCHED = 10, 20_000


def estimator_of(
    teacher: Any, settings: Mapping[str, Any], task: Task, balanced: bool, rows: int, seed: int
) -> Any:
    """An unfitted estimator for a name, a `module:callable` or an estimator, and that many rows."""
    from sklearn import base, ensemble, linear_model, pipeline, preprocessing  # slow to import

    weighting = {"class_weight": "balanced" if balanced else None} if task.classes else {}
    if teacher in ("linear", "neighbours"):
        ridge = linear_model.RidgeClassifierCV if task.classes else linear_model.RidgeCV
        head = ridge(alphas=np.logspace(-2, 5, 15), **weighting)
        estimator = pipeline.make_pipeline(preprocessing.StandardScaler(), head)
    elif teacher == "boosted_trees":
        kind = "Classifier" if task.classes else "Regressor"
        estimator = getattr(ensemble, f"HistGradientBoosting{kind}")(
            min_samples_leaf=min(20, max(2, rows // 50)),
            max_leaf_nodes=min(31, max(4, rows // 50)),
            max_features=0.5,
            early_stopping=False,
            **weighting,
        )
    elif isinstance(teacher, str):
        require(
            ":" in teacher, f"algorithm.teacher is not `module:callable`. {choices(teacher, NAMES)}"
        )
        try:
            estimator = pkgutil.resolve_name(teacher)()
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"algorithm.teacher: {teacher} cannot be built: {error}") from error
    else:
        estimator = teacher
    name = type(estimator).__name__
    require(
        all(hasattr(estimator, method) for method in ("fit", "predict", "get_params")),
        f"algorithm.teacher must be a scikit-learn estimator, not {name}. A trained network goes "
        "under `auxiliary`.",
    )
    require(
        not hasattr(estimator, "n_features_in_"),
        f"algorithm.teacher would be fitted afresh, but this {name} is fitted already. To use it "
        "as it is, give it as `auxiliary`. To fit it again, give sklearn.base.clone of it.",
    )
    require(
        not (base.is_regressor if task.classes else base.is_classifier)(estimator),
        f"algorithm.teacher: a {name} does not suit a {task.kind} target.",
    )
    estimator = base.clone(estimator)
    own = estimator.get_params()
    seeds = {key: seed for key in own if key.endswith("random_state") and own[key] is None}
    try:
        return estimator.set_params(**seeds | {k: _typed(v) for k, v in settings.items()})
    except ValueError as error:
        raise InputError(f"algorithm.teacher_settings: {error}") from error


def _typed(value: Any) -> Any:
    """A config's scalars arrive as text."""
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.lstrip("-").isdigit() else float(value)
    except ValueError:
        return yaml.safe_load(value)


def averaged_with_neighbours(features: Tensor) -> Tensor:
    """Each row's features, averaged with those of the rows nearest to it in direction.

    Neighbours mostly share a class, so this removes variation that a few labels could not tell
    from the class. It assumes nothing about how common each class is.
    """
    standard = (features - features.mean(dim=0)) / features.std(dim=0).clamp_min(1e-12)
    unit, step = torch.nn.functional.normalize(standard), -(-len(features) // _MOST_SEARCHED)
    count = min(_NEIGHBOURS + 1, len(unit[::step]))
    nearest = (rows.mm(unit[::step].T).topk(count).indices for rows in unit.split(512))
    return torch.cat([features[::step][indices].mean(dim=1) for indices in nearest])


@dataclass(frozen=True, eq=False)
class Teacher:
    losses: Array
    """For each labelled row, whether it is wrong, or its squared error, when it is held out."""
    labels: Callable[[], Array]
    """Labels the other rows."""


def losses_of(predicted: Array, task: Task) -> Array:
    y = task.y.numpy()
    return np.asarray(predicted != y if task.classes else (predicted - y) ** 2, dtype=np.float64)


def held_out_losses(estimator: Any, x: Array, y: Array, folds: Array, task: Task) -> Array:
    """The rows begin with the task's, which have `folds`. The rest always train."""
    predicted = np.zeros(len(folds))
    for fold in np.unique(folds):
        held = np.flatnonzero(folds == fold)
        predict = fitted(estimator, np.delete(x, held, axis=0), np.delete(y, held))
        predicted[held] = predict(x[held])
    return losses_of(predicted, task)


def fitted(estimator: Any, x: Array, y: Array) -> Callable[[Array], Array]:
    """The `predict` of a fitted copy. It sees the classes that y has as 0, 1 and so on."""
    from sklearn.base import clone

    values, codes = np.unique(y, return_inverse=True)
    if len(values) == 1:
        return lambda rows: np.full(len(rows), values[0])
    classifies, model = y.dtype.kind == "i", clone(estimator)

    def call(method: str, *arguments: Array) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return getattr(model, method)(*arguments)
        except Exception as error:  # the user's code may raise anything
            raise InputError(
                f"The teacher {type(model).__name__} fails in `{method}`, on an array of shape "
                f"{arguments[0].shape}: {error}"
            ) from error

    call("fit", x, codes if classifies else y)

    def predict(rows: Array) -> Array:
        found = np.ravel(call("predict", rows))
        valid = np.isin(found, range(len(values))) if classifies else np.isfinite(found)
        require(
            len(found) == len(rows) and valid.all(),
            f"The teacher {type(model).__name__} must predict one label for each row.",
        )
        return np.asarray(values[found.astype(np.int64)] if classifies else found)

    return predict


def best_of(teachers: Mapping[str, Teacher], weights: Array) -> str:
    """The first, unless a later one is better by more than a standard error of the difference."""
    best, *others = teachers
    for name in others:
        gain = (teachers[best].losses - teachers[name].losses) * weights
        best = name if gain.mean() > gain.std() / len(gain) ** 0.5 else best
    return best
