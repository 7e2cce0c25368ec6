"""What an unfinished run was asked to do, kept in its folder so that it can be resumed."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robust_transfer.config.layers import Layer, parse_override, walk
from robust_transfer.errors import require, require_format
from robust_transfer.experiment.checks import every_task
from robust_transfer.experiment.prepare import Job, prepare_layer
from robust_transfer.experiment.provenance import (
    as_params,
    code_versions,
    fingerprint,
    resolved_config,
)
from robust_transfer.files import write_atomically
from robust_transfer.registry import discover
from robust_transfer.tracking.location import redact

FORMAT = 1
ORDER = "order.json"
_log = logging.getLogger("robust_transfer")


def deciding_settings(job: Job) -> dict[str, Any]:
    """The resolved settings by dotted key, but for where the run computes and finds its data."""
    config = resolved_config(job.config, job.layer, job.registry)
    config["trainer"] = {"precision": job.config.trainer.precision}
    del config["tracking"]
    paths = [key for key, value in vars(job.config.data).items() if isinstance(value, Path)]
    return {k: v for k, v in as_params(config).items() if k.removeprefix("data.") not in paths}


def write_order(folder: Path, job: Job) -> None:
    """A config that holds live objects is marked, since no file can stand in for those."""
    plain = (str, int, float, list, dict, os.PathLike, type(None))
    order = {
        "format": FORMAT,
        "values": _public({key: v for key, v in job.layer.values.items() if key != "tracking"}),
        "run_name": job.config.tracking.run_name,
        "live": [key for key, v in walk(job.layer.values) if not isinstance(v, plain)],
        "folders": {key: str(path) for key, path in job.layer.folders.items()},
        "plugin_files": code_versions(job.registry)["plugin_files"],
        "settings": deciding_settings(job),
        "data": fingerprint(every_task(job.tasks)),
    }
    write_atomically(folder / ORDER, json.dumps(order, default=str))


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def read_order(folder: Path, overrides: Sequence[str], plugins: Sequence[str | Path]) -> Job:
    """The job again. It is refused unless its data, settings and plugin files are the same.

    A plugin file that is given anew stands in for the recorded one of that name.
    """
    order, what = json.loads((folder / ORDER).read_bytes()), f"The run {folder.name}"
    require_format(order.get("format"), FORMAT, what)
    require(
        not order["live"],
        f"{what} cannot be resumed: its config holds a Python object ({', '.join(order['live'])}).",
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
    layer = Layer(order["values"], {key: Path(path) for key, path in order["folders"].items()})
    layer = layer.under(Layer({"tracking": {"run_name": order["run_name"]}}))
    for override in overrides:
        layer = layer.under(parse_override(override))
    job = prepare_layer(layer, registry)
    now = json.loads(json.dumps(deciding_settings(job), default=str))
    for key in {**order["settings"], **now}:
        before, after = order["settings"].get(key), now.get(key)
        require(before == after, f"{what} had {key}={before}, so it cannot go on with {after}.")
    require(
        fingerprint(every_task(job.tasks)) == order["data"],
        f"{what} cannot be resumed: its data has changed since it began. Start a new run.",
    )
    return job
