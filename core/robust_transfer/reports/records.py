"""What the store holds about runs, read into plain values."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml
from numpy.typing import NDArray

from robust_transfer.errors import InputError, require_format
from robust_transfer.reports.settings import TRAINED_UNDER, flatten, part, threat_name

if TYPE_CHECKING:
    from mlflow.entities import Run

    from robust_transfer.tracking.store import Store

READS_FORMAT = 1
_PARENT = "mlflow.parentRunId"
_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
Reader = Callable[[str], bytes | None]


@dataclass(frozen=True, eq=False)
class RunRecord:
    """One model and its figures."""

    run_id: str
    method: str
    """A baseline's label, the name of a model that was trained elsewhere, or the algorithm."""
    seed: int
    settings: Mapping[str, Any]
    metrics: Mapping[str, float]
    details: Mapping[str, Any]
    fingerprints: Mapping[str, str]
    """Of all the `data`, and of the `test` rows."""
    versions: Mapping[str, str] = field(default_factory=dict)
    bounds: tuple[Mapping[str, Any], ...] = ()
    warnings: tuple[str, ...] = ()
    baselines: tuple[str, ...] = ()
    """The ids of its baselines."""
    read: Reader = lambda name: None
    is_baseline: bool = False
    given: tuple[str, ...] = ()
    """The keys that the user set."""
    evaluations: tuple[str, ...] = ()
    """The runs that this record joins, if the model was evaluated more than once."""
    joined: dict[str, NDArray[np.float64]] | None = None
    """The rows' outcomes over all of those runs."""

    @property
    def trained_in(self) -> str:
        return str(self.details.get("evaluation_of", self.run_id))

    @property
    def split(self) -> str:
        """Where its figures come from: `test` rows, or `cv` for cross-validation."""
        return "test" if self.details["test_rows"] else "cv"

    @property
    def known_error(self) -> float | None:
        """The share of test rows that are known to be wrong: under attack, if any attack ran."""
        clean = self.metrics.get("target/test/clean_error")
        return self.metrics.get("target/test/attacked_error", clean)

    @cached_property
    def outcomes(self) -> dict[str, NDArray[np.float64]]:
        """Each test row's figures, such as `attacked_error`. Empty if the table is damaged."""
        if self.joined is not None:
            return self.joined
        try:
            header, *lines = csv.reader(io.StringIO((self.read("rows.csv") or b"").decode()))
            columns = dict(zip(header, zip(*lines, strict=True), strict=True))
            names = {"wrong": "clean_error", "broken": "attacked_error"}
            names |= {name: name for name in header if name.endswith("_loss")}
            found = {
                new: np.array(columns[old], float) for old, new in names.items() if old in header
            }
            if "certified" in header:
                found["certified_error"] = 1 - np.array(columns["certified"], float)
        except (ValueError, csv.Error):
            return {}
        return found if len(lines) == self.details["test_rows"] else {}


@dataclass(frozen=True)
class StudyRecord:
    name: str
    verdict: str
    summary: str
    figure: bytes | None
    warnings: tuple[str, ...] = ()


@dataclass
class Selection:
    """The runs to report on, oldest first, and a sentence about each that had to be left out."""

    runs: list[RunRecord] = field(default_factory=list)
    studies: list[StudyRecord] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def select(
    store: "Store", roots: Iterable["Run"], *, baselines: bool = True, ending: str | None = None
) -> Selection:
    """These runs with their baselines, and the runs nested in any sweep or study among them.

    `ending` is a run that still counts as going on, though its files are complete.
    """
    from robust_transfer.tracking.files import RunFiles  # slow to import

    unique = {run.info.run_id: run for run in roots}
    queue, seen, selection = list(unique.values()), set(unique), Selection()
    dated: list[tuple[int, RunRecord]] = []
    studies: list[tuple[StudyRecord, str]] = []
    while queue:
        run = queue.pop(0)
        info, tags, read = run.info, run.data.tags, RunFiles(store, run).read
        name, nested = f"{info.run_name} ({info.run_id})", []
        try:
            study = _document(read, "study.json")
            if study is not None:
                verdict, summary = str(study.get("verdict", "")), str(study.get("summary", ""))
                doubts = tuple(map(str, study.get("warnings") or ()))
                found = StudyRecord(info.run_name, verdict, summary, read("rate.png"), doubts)
                studies.append((found, info.run_id))
            if study is not None or "sweep" in tags:
                nested = store.tagged({_PARENT: info.run_id})
            elif "plan" in tags:
                selection.left_out.append(f"The run {name} is left out: it is a plan, not a model.")
            elif info.status == "RUNNING" and info.run_id != ending:
                selection.left_out.append(f"The run {name} is left out: it is still going on.")
            elif record := _record(run, read):
                if origin := tags.get("evaluation_of"):
                    record = _as_evaluation(store, record, origin)
                dated.append((info.start_time, record))
                wanted = (each for each in record.baselines if baselines and each not in seen)
                nested = [store.get(run_id) for run_id in wanted]
            else:
                why = f" {tags['error']}" if "error" in tags else ""
                selection.left_out.append(
                    f"The run {name} is left out: it is {info.status} and has no result.{why}"
                )
        except InputError as error:
            selection.left_out.append(f"The run {name} could not be read in full: {error}")
        fresh = [n for n in nested if n.info.run_id not in seen]
        queue += [n for n in fresh if n.info.lifecycle_stage == "active"]
        seen.update(n.info.run_id for n in fresh)
    names = [study.name for study, _ in studies]
    selection.studies = [
        replace(study, name=f"{study.name} ({run_id})") if names.count(study.name) > 1 else study
        for study, run_id in studies
    ]
    selection.runs = [record for _, record in sorted(dated, key=lambda pair: pair[0])]
    return selection


