"""A trained model with all that is needed to use it on new rows."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robust_transfer.adapter import full_precision
from robust_transfer.attacking import at_rest
from robust_transfer.config.convert import Converter
from robust_transfer.contracts import (
    Certifier,
    ChecksInputs,
    Inputs,
    NewRows,
    RefutingCertifier,
    Scoring,
    Task,
    Threat,
)
from robust_transfer.errors import InputError, require
from robust_transfer.evaluation.proofs import Proofs, prove, usable
from robust_transfer.evaluation.subject import Subject
from robust_transfer.evaluation.voting import Smoothed, abstains
from robust_transfer.experiment.reuse.conformal import Calibration, Tightest, why_not_calibrated
from robust_transfer.experiment.reuse.description import describe_model, smoothing_of
from robust_transfer.experiment.reuse.loading import load_folder
from robust_transfer.experiment.reuse.new_rows import read_rows
from robust_transfer.experiment.reuse.plugin_files import Plugins, recorded_registry
from robust_transfer.experiment.reuse.radius import certified_radii
from robust_transfer.experiment.reuse.threshold import Decision
from robust_transfer.nn.storage import read_description
from robust_transfer.randomness import isolated
from robust_transfer.registry import Registry

if TYPE_CHECKING:
    from robust_transfer.experiment.prepare.job import Job

Array = NDArray[Any]
_BATCH_SIZE = 256
_log = logging.getLogger("robust_transfer")


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model with its classes, its way of reading rows, and its threat. It can be pickled.

    `predict` does everything. The other methods take `x`, the rows as `read` encodes them.
    """

    model: nn.Module
    """It ends in the decision threshold, if there is one."""
    description: Mapping[str, Any]
    plugins: Plugins = ()
    trusted: bool = True
    calibration: Calibration | None = None

    @classmethod
    def of(cls, job: "Job", model: nn.Module, decision: Decision | None = None) -> Self:
        """A model that was just trained. `model` and `decision` are as `decide` returns them."""
        description, config = describe_model(job, decision), job.config
        if smoothing := smoothing_of(job):
            model = Smoothed(model, smoothing).eval()
        registered = {entry.cls for entry in job.registry.entries}
        if not all(type(c) in registered for c in (config.threat, *config.evaluation.certifiers)):
            description |= {"threat": config.threat, "certifiers": config.evaluation.certifiers}
        return cls(model, description)

    @classmethod
    def open(cls, folder: Path, plugins: Plugins = (), trusted: bool = True) -> Self:
        model = load_folder(folder, plugins, trusted)
        description, calibration = read_description(folder), Calibration.read(folder)
        return cls(model, description, tuple(plugins), trusted, calibration)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def registry(self) -> Registry:
        return recorded_registry(self.description["plugin_files"], self.plugins, self.trusted)

    @cached_property
    def threat(self) -> Threat:
        convert = Converter(self.registry).convert
        threat: Threat = convert(self.description["threat"], Threat, "The run's threat")
        return threat

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The classes' names. None for a regression."""
        names = self.description["classes"]
        return tuple(names) if names else None

    @property
    def decision(self) -> Decision | None:
        return Decision.stored_in(self.description)

    @property
    def inputs(self) -> Inputs:
        stored = self.description["inputs"]
        names = stored["names"] and tuple(stored["names"])
        return Inputs(tuple(stored["shape"]), names, tuple(stored["fixed"]), stored["encoding"])

    def read(self, rows: Any) -> NewRows:
        """Encode a DataFrame, an array, a tensor, a file, or a folder of images."""
        dataset, ends = self.description["dataset"], self.description.get("range")
        new, shape = read_rows(rows, dataset, self.inputs, ends, self.registry), self.inputs.shape
        require(len(new.x), "There are no rows to predict.")
        require(
            tuple(new.x.shape[1:]) == shape,
            f"The model takes rows of shape {shape}, not {tuple(new.x.shape[1:])}.",
        )
        require(new.x.isfinite().all(), "The rows hold NaN or infinite values.")
        return new

    def predict(
        self,
        rows: Any,
        *,
        certify: bool = True,
        radius: bool = False,
        coverage: float | None = None,
    ) -> pd.DataFrame:
        """One line a row. What was doubtful about the rows is also logged as warnings."""
        new = self.read(rows)
        for doubt in new.doubts:
            _log.warning("%s", doubt.message)
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        numbered = all(name.isascii() and name.isdigit() for name in new.names)
        names = [int(name) for name in new.names] if numbered else new.names
        columns: dict[str, Any] = {"row": names if index is None else list(index)}
        x, outputs = new.x, self.outputs(new.x)
        columns["label" if self.classes else "prediction"] = self._labels(outputs)
        if (tied := self.abstains(outputs)).any():
            _log.warning("The smoothed model abstains on %s of %s rows.", tied.sum(), len(x))
            columns["label"] = pd.Series(columns["label"], index, object).where(~tied, None)
        if coverage is not None:
            columns |= self._conformal_columns(outputs, coverage)
        if certify and self.classes:
            columns["stable"] = self.stable(x)
        elif certify:
            columns["lower"], columns["upper"] = self.interval(x)
        if self.classes:
            shares = zip(self.classes, self._probabilities(outputs).T, strict=True)
            columns |= {f"probability_{name}": share for name, share in shares}
        if radius:
            columns["radius"] = self.radius(x)
        return pd.DataFrame({**columns, "notes": self.notes(new, outputs)}, index=index)

    def outputs(self, x: Tensor) -> Array:
        """(rows, K), as `load`'s model returns them."""
        task = Task("new", x, torch.zeros(len(x)), self.classes)
        with self._evaluating():
            subject = Subject(self.model, task, _NO_THREAT, Scoring(task.kind), _BATCH_SIZE)
            outputs = subject.clean_outputs()
        require(outputs.isfinite().all(), "The model's outputs on these rows are not finite.")
        return outputs.numpy()

    def abstains(self, outputs: Array) -> Array:
        """Which rows of `outputs` a smoothed model gives no label."""
        if isinstance(self.model, Smoothed):
            return abstains(torch.from_numpy(outputs)).numpy()
        return np.zeros(len(outputs), bool)

    def notes(self, new: NewRows, outputs: Array) -> list[str]:
        marks = zip(new.marks(), self.abstains(outputs), strict=True)
        return ["; ".join(filter(None, [mark, "abstained" * bool(tied)])) for mark, tied in marks]

    def indices(self, x: Tensor) -> Array:
        """Each row's predicted class, as an index into `classes`."""
        return _indices(self.outputs(x))

    def labels(self, x: Tensor) -> Array:
        """Each row's class in the type that it had in the data, or a regression's output."""
        return self._labels(self.outputs(x))

    def probabilities(self, x: Tensor) -> Array:
        """(rows, classes): the softmax of the model's logits. A threshold does not change them."""
        return self._probabilities(self.outputs(x))

    def stable(self, x: Tensor) -> Array:
        """True where no allowed change can alter the label. False: no proof was found."""
        if isinstance(model := self.model, Smoothed):
            return self._voted(x, partial(model.certify, threat=self.threat)).numpy()
        proofs = self._prove(x, torch.from_numpy(self.outputs(x)), self.threat)
        return proofs.certified.numpy() if proofs else np.zeros(len(x), bool)

    def interval(self, x: Tensor) -> tuple[Array, Array]:
        """Ends between which a regression's output stays under every allowed change."""
        outputs = torch.from_numpy(self.outputs(x))
        if (proofs := self._prove(x, outputs, self.threat)) is None:
            return np.full(len(x), -np.inf), np.full(len(x), np.inf)
        centre, (down, up) = outputs[:, 0].double(), proofs.safe.clamp(max=0).T
        return (centre + down).numpy(), (centre - up).numpy()

    def radius(self, x: Tensor) -> Array:
        """An eps up to which each row is proved stable, within about 4% of the largest such.

        A regression is stable while its output stays within the run's tolerance.
        """
        tolerance = self.description.get("tolerance")
        require(
            self.classes or tolerance,
            "A regression has a radius only if its run set evaluation.tolerance.",
        )
        if isinstance(model := self.model, Smoothed):
            shares, inputs = self._voted(x, model.shares), Task("new", x, x, None).inputs
            return certified_radii(
                self.threat,
                len(x),
                lambda threat, rows, _: shares[rows] > model.needed_share(threat, inputs(rows)),
            ).numpy()
        outputs = torch.from_numpy(self.outputs(x))

        def certified(threat: Threat, rows: Tensor, quick: bool) -> Tensor:
            proofs = self._prove(x[rows], outputs[rows], threat, tolerance, quick)
            return proofs.certified if proofs else torch.zeros(len(rows), dtype=torch.bool)

        return certified_radii(self.threat, len(x), certified).numpy()

    def scores(self, x: Tensor, y: Tensor) -> Tensor:
        """The rows' conformal scores, as tight as the certifiers can make them.

        `y` holds a regression's labels, or class indices with -1 for a class that the model lacks.
        """
        require(not isinstance(self.model, Smoothed), why_not_calibrated(self.description))
        task = Task("calibration", x, y.clamp_min(0) if self.classes else y, self.classes)
        scoring, outputs = Tightest(task.kind), torch.from_numpy(self.outputs(x))
        proofs = self._proofs(Subject(self.model, task, self.threat, scoring, _BATCH_SIZE), outputs)
        if proofs is None:
            raise InputError("Calibration needs a certifier that applies to the model.")
        scores = -scoring.worst_margin(proofs.safe)
        return scores.where(y >= 0, torch.inf) if self.classes else scores

    def conformal(self, outputs: Array, coverage: float) -> Array:
        """Sets as (rows, classes) booleans, or a regression's intervals as (rows, 2)."""
        if self.calibration is None:
            raise InputError(why_not_calibrated(self.description))
        find = self.calibration.sets if self.classes else self.calibration.intervals
        return find(torch.from_numpy(outputs), coverage).numpy()

    def _conformal_columns(self, outputs: Array, coverage: float) -> dict[str, Any]:
        found = self.conformal(outputs, coverage)
        if not self.classes:
            return {"conformal_lower": found[:, 0], "conformal_upper": found[:, 1]}
        labels = self.description.get("labels") or self.classes
        return {"conformal_set": [list(compress(labels, members)) for members in found]}

    def _labels(self, outputs: Array) -> Array:
        if not self.classes:
            return outputs[:, 0].astype(np.float64)
        labels = self.description.get("labels") or self.classes
        own = np.array(labels, dtype=object if isinstance(labels[0], str) else None)
        return own[_indices(outputs)]

    def _probabilities(self, outputs: Array) -> Array:
        logits = torch.from_numpy(outputs).double()
        if logits.shape[1] == 1:
            shift = self.decision.shift if self.decision else 0.0
            logits = torch.cat([torch.zeros_like(logits), logits + shift], dim=1)
        return logits.softmax(dim=1).numpy()

    def _voted(self, x: Tensor, sample: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """What `sample(rows, labels)` finds for a smoothed model, and 0 where it abstains."""
        outputs = self.outputs(x)
        task = Task("new", x, torch.from_numpy(_indices(outputs)), self.classes)
        _check_inputs(self.threat, task)
        subject = Subject(self.model, task, self.threat, Scoring(task.kind), _BATCH_SIZE)
        with self._evaluating():
            found = [sample(rows, y) for _, rows, y in subject.batches(torch.arange(len(x)))]
        return torch.cat(found) * torch.from_numpy(~self.abstains(outputs))

    def _prove(
        self,
        x: Tensor,
        outputs: Tensor,
        threat: Threat,
        tolerance: float | None = None,
        quick: bool = False,
    ) -> Proofs | None:
        """Proofs that the predictions hold, or None if no certifier applies.

        `quick` uses only the first certifier, which under `auto` is the cheapest.
        """
        y = torch.from_numpy(_indices(outputs.numpy())) if self.classes else outputs[:, 0]
        task = Task("new", x, y, self.classes)
        scoring = Scoring(task.kind, None, tolerance)
        return self._proofs(Subject(self.model, task, threat, scoring, _BATCH_SIZE), outputs, quick)

    def _proofs(self, subject: Subject, outputs: Tensor, quick: bool = False) -> Proofs | None:
        _check_inputs(subject.threat, subject.task)
        with self._evaluating():
            certifiers, warnings = usable(self._certifiers, subject, self.registry)
            for warning in warnings if subject.threat is self.threat else ():
                _log.warning("%s", warning)
            if subject.threat is not self.threat:  # a radius would search each row many times
                certifiers[1:] = [
                    c for c in certifiers[1:] if not isinstance(c[1].certifier, RefutingCertifier)
                ]
            certifiers = certifiers[:1] if quick else certifiers
            return prove(subject, certifiers, outputs) if certifiers else None

    @cached_property
    def _certifiers(self) -> tuple[Certifier, ...]:
        stored = self.description.get("certifiers") or ["auto"]
        found: tuple[Certifier, ...] = Converter(self.registry).convert(
            stored, tuple[Certifier, ...], "The run's certifiers"
        )
        return found

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with torch.inference_mode(False), full_precision(), isolated(0), at_rest(self.model):
            yield


_NO_THREAT: Any = None
"""Clean outputs need no threat, and so no plugin that defines one."""


def _check_inputs(threat: Threat, task: Task) -> None:
    if isinstance(threat, ChecksInputs):
        threat.check(replace(task, x=torch.stack(task.x.aminmax(dim=0))).inputs())


def _indices(outputs: Array) -> Array:
    chosen: Array = outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0
    return chosen.astype(np.int64)
