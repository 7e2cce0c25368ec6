"""A fitted scikit-learn model or pipeline as one linear layer on the target's inputs.

The layer is read from the estimator's own answers, by changing one column at a time. So any scaler,
imputer or encoder comes with it, as long as the result is linear in each numeric column and adds
the columns up. That is then checked on the target's rows, and on rows far away from them.
Any other estimator, such as boosted trees, is only asked for its answers, which lets it teach.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robust_transfer.auxiliary.pipeline_columns import Column
from robust_transfer.errors import InputError, require
from robust_transfer.nn.affine import linear_layer

Array = NDArray[Any]

_TRIALS = 32


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The estimator, as a function of the target's encoded rows."""

    estimator: Any
    columns: list[Column]

    @property
    def name(self) -> str:
        return type(self.estimator).__name__

    @property
    def classes(self) -> Array | None:
        return getattr(self.estimator, "classes_", None)

    def outputs(self, x: Array) -> Array:
        """Decision values, or a regression's predictions: (rows, K)."""
        method = "predict" if self.classes is None else "decision_function"
        return np.asarray(self.call(method, x), dtype=np.float64).reshape(len(x), -1)

    def call(self, method: str, x: Array) -> Any:
        import pandas as pd  # slow to import

        rows = pd.DataFrame({column.name: column.decoded(x) for column in self.columns})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            named = hasattr(self.estimator, "feature_names_in_")
            return getattr(self.estimator, method)(rows if named else rows.to_numpy())


class Answers(nn.Module):
    """An estimator's predictions or log-probabilities, with no gradient."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.pipeline = pipeline

    def forward(self, x: Tensor) -> Tensor:
        rows = x.detach().flatten(1).cpu().double().numpy()
        try:
            try:
                answers = self._answers(rows)
            except ValueError:  # its encoder may refuse a row with no known category
                answers = self._answers(_complete(self.pipeline, rows))
        except Exception as error:  # a pipeline may hold the user's own code
            name = self.pipeline.name
            raise InputError(f"The {name} fails on the target's rows: {error}") from error
        return torch.from_numpy(answers).to(x)

    def _answers(self, rows: Array) -> Array:
        pipeline = self.pipeline
        predicted = np.asarray(pipeline.call("predict", rows)).reshape(len(rows), -1)
        if pipeline.classes is None:
            return np.asarray(predicted, dtype=np.float64)
        chosen = predicted == np.asarray(pipeline.classes)
        has_shares = hasattr(pipeline.estimator, "predict_proba")
        scores = np.log(
            np.asarray(pipeline.call("predict_proba", rows) if has_shares else chosen) + 1e-4
        )
        # The predicted class comes first, also where the estimator has a threshold of its own.
        return np.asarray(np.where(chosen, scores.max(axis=1, keepdims=True) + 1e-4, scores))


def as_module(pipeline: Pipeline, rows: Array) -> tuple[nn.Module, str | None]:
    """A linear layer if there is one. Otherwise the estimator's answers, and why there is none."""
    try:
        return as_layer(pipeline, rows), None
    except InputError as error:
        return Answers(pipeline), str(error)