def _as_evaluation(store: "Store", record: RunRecord, origin_id: str) -> RunRecord:
    """A model that met this threat only afterwards must not pass for one trained against it."""
    from robust_transfer.tracking.files import RunFiles  # slow to import

    origin = None
    with suppress(InputError):  # it may have been removed
        run = store.get(origin_id)
        origin = _record(run, RunFiles(store, run).read)
    if origin is None:
        return replace(record, settings={**record.settings, TRAINED_UNDER: f"run {origin_id}"})
    # Its data may lie elsewhere by now, and a later release adds keys, but the model is the same.
    changeable = ("threat", "evaluation", "decision")
    theirs = part(origin.settings, *changeable)
    settings = {key: value for key, value in origin.settings.items() if key not in theirs}
    settings |= part(record.settings, *changeable)
    settings = {k: v for k, v in settings.items() if v is not None or k in origin.settings}
    if part(origin.settings, "threat") != part(settings, "threat"):
        settings[TRAINED_UNDER] = threat_name(origin.settings)
    return replace(
        record,
        method=origin.method,
        settings=settings,
        is_baseline=origin.is_baseline,
        given=origin.given,
    )


def _document(read: Reader, name: str) -> dict[str, Any] | None:
    if (content := read(name)) is None:
        return None
    try:
        is_yaml = name.endswith(".yaml")
        document = yaml.load(content, _YAML) if is_yaml else json.loads(content)
    except (ValueError, yaml.YAMLError):
        document = None
    if not isinstance(document, dict):
        raise InputError(f"its {name} is damaged.")
    return document


def _record(run: "Run", read: Reader) -> RunRecord | None:
    if (result := _document(read, "result.json")) is None:
        return None
    require_format(result.get("format"), READS_FORMAT, "its result")
    config, origin = _document(read, "config.yaml"), _document(read, "provenance.json")
    if config is None or origin is None:
        raise InputError("it lacks config.yaml or provenance.json.")
    require_format(origin.get("format"), READS_FORMAT, "its provenance")
    try:
        # A threat in standard deviations is stored in raw units, which change with the seed.
        settings = flatten({**config, "threat": origin.get("threat", config["threat"])})
        details, tags = result["details"], run.data.tags
        if missing := {"test_rows", "threat", "delta"} - details.keys():
            raise KeyError(*missing)
        files = {PurePath(file["path"]).name: file["sha256"] for file in origin["plugin_files"]}
        return RunRecord(
            run_id=run.info.run_id,
            method=tags.get("baseline") or details.get("outside_model") or details["algorithm"],
            seed=config["seed"],
            settings=settings,
            metrics={k: float(v) for k, v in result["metrics"].items() if v is not None},
            details=details,
            fingerprints={key: origin["fingerprints"][key] for key in ("data", "test")},
            versions={**origin["packages"], **origin["plugins"], **files},
            bounds=tuple(result["bounds"]),
            warnings=tuple(result["warnings"]),
            baselines=tuple(each["run_id"] for each in result["baselines"].values()),
            read=read,
            is_baseline="baseline" in tags,
            given=() if "baseline" in tags else tuple(origin.get("given", ())),
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its files are damaged ({error!r}).") from None
