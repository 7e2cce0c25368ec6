"""What `run --dry-run` says about a job."""

import sys
from collections.abc import Mapping
from typing import Any

from robust_transfer.bounds.records import choose_bounds
from robust_transfer.config.convert import to_yaml
from robust_transfer.contracts import Task
from robust_transfer.experiment.prepare import Job
from robust_transfer.experiment.prepare.checks import every_task
from robust_transfer.experiment.prepare.provenance import resolved_config
from robust_transfer.experiment.prepare.threats import feature_budgets
from robust_transfer.experiment.running.recording import describe_threat

_LISTED = 12


def preview(job: Job) -> dict[str, Any]:
    tasks, inputs = job.tasks, job.tasks.described_inputs
    ends = [
        float(end) / (1 if task.x.is_floating_point() else 255)
        for task in {id(task.x): task for task in every_task(tasks)}.values()
        for end in task.extremes().aminmax()
    ]
    return {
        "format": 1,
        "target": {
            **_task(tasks.train),
            "test_rows": len(tasks.test),
            "validation_rows": len(tasks.validation or ()),
        },
        "sources": [_task(task) for task in tasks.sources],
        "held_out_tasks": [_task(task) for task in tasks.held_out_tasks],
        "inputs": {
            "shape": inputs.shape,
            "features": inputs.names,
            "range": [min(ends), max(ends)],
        },
        "threat": describe_threat(job.config.threat, job.registry),
        "budgets": _budgets(job),
        "bounds": list(choose_bounds(job.config.bounds, job.outline(), job.registry)),
        "baselines": list(job.baselines),
        "notes": list(tasks.notes),
        "warnings": list(job.warnings),
        "config": resolved_config(job.config, job.layer, job.registry),
    }


def _budgets(job: Job) -> dict[str, float] | None:
    """The most that each column can change, in its own units. Categories share their column's."""
    inputs, found = job.tasks.described_inputs, feature_budgets(job.config.threat, job.tasks.train)
    if found is None:
        return None
    budgets: dict[str, float] = {}
    for index, budget in enumerate(found.tolist()):
        column = inputs.column(index)
        budgets[column] = max(float(f"{budget:.6g}"), budgets.get(column, 0))
    return budgets


def _task(task: Task) -> dict[str, Any]:
    return {"name": task.name, "kind": task.kind, "rows": len(task), "classes": task.classes}


def _listed(names: Any, limit: int = _LISTED) -> str:
    more = f", and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more or "none"


def print_preview(description: Mapping[str, Any]) -> None:
    target, inputs = description["target"], description["inputs"]
    sizes = [
        f"{target[key]:,} {name}"
        for key, name in (
            ("rows", "training"),
            ("validation_rows", "validation"),
            ("test_rows", "test"),
        )
        if target[key]
    ]
    sources = [f"{s['name']} ({s['rows']:,} rows, {s['kind']})" for s in description["sources"]]
    budgets = description["budgets"] or {}
    limits = [f"{name} ±{budget:.4g}" for name, budget in budgets.items() if budget]
    fixed = [name for name, budget in budgets.items() if not budget]
    lowest, highest = inputs["range"]
    lines = {
        "Target": f"{target['name']}, {target['kind']}: {', '.join(sizes)} rows",
        "Classes": target["classes"] and _listed(target["classes"]),
        "Sources": _listed(sources),
        "Held out": (held := description["held_out_tasks"]) and _listed([t["name"] for t in held]),
        "Inputs": f"shape {tuple(inputs['shape'])}, from {lowest:.6g} to {highest:.6g}",
        "Features": inputs["features"] and _listed(inputs["features"], 60),
        "Threat": description["threat"],
        "Budgets": limits and _listed(limits, 60 if inputs["features"] else _LISTED),
        "Fixed": fixed and _listed(fixed, 60),
        "Bounds": _listed(description["bounds"], 60),
        "Baselines": _listed(description["baselines"]),
    }
    for title, text in lines.items():
        if text:
            print(f"{title + ':':11}{text}")
    for note in description["notes"]:
        print(f"{'Note:':11}{note}")
    print(f"\nResolved config (no run was created):\n{to_yaml(description['config'])}", end="")
    for warning in description["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
