"""What a run writes to the store about itself: its inputs, and then its result."""

import json
import math
import shutil
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from robust_transfer.config.convert import Converter, dump, to_yaml
from robust_transfer.config.layers import walk
from robust_transfer.contracts import Described, Threat
from robust_transfer.experiment.prepare.checks import every_task
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.prepare.provenance import (
    FORMAT,
    as_params,
    code_versions,
    fingerprint,
    resolved_config,
)
from robust_transfer.experiment.results.result import Result
from robust_transfer.files import write_atomically
from robust_transfer.registry import Registry
from robust_transfer.tracking.headline import headline

if TYPE_CHECKING:
    from robust_transfer.tracking.run import TrackedRun


def describe_threat(threat: Threat, registry: Registry) -> str:
    return (
        threat.describe()
        if isinstance(threat, Described)
        else f"the threat {registry.name_of(threat)}"
    )


def record_inputs(run: "TrackedRun", job: Job, outside_model: str | None = None) -> None:
    """The resolved config, the data's fingerprints, and the versions of all code.

    Once streamed rows have all been read, a second call records their complete fingerprints.
    """
    config, code = resolved_config(job.config, job.layer, job.registry), code_versions(job.registry)
    tasks = every_task(job.tasks)
    read = all(task.lazy.surveyed for task in tasks if task.lazy)
    data = {
        "data": fingerprint(tasks, read),
        "test": fingerprint([job.tasks.test or job.tasks.train], read),
    }
    run.log_params(as_params({key: value for key, value in config.items() if key != "baselines"}))
    run.set_tags(
        as_params({"fingerprint": data, "version": code["packages"], "plugin": code["plugins"]})
    )
    run.set_tags({"format": FORMAT})
    (run.artifacts / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    # The config's threat has the data's deviations folded in, which no override could undo.
    converter = Converter(job.registry, job.layer.folders)
    threat = dump(converter.convert(job.layer.resolved()["threat"], Threat, "threat"), job.registry)
    inputs = {"fingerprints": data, "threat": threat, "caveats": job.tasks.caveats}
    inputs["held_out_tasks"] = len(job.tasks.held_out_tasks)
    inputs["given"] = [key for key, _ in walk(job.layer.values)]
    (run.artifacts / "provenance.json").write_text(
        json.dumps({**code, **inputs}, indent=2), encoding="utf-8"
    )
    for owner in job.registry.owners:
        if owner.path:
            run.set_tags({f"plugin.{owner.name}": f"sha256:{owner.version}"})
            (run.artifacts / "plugins").mkdir(exist_ok=True)
            shutil.copy(owner.path, run.artifacts / "plugins")
    _describe(run, job, config["data"], data["data"] if read else None, outside_model)
    run.flush()


def _describe(
    run: "TrackedRun", job: Job, data: Mapping[str, Any], digest: str | None, outside: str | None
) -> None:
    tasks, method = job.tasks, outside or job.registry.name_of(job.config.algorithm)
    origin = PurePath(str(data.get("path") or data["name"])).name
    name = tasks.train.name if origin in tasks.train.name else f"{origin}: {tasks.train.name}"
    sizes = {"labels": len(tasks.train), "test rows": len(tasks.test)}
    sizes["source tasks"] = len(tasks.sources)
    if outside:  # it learnt from none of these rows
        sizes = {"test rows": len(tasks.test)}
    counts = ", ".join(
        f"{count:,} {noun[: -1 if count == 1 else None]}" for noun, count in sizes.items()
    )
    threat = describe_threat(job.config.threat, job.registry)
    dataset = {"name": name, "digest": digest, "settings": as_params(data), "profile": sizes}
    run.describe(
        f"{method} on {name}, with {counts}. Threat: {threat}.", dataset if digest else None
    )


def publish(tracked: "TrackedRun", result: Result, bound_step: int = 0) -> None:
    write_atomically(tracked.artifacts / "result.json", result.to_json())
    bounds = {key: value for key, value in result.metrics.items() if key.startswith("bound/")}
    tracked.log_metrics(bounds, bound_step)
    tracked.log_metrics({k: value for k, value in result.metrics.items() if k not in bounds})
    tracked.log_metrics(headline({k: v for k, v in result.metrics.items() if math.isfinite(v)}))
    _record_evaluation(tracked, result.details)
    if (tracked.artifacts / "model" / "MLmodel").exists():
        created = time.strftime("%Y-%m-%d %H:%M:%S.000000", time.gmtime())
        model = {"artifact_path": "model", "utc_time_created": created, "run_id": tracked.id}
        tracked.set_tags(
            {"mlflow.log-model.history": [model | {"flavors": {"python_function": {}}}]}
        )
    if result.warnings:
        tracked.set_tags({"warnings": "\n".join(result.warnings)})


def _record_evaluation(run: "TrackedRun", details: Mapping[str, Any]) -> None:
    """From a result's details: the diagnostics, each attack's tally, and the curve."""
    names = [record["name"] for record in details["attacks"]]
    run.set_tags({"attacks": names, "certifiers": details["certifiers"]})
    run.set_tags({f"diagnostic.{code}": "true" for code in details["diagnostics"]})
    for search in ("attacks", "loss_attacks"):
        seen: Counter[str] = Counter()
        for record in details[search]:
            name = record["name"]
            seen[name] += 1
            label = name if seen[name] == 1 else f"{name}.{seen[name]}"
            run.log_metrics({f"{search}/{label}/{k}": v for k, v in record.items() if k != "name"})
    for entry in details.get("attack_ranking", ()):
        figures = {k: v for k, v in entry.items() if k != "name" and v is not None}
        run.log_metrics({f"attacks/{entry['name']}/{k}": v for k, v in figures.items()})
    for step, point in enumerate(details["curve"]):
        run.log_metrics({f"eps_curve/{k}": v for k, v in point.items() if v is not None}, step)