def as_layer(pipeline: Pipeline, rows: Array) -> nn.Linear:
    """The layer that gives the estimator's outputs. `rows` are encoded rows of the target."""
    not_linear = f"The {pipeline.name} is not linear in its inputs"
    consequence = "so it cannot be attacked or certified."
    require(
        pipeline.classes is None or hasattr(pipeline.estimator, "decision_function"),
        f"{not_linear}, {consequence}",
    )
    rows, spread = _complete(pipeline, rows), np.maximum(rows.std(axis=0), 1e-3 * abs(rows[0]))
    spread[spread == 0] = 1
    try:
        expected = pipeline.outputs(rows)
    except Exception as error:  # a pipeline may hold the user's own code
        raise InputError(f"The {pipeline.name} fails on the target's rows: {error}") from error
    weight, bias = _read(pipeline, rows[0], spread)

    def agrees(x: Array) -> bool:
        try:
            gap = abs(x @ weight + bias - pipeline.outputs(x))
        except Exception:  # it refuses values that a linear model would take
            return False
        return bool((gap <= 1e-5 * ((abs(x) + spread) @ abs(weight) + abs(bias)) + 1e-9).all())

    numeric = [column for column in pipeline.columns if column.is_continuous]
    if not (agrees(rows) and agrees(_moved(rows, spread, numeric))):
        finite = np.isfinite(weight.sum(axis=1))
        weight, bias = np.nan_to_num(weight), np.nan_to_num(bias)
        bent = (
            column
            for column in sorted(numeric, key=lambda column: finite[column.places[0]])
            if not (finite[column.places[0]] and agrees(_moved(rows[:1], spread, [column])))
        )
        first = next(bent, None)
        where = f"it bends in the column {first.name!r}" if first else "its columns interact"
        raise InputError(f"{not_linear} ({where}), {consequence}")
    if pipeline.classes is not None:
        chosen = expected.argmax(axis=1) if expected.shape[1] > 1 else (expected[:, 0] > 0) * 1
        require(
            chosen.max() < len(pipeline.classes)
            and np.array_equal(pipeline.classes[chosen], pipeline.call("predict", rows)),
            f"The {pipeline.name} does not predict the class with the highest decision value. "
            "If it has a threshold of its own, pass the estimator inside it.",
        )
    return linear_layer(torch.tensor(weight.T).float(), torch.tensor(bias).float())


def _complete(pipeline: Pipeline, rows: Array) -> Array:
    """The rows, with the first category wherever a row has none that the target knows."""
    rows = rows.copy()
    for column in pipeline.columns:
        if column.is_categorical:
            rows[~rows[:, column.places].any(axis=1), column.places[0]] = 1
    return rows


def _read(pipeline: Pipeline, base: Array, spread: Array) -> tuple[Array, Array]:
    """Weights (features, K) and bias (K,), from how the outputs change around one row."""
    centre = pipeline.outputs(base[None])[0]
    weight = np.zeros((len(base), len(centre)))

    def changes(rows: Array) -> Array:
        try:
            return np.asarray(pipeline.outputs(rows) - centre)
        except Exception:
            return np.full((len(rows), len(centre)), np.nan)

    numeric = [column for column in pipeline.columns if not column.is_categorical]
    for start in range(0, len(numeric), 256):
        part = numeric[start : start + 256]
        places = [column.places[0] for column in part]
        steps = np.array([column.step(base, spread) for column in part])
        rows = np.tile(base, (len(part), 1))
        rows[range(len(part)), places] += steps
        weight[places] = changes(rows) / steps[:, None]
    for column in (column for column in pipeline.columns if column.is_categorical):
        rows = np.tile(base, (len(column.places) + 1, 1))
        rows[:, column.places] = np.eye(len(rows), len(column.places))
        effects, unknown = changes(rows[:-1]), changes(rows[-1:])[0]
        require(
            np.isfinite(effects).all(),
            f"The {pipeline.name} refuses some of the target's categories in {column.name!r}. "
            'Fit its encoder with handle_unknown="ignore".',
        )
        # A row with a category that is new to the target has no indicator set. It gets what the
        # estimator gives a new category or, if the estimator refuses those, the average.
        weight[column.places] = effects - (
            unknown if np.isfinite(unknown).all() else effects.mean(0)
        )
    return weight, centre - base @ np.nan_to_num(weight)


def _moved(rows: Array, spread: Array, columns: list[Column]) -> Array:
    """Rows in which these columns have moved by a tenth of their spread, up to 100 times it."""
    places = [column.places[0] for column in columns]
    noise = np.random.default_rng(0).normal(size=(_TRIALS, len(places)))
    moved = rows[np.arange(_TRIALS) % len(rows)]
    moved[:, places] += noise * spread[places] * np.logspace(-1, 2, _TRIALS)[:, None]
    return moved
