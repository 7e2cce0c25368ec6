"""A stored model's predictions for new rows, with what can be proved about each."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_transfer.attacking import at_rest
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import Certifier, Inputs, Scoring, Task, Threat
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation.proofs import OBSERVED_ROUNDING, ROUNDING, prove, usable
from robust_transfer.evaluation.subject import Subject, outputs_of, placement
from robust_transfer.experiment.reuse.loading import load_folder, recorded_registry
from robust_transfer.nn.storage import read_description
from robust_transfer.randomness import isolated
from robust_transfer.registry import Registry

if TYPE_CHECKING:
    import pandas as pd

_BATCH_SIZE = 256
_log = logging.getLogger("robust_transfer")


@dataclass(frozen=True, eq=False)
class StoredModel:
    """A run's model with its classes, its way of reading rows, and the threat that it faced."""

    model: nn.Module
    description: Mapping[str, Any]
    registry: Registry

    @classmethod
    def open(cls, folder: Path, plugins: Sequence[str | Path] = ()) -> "StoredModel":
        description = read_description(folder)
        registry = recorded_registry(description["plugin_files"], plugins)
        return cls(load_folder(folder, plugins), description, registry)

    @property
    def inputs(self) -> Inputs:
        stored = self.description["inputs"]
        names = stored["names"] and tuple(stored["names"])
        return Inputs(tuple(stored["shape"]), names, tuple(stored["fixed"]), stored["encoding"])

    @property
    def threat(self) -> Threat:
        threat: Threat = Converter(self.registry).convert(
            self.description["threat"], Threat, "The run's threat"
        )
        return threat

    def read(self, path: Path) -> tuple[Tensor, list[str]]:
        """Rows and their names, read as the run's dataset read its own, or else as arrays."""
        require(path.exists(), f"There is no file {path}.")
        name, known = self.description["dataset"], self.registry.names("dataset")
        dataset: Any = self.registry.find("dataset", name) if name in known else None
        encoded = self.inputs.names and path.suffix.casefold() in (".npy", ".npz")
        if encoded or not hasattr(dataset, "read_inputs"):
            dataset = self.registry.find("dataset", "arrays")
        x, names = dataset.read_inputs(path, self.inputs)
        return x, names

    def columns(self, x: Tensor, certify: bool = True) -> dict[str, list[Any]]:
        """`label` and `stable`; for regression `prediction`, `lower` and `upper`.

        `stable` is true where no allowed change can alter the label. False means only that no proof
        was found. Every allowed change keeps a regression's output between `lower` and `upper`.
        """
        classes, shape = self.description["classes"], self.inputs.shape
        require(len(x), "There are no rows to predict.")
        require(
            tuple(x.shape[1:]) == shape,
            f"The model takes rows of shape {shape}, not {tuple(x.shape[1:])}.",
        )
        x = x if x.dtype == torch.uint8 else x.to(placement(self.model, x)[1])
        require(x.isfinite().all(), "The rows hold NaN or infinite values.")
        threat, names = self.threat, classes and tuple(classes)
        task = Task("new", x, torch.zeros(len(x)), names)
        if hasattr(threat, "check"):
            threat.check(Task("ends", torch.stack(x.aminmax(dim=0)), task.y[:2], None).inputs())
        with torch.inference_mode(False), isolated(0), at_rest(self.model):
            scoring = Scoring(task.kind)
            outputs = Subject(self.model, task, threat, scoring, _BATCH_SIZE).clean_outputs()
            require(outputs.isfinite().all(), "The model's outputs on these rows are not finite.")
            y = outputs[:, 0]
            if classes:
                y = (y > 0).long() if outputs.shape[1] == 1 else outputs.argmax(dim=1)
            result: dict[str, list[Any]] = {"prediction": y.tolist()}
            if classes:
                result = {"label": [classes[index] for index in y.tolist()]}
            if not certify:
                return result
            subject = Subject(self.model, Task("new", x, y, names), threat, scoring, _BATCH_SIZE)
            return result | self._proved(subject, outputs)

    def _proved(self, subject: Subject, outputs: Tensor) -> dict[str, list[Any]]:
        stored = self.description.get("certifiers") or ["auto"]
        entries = Converter(self.registry).convert(stored, tuple[Certifier, ...], "certifiers")
        certifiers, warnings = usable(entries, subject, self.registry)
        for warning in warnings:
            _log.warning("%s", warning)
        proofs = prove(subject, certifiers, outputs) if certifiers else None
        rows = len(outputs)
        if subject.task.classes:
            return {"stable": proofs.certified.tolist() if proofs else [False] * rows}
        if proofs is None:
            return {"lower": [-np.inf] * rows, "upper": [np.inf] * rows}
        with torch.no_grad():
            batches = subject.batches(torch.arange(rows))
            exact = torch.cat([outputs_of(proofs.exact_model, x.double()) for _, x, _ in batches])
        centre, reach = outputs.double(), -proofs.lower.clamp(max=0)
        rounding = (exact - centre).abs()
        rounding = OBSERVED_ROUNDING * rounding.maximum(rounding.median())
        reach = reach + ROUNDING * (centre.abs() + reach) + rounding
        ends = (centre[:, 0] - reach[:, 0], centre[:, 0] + reach[:, 1])
        return {"lower": ends[0].tolist(), "upper": ends[1].tolist()}

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> "pd.DataFrame":
        """MLflow's entry point: an array of raw inputs, or a DataFrame with the table's columns."""
        import pandas as pd  # slow to import

        frame = model_input if isinstance(model_input, pd.DataFrame) else None
        if frame is not None and "columns" in self.inputs.encoding:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "rows.parquet"
                frame.rename(columns=str).to_parquet(path, index=False)
                x, _ = self.read(path)
            require(len(x) == len(frame), "The DataFrame has empty rows.")
        else:
            try:
                values = np.array(model_input)
                x = torch.from_numpy(values if values.dtype == np.uint8 else values.astype(float))
            except (TypeError, ValueError) as error:
                raise InputError(f"The rows must be an array of numbers: {error}") from error
            require(x.ndim > 1, f"The rows must have shape (rows, ...), not {tuple(x.shape)}.")
            with tempfile.TemporaryDirectory() as folder:
                np.save(Path(folder) / "rows.npy", x.numpy())
                x, _ = self.read(Path(folder) / "rows.npy")
        return pd.DataFrame(self.columns(x), index=None if frame is None else frame.index)


def open_run(
    run_id: str, tracking_uri: str | None = None, plugins: Sequence[str | Path] = ()
) -> StoredModel:
    from robust_transfer.tracking.store import Store  # slow to import

    with Store(tracking_uri, create=False).artifact(run_id, "model") as folder:
        return StoredModel.open(folder, plugins)


def _load_pyfunc(path: str) -> StoredModel:
    """What `mlflow.pyfunc.load_model` calls."""
    return StoredModel.open(Path(path))
