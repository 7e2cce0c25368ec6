"""What an unfinished run was asked to do, and has found, kept in its folder for resuming."""

import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

from robust_transfer.config.convert import dump
from robust_transfer.config.layers import Layer, parse_override, walk
from robust_transfer.errors import require, require_format
from robust_transfer.experiment.prepare import Job, prepare_layer
from robust_transfer.experiment.prepare.checks import every_task
from robust_transfer.experiment.prepare.defaults import name_in
from robust_transfer.experiment.prepare.provenance import (
    as_params,
    code_versions,
    fingerprint,
    resolved_config,
)
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.running.recorded_settings import (
    changed_keys,
    layer_of,
    with_earlier_resizing,
    without_new_keys,
)
from robust_transfer.files import write_atomically
from robust_transfer.registry import Registry, discover
from robust_transfer.tracking.location import redact
from robust_transfer.training.digest import digest

FORMAT = 1
ORDER = "order.json"
CHECKPOINTS = "checkpoints"
_MEASURED = "measured.json"
_log = logging.getLogger("robust_transfer")


def _deciding(job: Job, config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by dotted key, except those for where the run computes or finds its data."""
    trainer = {key: config["trainer"][key] for key in ("precision", "callbacks")}
    config = {**config, "trainer": trainer, "tracking": None}
    paths = [key for key, value in vars(job.config.data).items() if isinstance(value, Path)]
    return {k: v for k, v in as_params(config).items() if k.removeprefix("data.") not in paths}


def _shown_settings(job: Job) -> dict[str, Any]:
    shown = _deciding(job, resolved_config(job.config, job.layer, job.registry))
    return dict(json.loads(json.dumps(shown, default=str)))


def input_digests(
    job: Job, recorded: Mapping[str, Any] | None = None, complete: bool = False
) -> dict[str, str]:
    """Hashes of all that decides the job's figures but code, under the names that messages use.

    Values from the environment count, though no record shows them. Given the settings that a run
    `recorded`, keys that have been added since do not count.
    """
    jobs = [job, *job.baselines.values()]
    tasks = {id(each.tasks.train): each.tasks for each in jobs}.values()
    models = (model for each in jobs for model in each.library.models)
    parts = (part for model in models for part in (model.inputs, model.body, model.head))
    settings = without_new_keys(_public(_deciding(job, dump(job.config, job.registry))), recorded)
    return {
        "its data": digest([fingerprint(every_task(each), complete) for each in tasks]),
        "an auxiliary model": digest(
            [digest(dict(part.state_dict())) for part in parts if part is not None]
        ),
        "a setting from the environment": digest(json.dumps(settings, sort_keys=True)),
    }


def write_order(folder: Path, job: Job, callbacks: Sequence[object] = ()) -> None:
    """Save the job for resuming. Python objects in its config are named, but not saved."""
    plain = (str, int, float, list, dict, os.PathLike, type(None))
    order = {
        "format": FORMAT,
        "values": _public({key: v for key, v in job.layer.values.items() if key != "tracking"}),
        "run_name": job.config.tracking.run_name,
        "live": [key for key, v in walk(job.layer.values) if not isinstance(v, plain)],
        "folders": {key: str(path) for key, path in job.layer.folders.items()},
        "plugin_files": code_versions(job.registry)["plugin_files"],
        "callbacks": [type(callback).__name__ for callback in callbacks],
        "settings": _shown_settings(job),
        "inputs": input_digests(job),
    }
    if (folder / ORDER).is_file():
        earlier = json.loads((folder / ORDER).read_bytes())["settings"]
        if changed_keys(_shown_settings(job), earlier):  # a baseline whose defaults have changed
            shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    write_atomically(folder / ORDER, json.dumps(order, default=str))


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def read_order(
    text: str,
    run_id: str,
    overrides: Sequence[str],
    plugins: Sequence[str | Path],
    callbacks: Sequence[object] = (),
    objects: Mapping[str, Any] | None = None,
) -> Job:
    """The job again, from the text of its `ORDER` file.

    It is refused unless its data, settings and plugin files are the same.
    A plugin file that is given anew stands in for the recorded one of that name.
    """
    order, what = json.loads(text), f"The run {run_id}"
    require_format(order.get("format"), FORMAT, what)
    objects, live = objects or {}, order["live"]
    require(
        objects.keys() == set(live),
        f"{what} cannot be resumed: its config holds a Python object ({', '.join(live)}). Give "
        f"each again: robust_transfer.resume(run_id, objects={{{(live or [''])[0]!r}: ...}})."
        if live
        else f"{what} began with no Python objects, so it takes none.",
    )
    earlier = order.get("callbacks", [])
    require(
        [type(callback).__name__ for callback in callbacks] == earlier,
        f"{what} began with the callbacks [{', '.join(earlier)}]. Give the same ones to "
        "robust_transfer.resume(run_id, callbacks=[...]).",
    )
    given = {Path(plugin).name for plugin in plugins}
    recorded = {Path(file["path"]): file["sha256"] for file in order["plugin_files"]}
    registry = discover([*(path for path in recorded if path.name not in given), *plugins])
    for owner in registry.owners:
        if owner.path and owner.version not in recorded.values():
            require(
                owner.name in given,
                f"The plugin file {owner.path} has changed since the run began. To go on with it "
                "all the same, pass it with --plugin.",
            )
            _log.warning("Finished stages were trained before %s changed.", owner.name)
    layer = Layer(
        _with_objects(order["values"], objects),
        {key: Path(path) for key, path in order["folders"].items()},
    )
    if name_in(layer.values.get("algorithm")) is None:  # the default may have changed since
        layer = layer.under(Layer({"algorithm": {"name": order["settings"]["algorithm.name"]}}))
    layer = layer.under(Layer({"tracking": {"run_name": order["run_name"]}}))
    layer = with_earlier_resizing(layer, order["settings"])
    job = _as_recorded(layer, overrides, order["settings"], registry, what)
    for name, found in input_digests(job, order["settings"]).items():
        # A run may have held in memory what is streamed now.
        require(
            found == order["inputs"][name]
            or input_digests(job, order["settings"], complete=True)[name] == order["inputs"][name],
            f"{what} cannot be resumed: {name} has changed since it began. Start a new run.",
        )
    return job


def _with_objects(value: Any, objects: Mapping[str, Any], key: str = "") -> Any:
    if key in objects:
        return objects[key]
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: _with_objects(v, objects, prefix + name) for name, v in value.items()}
    if isinstance(value, list):
        return [_with_objects(v, objects, f"{prefix}{index}") for index, v in enumerate(value)]
    return value


def _as_recorded(
    layer: Layer,
    overrides: Sequence[str],
    recorded: Mapping[str, Any],
    registry: Registry,
    what: str,
) -> Job:
    """The job, with every default that has changed since the run began set back."""
    changes = [parse_override(override) for override in overrides]
    given = [key for change in changes for key in as_params(change.values)]
    restored: set[str] = set()
    while True:
        job = prepare_layer(reduce(Layer.under, changes, layer), registry)
        now = _shown_settings(job)
        changed = changed_keys(now, recorded)
        # Which keys there are depends on the components' names, so those come first.
        fresh = [key for key in changed if key not in restored]
        fresh = [key for key in fresh if key.endswith(".name")] or fresh
        if not fresh or any(f"{key}.".startswith(f"{k}.") for key in changed for k in given):
            break
        restored.update(fresh)
        layer = layer.under(layer_of(recorded, fresh))
    for key in [*(k for k in given if k in changed or k in now.keys() - recorded.keys()), *changed]:
        before, after = recorded.get(key), now.get(key)
        require(before == after, f"{what} had {key}={before}, so it cannot go on with {after}.")
    return job


def write_measured(folder: Path, result: Result, bound_step: int) -> None:
    """Save the run's own result, so that an interruption among its baselines does not lose it."""
    write_atomically(folder / _MEASURED, json.dumps([asdict(result), bound_step], default=str))


def read_measured(folder: Path) -> tuple[Result, int] | None:
    if not (folder / _MEASURED).is_file():
        return None
    result, bound_step = json.loads((folder / _MEASURED).read_bytes())
    return Result(**result), bound_step
