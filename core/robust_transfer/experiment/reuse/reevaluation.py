"""A run's saved model under another threat or other attacks, as a linked run."""

import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, make_dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from robust_transfer.auxiliary.classes import misordered
from robust_transfer.config.convert import Converter, dump
from robust_transfer.config.layers import Layer, parse_override, read, walk
from robust_transfer.config.runtime import TrackingConfig
from robust_transfer.config.schema import Config
from robust_transfer.contracts import Setup, Tasks
from robust_transfer.errors import InputError, choices, require, require_format
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import Job, load_tasks
from robust_transfer.experiment.prepare.checks import check_evaluation, every_task
from robust_transfer.experiment.prepare.provenance import FORMAT, fingerprint
from robust_transfer.experiment.prepare.streamed import fully_checked
from robust_transfer.experiment.prepare.threats import (
    fit_threat,
    threat_advice,
    with_rounding_doubts,
)
from robust_transfer.experiment.results.attack_ranking import rank_attacks
from robust_transfer.experiment.results.calibration import store_calibration
from robust_transfer.experiment.results.findings import (
    held_out_details,
    held_out_metrics,
    held_out_plan,
    write_held_out,
)
from robust_transfer.experiment.results.measure import (
    compare_with_baselines,
    plan_of,
    split_metrics,
)
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.reuse.description import describe_evaluation, smoothing_of
from robust_transfer.experiment.reuse.loading import load_folder, run_folder
from robust_transfer.experiment.reuse.plugin_files import left_out, recorded_registry
from robust_transfer.experiment.reuse.threshold import Decision, as_trained
from robust_transfer.experiment.running.decision import settle
from robust_transfer.experiment.running.lifecycle import ending, interruptible
from robust_transfer.experiment.running.names import evaluation_name
from robust_transfer.experiment.running.progress import showing
from robust_transfer.experiment.running.ranks import check_device, world_of
from robust_transfer.experiment.running.recording import publish, record_inputs
from robust_transfer.experiment.running.saving import store_plugin_files
from robust_transfer.nn import is_affine
from robust_transfer.nn.storage import amend_description, read_description, save_model
from robust_transfer.registry import Entry, Owner, Registry
from robust_transfer.reports import store_page
from robust_transfer.reports.records import RunRecord, select

if TYPE_CHECKING:
    from robust_transfer.tracking.store import Store

_EVALUATION_KEYS = (
    "attacks",
    "certifiers",
    "delta",
    "tolerance",
    "curve",
    "batch_size",
    "tight_calibration",
)
_CHANGEABLE = (
    "threat",
    "decision",
    *(f"evaluation.{key}" for key in _EVALUATION_KEYS),
    "data",
    "experiment",
    "tracking",
    "trainer.accelerator",
)
# What only training uses, or what only holds for the threat that the model was trained against.
_UNUSED: dict[str, Any] = {
    "bounds": [],
    "baselines": {},
    "trainer": {"accelerator": "auto", "devices": 1, "num_nodes": 1},
}
_WRAPPERS = ("decision", "smoothed")
_log = logging.getLogger("robust_transfer")


def reevaluate(
    run_id: str,
    overrides: Sequence[str] = (),
    *,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
) -> Result:
    """Evaluate a run's model again on the same rows. The new run holds a copy of the model."""
    changes = _changes(overrides)
    store = _store(changes)
    stored = store.get(run_id)
    run_id, tags = stored.info.run_id, stored.data.tags
    with run_folder(store, run_id, plugins) as folder:
        model, description = load_folder(folder, plugins), read_description(folder)
        if description.get("smoothed"):  # its noise stays as it is, whatever the threat
            model = as_trained(model, description)
            changes = [
                Layer.of({"evaluation": {"certifiers": description["certifiers"]}}),
                *changes,
            ]
        as_is = description["inputs"]["encoding"].get("bytes") == "as_is"
        job = _job(store, run_id, changes, plugins, is_affine(model), as_is)
        decision, doubts = Decision.stored_in(description), list[str]()
        if any("decision" in change.values for change in changes):
            model = as_trained(model, description) if decision else model
            decision = settle(job, model, doubts)
            model = decision.applied_to(model) if decision else model
        job = replace(job, warnings=(*job.warnings, *doubts))
        # An evaluation of an evaluation is linked to the run that trained the model.
        links = {"evaluation_of": tags.get("evaluation_of", run_id)}
        if outside := tags.get("outside_model"):
            links["outside_model"] = outside
        name = evaluation_name(changes, stored.info.run_name)

        def write_model(copy: Path) -> None:
            shutil.copytree(folder, copy)
            described = description | _described(job, decision, description)
            if any((described[key] or 0) != (description.get(key) or 0) for key in _WRAPPERS):
                save_model(copy, model, described)
            else:
                amend_description(copy, described)
            store_plugin_files(copy, job)

        return track_evaluation(store, job, model, decision, name, links, write_model, progress)


