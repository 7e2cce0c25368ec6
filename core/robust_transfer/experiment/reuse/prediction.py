"""The ways to ask a stored model for predictions: from Python, and through MLflow."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from robust_transfer.experiment.reuse.loading import model_folder
from robust_transfer.experiment.reuse.plugin_files import Plugins
from robust_transfer.experiment.reuse.predictor import Predictor


def predict(
    run_id_or_folder: str | Path,
    rows: Any,
    *,
    certify: bool = True,
    radius: bool = False,
    coverage: float | None = None,
    tracking_uri: str | None = None,
    plugins: Plugins = (),
) -> pd.DataFrame:
    """Predict new rows with a trained model, and say which predictions are provably stable.

    A classifier's table has the columns `row`, `label`, `stable` and a `probability_CLASS` for each
    class. `stable` is true where it is proved that no change within the run's threat alters the
    label. A regression's has `row`, `prediction`, and the ends `lower` and `upper` between which
    the prediction is proved to stay. The last column, `notes`, says what was imputed, resized,
    unknown or far outside the training range.

    Parameters
    ----------
    run_id_or_folder
        The id of a run, or a folder that holds a stored model.
    rows
        A DataFrame, an array, a tensor, a file, or a folder of images.
    certify
        False skips the proofs.
    radius
        Whether to add the largest eps at which each row is proved stable.
    coverage
        A probability such as 0.9. It adds `conformal_set`, or `conformal_lower` and
        `conformal_upper`, which hold the true label with that probability, even if the row was
        changed within the threat.
    tracking_uri
        The store that holds the run. The default is `MLFLOW_TRACKING_URI`, or else `./mlruns`.
    plugins
        Plugin files to use in place of the run's own, if those have changed or moved.
    """
    with opened(run_id_or_folder, tracking_uri, plugins) as predictor:
        return predictor.predict(rows, certify=certify, radius=radius, coverage=coverage)


@contextmanager
def opened(source: str | Path, tracking_uri: str | None, plugins: Plugins) -> Iterator[Predictor]:
    """If the block needs a plugin file that has changed, the error says where its copy is."""
    with model_folder(source, tracking_uri, plugins) as (folder, trusted):
        yield Predictor.open(folder, plugins, trusted)


@dataclass(frozen=True)
class _MlflowModel:
    predictor: Predictor

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """A request holds rows. Text in it is never taken for the name of a file."""
        rows = model_input if isinstance(model_input, pd.DataFrame) else np.asarray(model_input)
        options = {
            key: bool(v) for key, v in (params or {}).items() if key in ("certify", "radius")
        }
        coverage = (params or {}).get("coverage") or None
        return self.predictor.predict(rows, **options, coverage=coverage).drop(columns="row")


def _load_pyfunc(path: str) -> _MlflowModel:
    """What `mlflow.pyfunc.load_model` calls."""
    return _MlflowModel(Predictor.open(Path(path)))
