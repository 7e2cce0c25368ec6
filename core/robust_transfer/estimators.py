"""The table workflow as scikit-learn estimators. They need no store and no test rows."""

import logging
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from robust_transfer.adapter import private_copy
from robust_transfer.auxiliary.overlap import SeenRows
from robust_transfer.contracts import Task
from robust_transfer.errors import require
from robust_transfer.experiment.reuse.conformal import Calibration
from robust_transfer.experiment.running.untracked import train_untracked

Array = NDArray[Any]
_THREAT = {"name": "linf", "eps": 0.1, "units": "std"}
_LABEL, _TASK = "<y>", "<task>"
_log = logging.getLogger("robust_transfer")


class _RobustTransfer(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        threat: Any = None,
        *,
        target_task: Any = None,
        algorithm: Any = None,
        categorical: Sequence[Any] = (),
        config: Mapping[str, Any] | None = None,
        plugins: Sequence[str | Path] = (),
        random_state: Any = 0,
    ) -> None:
        self.threat = threat
        self.target_task = target_task
        self.algorithm = algorithm
        self.categorical = categorical
        self.config = config
        self.plugins = plugins
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any, task: Any = None) -> Self:
        """Learn from the target's rows and from those of the other tasks.

        `task` gives each row's task, or is the name of the column of `X` that does. Without it,
        every row is the target's.
        """
        require(y is not None, "fit requires y to be passed, but the target y is None.")
        require(
            (task is None) == (self.target_task is None),
            "Give both target_task and fit(X, y, task=...), or neither.",
        )
        self._task_column = task if isinstance(task, str) else None
        task = _task_of(X, task)
        table, y = self._table(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(table, y, task)
        require(not pd.isna(y).any(), "y holds missing values, such as NaN.")
        require(len(y) > 1, "It cannot learn from 1 sample.")
        labels, settings = self._learn_labels(y)
        data = {
            "name": "table",
            "label_column": _LABEL,
            "categorical": [_column_name(table, key) for key in self.categorical],
            "missing": "impute",
        }
        if not hasattr(self, "feature_names_in_"):  # no column of an array is taken for an index
            data["columns"] = list(table.columns)
        table[_LABEL] = labels
        if task is not None:
            table[_TASK] = pd.Series(task).reset_index(drop=True)
            data |= {"task_column": _TASK, "target_task": str(self.target_task)}
        own = {"data": data, "threat": self.threat or _THREAT, "seed": self._seed()}
        own |= {"algorithm": self.algorithm} if self.algorithm else {}
        layers = (own, settings, self.config or {}, {"data": {"frame": table}})
        self.predictor_, self.warnings_ = train_untracked(layers, self.plugins)
        for warning in self.warnings_:
            _log.warning("%s", warning)
        # In double precision, a row's scores do not depend on which rows come with it.
        self._exact = self.predictor_
        if not self.predictor_.description["smoothed"]:  # whose noise would be drawn differently
            self._exact = replace(self._exact, model=private_copy(self._exact.model).double())
        return self

    def calibrate(self, X: Any, y: Any, task: Any = None, *, allow_repeats: bool = False) -> Self:
        """Prepare conformal predictions from labelled rows of the target that `fit` did not see.

        `task` is as in `fit`; rows of other tasks are left out. Rows that equal one of `fit`'s are
        refused, unless `allow_repeats` says that they are fresh draws that repeat by chance.
        """
        check_is_fitted(self)
        table, y = self._table(X), column_or_1d(y, warn=True)
        if task is None and self._task_column in getattr(X, "columns", ()):
            task = self._task_column
        task = _task_of(X, task)
        check_consistent_length(table, y, task)
        require(not pd.isna(y).any(), "y holds missing values, such as NaN.")
        if task is not None:
            own = (pd.Series(task).astype(str) == str(self.target_task)).to_numpy()
            require(own.any(), f"No calibration row is of the target task {self.target_task!r}.")
            table, y = table[own], y[own]
        x, labels, predictor = self._read(table), self._encode_labels(y), self.predictor_
        rows = Task("calibration", x, labels, None)
        repeats = SeenRows.carried_by(predictor.model).count(rows, predictor.inputs)
        require(
            allow_repeats or not repeats,
            f"{repeats:,} of the {len(x):,} calibration rows equal a row that the model learnt "
            "from, which would make its conformal predictions too narrow. Calibrate on rows that "
            "were kept out of fit. If these were, and repeat by chance, pass allow_repeats=True.",
        )
        self.predictor_ = replace(predictor, calibration=Calibration(predictor.scores(x, labels)))
        return self

    def notes(self, X: Any) -> Array:
        """For each row, a text on what was imputed, unknown or far outside the training range."""
        check_is_fitted(self)
        rows = self.predictor_.read(self._table(X))
        return np.array(self.predictor_.notes(rows, self._exact.outputs(rows.x)), dtype=object)

    def _learn_labels(self, y: Array) -> tuple[Any, dict[str, Any]]:
        """The label column, and the settings that go with it."""
        raise NotImplementedError

    def _encode_labels(self, y: Array) -> Tensor:
        raise NotImplementedError

    def _conformal(self, X: Any, coverage: float) -> Array:
        x = self._encode(X)
        require(
            self.predictor_.calibration,
            "Conformal predictions need calibrate(X, y) first, on rows that fit did not see.",
        )
        return self.predictor_.conformal(self._exact.outputs(x), coverage)

    def _seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _table(self, X: Any, reset: bool = False) -> pd.DataFrame:
        """The features under the names that the model knows them by."""
        if hasattr(X, "to_pandas"):
            X = X.to_pandas()
        if isinstance(X, pd.DataFrame):
            X = X.drop(columns=[self._task_column] if self._task_column else [], errors="ignore")
            require(len(X) and len(X.columns), f"X is empty: its shape is {X.shape}.")
        else:
            mixed = isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U"
            X = check_array(X, dtype=object if mixed else None, ensure_all_finite=False)
        validate_data(self, X, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(X.shape[1])])
        table = pd.DataFrame(X).set_axis(list(names), axis=1).reset_index(drop=True)
        return table.infer_objects()

    def _encode(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return self._read(self._table(X))

    def _read(self, table: pd.DataFrame) -> Tensor:
        rows = self.predictor_.read(table)
        for doubt in rows.doubts:
            _log.warning("%s", doubt.message)
        return rows.x


def _task_of(X: Any, task: Any) -> Any:
    """Each row's task, where `task` may be the name of a column."""
    if not isinstance(task, str):
        return task
    require(task in getattr(X, "columns", ()), f"X has no column {task!r} to give the task.")
    return X[task]


def _column_name(table: pd.DataFrame, key: Any) -> str:
    if not isinstance(key, numbers.Integral):
        return str(key)
    require(0 <= int(key) < table.shape[1], f"categorical: X has no column {key}.")
    return str(table.columns[key])


class RobustTransferClassifier(ClassifierMixin, _RobustTransfer):  # type: ignore[misc]
    """A classifier for one task that also learns from related tasks, and resists a threat.

    Parameters
    ----------
    threat : dict, default=None
        The changes to resist, as in a config. None lets every number move by 0.1 standard
        deviations.
    target_task : default=None
        The task to predict for. The other tasks are its sources.
    algorithm : str or dict, default=None
        The algorithm, as in a config. None chooses one that suits the data.
    categorical : list of names or positions, default=()
        Columns that hold categories although they look like numbers. Other text columns are
        categories already.
    config : dict, default=None
        Any other keys of a config, such as `auxiliary` or `loss`.
    plugins : list of paths, default=()
        Plugin files to load.
    random_state : int, RandomState or None, default=0
        Decides every random choice in training.
    threshold : float, default=None
        With two classes, predict `pos_label` when its probability is above this.
    recall : float, default=None
        Choose that threshold by cross-validation, so that this share of `pos_label` is found.
    pos_label : default=None
        The class that `threshold` and `recall` refer to. None means `classes_[1]`.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted and in their own type.
    warnings_ : list of str
        What `fit` found doubtful. Each warning is also logged.
    """

    def __init__(
        self,
        threat: Any = None,
        *,
        target_task: Any = None,
        algorithm: Any = None,
        categorical: Sequence[Any] = (),
        config: Mapping[str, Any] | None = None,
        plugins: Sequence[str | Path] = (),
        random_state: Any = 0,
        threshold: float | None = None,
        recall: float | None = None,
        pos_label: Any = None,
    ) -> None:
        super().__init__(
            threat,
            target_task=target_task,
            algorithm=algorithm,
            categorical=categorical,
            config=config,
            plugins=plugins,
            random_state=random_state,
        )
        self.threshold = threshold
        self.recall = recall
        self.pos_label = pos_label

    def predict(self, X: Any) -> Array:
        """Each row's label."""
        x = self._encode(X)
        labels: Array = self.classes_[self._places()[self._exact.indices(x)]]
        return labels

    def predict_proba(self, X: Any) -> Array:
        """The probabilities (rows, classes), in the order of `classes_`. No threshold applies."""
        x = self._encode(X)
        shares = np.zeros((len(x), len(self.classes_)))
        shares[:, self._places()] = self._exact.probabilities(x)
        return shares

    def predict_set(self, X: Any, coverage: float = 0.9) -> Array:
        """Conformal sets, as booleans (rows, classes) in the order of `classes_`.

        A set holds the true label with probability `coverage`, even if its row was attacked. Call
        `calibrate` first.
        """
        found = self._conformal(X, coverage)
        members = np.zeros((len(found), len(self.classes_)), bool)
        members[:, self._places()] = found
        return members

    def certify(self, X: Any) -> Array:
        """For each row, whether it is proved that no allowed change alters its prediction."""
        x = self._encode(X)
        return self.predictor_.stable(x)

    def certified_radius(self, X: Any) -> Array:
        """For each row, an eps up to which its prediction is proved not to change."""
        x = self._encode(X)
        return self.predictor_.radius(x)

    def _learn_labels(self, y: Array) -> tuple[Any, dict[str, Any]]:
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        require(len(self.classes_) > 1, "y has only 1 class.")
        # A table's reader would join `a` with `A`, and take `NA` for a missing value.
        self._names = [f"{index}: {label}".strip() for index, label in enumerate(self.classes_)]
        settings: dict[str, Any] = {"data": {"kind": "classification"}}
        if self.threshold is not None or self.recall is not None:
            labels = self.classes_.tolist()
            positive = labels[-1] if self.pos_label is None else self.pos_label
            require(positive in labels, f"pos_label={positive!r} is not one of {labels}.")
            settings["decision"] = {
                "threshold": self.threshold,
                "recall": self.recall,
                "positive": self._names[labels.index(positive)],
            }
        return pd.Categorical.from_codes(codes, self._names), settings

    def _encode_labels(self, y: Array) -> Tensor:
        known = {label: i for i, label in enumerate(self.classes_[self._places()].tolist())}
        codes = torch.tensor([known.get(label, -1) for label in y.tolist()])
        require((codes >= 0).any(), f"y holds none of the classes {list(known)}.")
        return codes

    def _places(self) -> Array:
        """Where each of the model's classes is in `classes_`."""
        return np.array([int(name.partition(":")[0]) for name in self.predictor_.classes or ()])


class RobustTransferRegressor(RegressorMixin, _RobustTransfer):  # type: ignore[misc]
    """A regressor for one task that also learns from related tasks, and resists a threat.

    It takes the parameters of `RobustTransferClassifier`, except `threshold`, `recall` and
    `pos_label`. After `fit`, it has `warnings_` too.
    """

    def predict(self, X: Any) -> Array:
        """Each row's prediction."""
        x = self._encode(X)
        return self._exact.labels(x)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Conformal intervals, as their lower and upper ends (rows, 2).

        An interval holds the true label with probability `coverage`, even if its row was attacked.
        Call `calibrate` first.
        """
        return self._conformal(X, coverage)

    def certified_interval(self, X: Any) -> Array:
        """The ends (rows, 2) between which each prediction stays under every allowed change."""
        x = self._encode(X)
        return np.stack(self.predictor_.interval(x), axis=1)

    def certify(self, X: Any, tolerance: float | None = None) -> Array:
        """For each row, whether no allowed change moves its prediction by more than `tolerance`.

        The default is `config={"evaluation": {"tolerance": ...}}`.
        """
        check_is_fitted(self)
        tolerance = self.predictor_.description["tolerance"] if tolerance is None else tolerance
        require(tolerance is not None, "Give certify a tolerance, or use certified_interval.")
        x = self._encode(X)
        (lower, upper), centre = self.predictor_.interval(x), self._exact.labels(x)
        within: Array = np.maximum(centre - lower, upper - centre) <= tolerance
        return within

    def _learn_labels(self, y: Array) -> tuple[Any, dict[str, Any]]:
        values = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        return values, {"data": {"kind": "regression"}}

    def _encode_labels(self, y: Array) -> Tensor:
        return torch.tensor(self._learn_labels(y)[0])