def track_evaluation(
    store: "Store",
    job: Job,
    model: nn.Module,
    decision: Decision | None,
    default_name: str,
    links: dict[str, str],
    write_model: Callable[[Path], object],
    progress: bool,
    notes: Sequence[str] = (),
) -> Result:
    """Attack and certify the model as a run of its own. `links` says where the model came from."""
    for warning in job.warnings:
        _log.warning("%s", warning)
    given, outside = job.config.tracking.run_name, links.get("outside_model")
    name, experiment = given or default_name, job.config.experiment
    with (
        interruptible(),
        showing(progress) as shown,
        ending(tracked := store.start(experiment, name, links, exact=bool(given))),
    ):
        record_inputs(tracked, job, outside)
        for note in notes:
            shown.say(f"note: {note}")
        write_model(tracked.artifacts / "model")
        shown.show("attacking and certifying")
        details: dict[str, Any] = {**links, "link": tracked.link, "store": tracked.store}
        details["decision"] = decision and asdict(decision)
        earlier = (
            _earlier(store, job, details, tracked.artifacts) if "evaluation_of" in links else []
        )
        result = _measure(tracked.id, job, model, tracked.artifacts, earlier, not outside)
        result = replace(result, details=result.details | details)
        publish(tracked, result)
        store_page(store, tracked.id)
    for warning in result.warnings[len(job.warnings) :]:
        _log.warning("%s", warning)
    return result


def reevaluate_each(
    run_ids: Sequence[str],
    overrides: Sequence[str] = (),
    *,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
) -> list[Result]:
    """`reevaluate` for each distinct run, once all of them have been found."""
    store = _store(_changes(overrides))
    found = dict.fromkeys(store.get(run_id).info.run_id for run_id in run_ids)
    results = [reevaluate(each, overrides, plugins=plugins, progress=progress) for each in found]
    ids = [result.run_id for result in results]
    for run_id in ids if len(ids) > 1 else ():
        store.save_views_of(run_id, beside=ids)
    return results


def _store(changes: Sequence[Layer]) -> "Store":
    own = (change for change in changes if "tracking" in change.values)
    given = reduce(Layer.under, own, Layer()).resolved().get("tracking") or {}
    tracking: TrackingConfig = Converter(Registry()).convert(given, TrackingConfig, "tracking")
    from robust_transfer.tracking.store import Store  # slow to import, so mistakes come first

    return Store(tracking.uri, create=False)


def _described(job: Job, decision: Decision | None, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """What changes in the model's description. Plugin files that were not needed stay on record."""
    changes = describe_evaluation(job, decision)
    loaded = [file["path"] for file in changes["plugin_files"]]
    changes["plugin_files"] += left_out(earlier["plugin_files"], loaded)
    return changes


def _changes(overrides: Sequence[str]) -> list[Layer]:
    layers = [parse_override(override) for override in overrides]
    for key, _ in (leaf for layer in layers for leaf in walk(layer.values)):
        hint = {"attack": "Did you mean 'evaluation.attacks'?"}.get(key.partition(".")[0])
        require(
            any(f"{key}.".startswith(f"{allowed}.") for allowed in _CHANGEABLE),
            f"`evaluate` cannot change {key}: it keeps the trained model and its rows. "
            + (hint or choices("", _CHANGEABLE)),
        )
    return layers


def _job(
    store: "Store",
    run_id: str,
    changes: Sequence[Layer],
    plugins: Sequence[str | Path],
    linear: bool,
    bytes_as_is: bool,
) -> Job:
    """The run's job with the changes, checked for evaluation only: its training need not suit."""
    with store.artifact(run_id, "provenance.json") as file:
        provenance: Mapping[str, Any] = json.loads(file.read_bytes())
    require_format(provenance.get("format"), FORMAT, f"The run {run_id}")
    with store.artifact(run_id, "config.yaml") as file:
        values = {**read(file).values, "threat": provenance["threat"], "tracking": {}}
    data = values["data"]
    live = [key for key, value in data.items() if re.fullmatch(r"<\w+>", str(value))]
    require(
        not live or any("data" in change.values for change in changes),
        f"The run's data came from Python ({', '.join(live)}), and a run does not store it. "
        "Save the same arrays, and give data.path=FILE.npz.",
    )
    values["data"] = {key: value for key, value in data.items() if key not in live}
    if any("decision" in change.values for change in changes) and values.get("decision"):
        values["decision"] = {"positive": values["decision"]["positive"]}
    layer = reduce(Layer.under, [Layer.of(values), Layer(_UNUSED), *changes])
    registry = recorded_registry(provenance["plugin_files"], plugins)
    if left_out(provenance["plugin_files"], plugins):
        registry = _with_stand_ins(registry, layer.resolved())
    config: Config = Converter(registry, layer.folders).build(Config, layer.resolved(), "")
    held_out = provenance.get("held_out_tasks", 0)
    tasks = fully_checked(load_tasks(layer, registry, bytes_as_is, held_out))
    require(
        fingerprint(every_task(tasks), complete=True) == provenance["fingerprints"]["data"],
        f"The data is not that of the run {run_id}, so its test rows may have been trained on. "
        "If the same files have moved, give their new place, as in data.path=FILE.",
    )
    require(
        len(tasks.test),
        f"The run {run_id} has no test rows to evaluate on. Run it again with the new settings.",
    )
    tasks = replace(tasks, caveats=tuple(dict.fromkeys([*tasks.caveats, *provenance["caveats"]])))
    return evaluation_job(config, layer, tasks, registry, linear)


def evaluation_job(
    config: Config, layer: Layer, tasks: Tasks, registry: Registry, linear: bool
) -> Job:
    given = config.threat
    config = replace(config, threat=fit_threat(given, tasks).threat)
    check_device(config.trainer)
    advice = check_evaluation(config, tasks, registry, linear)
    advice += threat_advice(given, tasks)
    tasks = with_rounding_doubts(config.threat, tasks)
    warnings = tuple(dict.fromkeys([*registry.problems, *tasks.warnings, *advice]))
    parts = (config.attack, config.loss, config.representation, config.regularizer, config.head)
    return Job(config, layer, tasks, Setup(config.threat, *parts), registry, warnings)


def _with_stand_ins(registry: Registry, values: Mapping[str, Any]) -> Registry:
    """Evaluation only reports what trained the model, so those plugins' code need not be there.

    A stand-in has a component's name and settings, and no methods.
    """
    stand_ins = {}
    for kind in ("algorithm", "representation", "regularizer", "attack"):
        name, keys = values[kind]["name"], [key for key in values[kind] if key != "name"]
        evaluates = kind == "attack" and (
            name in registry.names(kind) or repr(name) in repr(values["evaluation"]["attacks"])
        )
        if not evaluates:
            cls = make_dataclass(name, [(key, Any) for key in keys], frozen=True)
            stand_ins[kind, name] = Entry(kind, name, cls, Owner("the run's config", "unknown"))
    others = [entry for entry in registry.entries if (entry.kind, entry.name) not in stand_ins]
    return replace(registry, entries=[*others, *stand_ins.values()])


def _earlier(
    store: "Store", job: Job, details: Mapping[str, Any], artifacts: Path
) -> list[RunRecord]:
    """The stored evaluations of this model that count the same things as errors."""
    origin = details["evaluation_of"]
    runs = store.tagged({"evaluation_of": origin})
    with suppress(InputError):  # it may have been removed
        runs.append(store.get(origin))
    threat = json.loads((artifacts / "provenance.json").read_bytes())["threat"]
    smoothing = dump(smoothing_of(job), job.registry)
    active = [run for run in runs if run.info.lifecycle_stage == "active"]
    return [
        run
        for run in select(store, active, baselines=False).runs
        if json.loads(run.read("provenance.json") or "{}").get("threat") == threat
        and run.details.get("tolerance") == job.config.evaluation.tolerance
        and run.details.get("decision") == details["decision"]
        and run.details.get("smoothing", {}).get("certifier") == smoothing
    ]


def _measure(
    run_id: str,
    job: Job,
    model: nn.Module,
    artifacts: Path,
    earlier: Sequence[RunRecord],
    trained: bool,
) -> Result:
    """`trained` says that the model learnt from the job's training rows."""
    tasks, start = job.tasks, time.perf_counter()
    model.to(world_of(job).device)
    report = assess(model, tasks.test, held_out_plan(job))
    metrics = held_out_metrics(job, report, model)
    if trained:
        fitted = assess(model, tasks.train, plan_of(job))
        metrics = split_metrics("train", fitted, tasks.train, model) | metrics
    write_held_out(artifacts, job, report)
    store_calibration(artifacts / "model", job, model, report)
    metrics["time/evaluation"] = time.perf_counter() - start
    warnings = [*job.warnings, *report.warnings, *compare_with_baselines(job, metrics, {})[1]]
    details = held_out_details(job, report)
    if not trained:
        warnings += misordered(report.outputs, tasks.test)
        details |= {"train_rows": 0, "sources": 0}
    details |= rank_attacks(artifacts, report, [run.outcomes for run in earlier])
    return Result(run_id, metrics, warnings=list(dict.fromkeys(warnings)), details=details)
