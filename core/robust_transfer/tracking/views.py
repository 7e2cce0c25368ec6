"""Saved views of the MLflow UI: one for each experiment, and one for each run that is printed.

A view is a tag of the experiment. Ours carry a checksum, so one that a user has saved or changed
is recognised, and left alone.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Run

from robust_transfer.tracking.headline import headline
from robust_transfer.tracking.layout import layout, shown
from robust_transfer.tracking.location import EXPERIMENT_VIEW, OWNER, PARENT, view_of
from robust_transfer.tracking.search import find_runs

_TAG = "mlflow.sharedViewState."
_SAMPLE = 30
"""A sweep's metrics are read from at most so many of its runs."""


def save_run_views(client: MlflowClient, run_id: str, beside: Sequence[str] = ()) -> None:
    """The experiment's view, and that of a run with its baselines, its points or its origin.

    `beside` are runs to show with it, in place of its origin.
    """
    run = client.get_run(run_id)
    tags, key = run.data.tags, run.info.experiment_id
    if PARENT in tags:
        return
    condition = f"tags.`{PARENT}` = '{run_id}'"
    runs = [run, *client.search_runs([key], condition, max_results=_SAMPLE)]
    if "sweep" not in tags:
        ids = [*(each.info.run_id for each in runs), *(beside or [tags.get("evaluation_of", "")])]
        condition = f"attributes.run_id IN ({', '.join(repr(each) for each in ids if each)})"
    if metrics := _metrics(runs):
        experiment = client.get_experiment(key)
        save_experiment_view(client, experiment, metrics)
        _save(client, experiment, view_of(run_id), layout(metrics, condition))


def save_experiment_view(
    client: MlflowClient, experiment: Experiment, metrics: Iterable[str] = ()
) -> bool:
    """Make the view, or add the metrics to it. Returns False if there is nothing to show."""
    if _TAG + EXPERIMENT_VIEW not in experiment.tags:
        runs = find_runs(client, f"tags.`{OWNER}` LIKE '%'", [experiment.experiment_id])
        for run in runs:
            _add_headline(client, run)
        known, metrics = set(), _metrics(runs)
    elif earlier := _ours(experiment.tags[_TAG + EXPERIMENT_VIEW]):
        known = set(earlier["metrics"])
    else:
        return True
    every = sorted(known.union(key for key in metrics if not key.startswith("attacks/")))
    if len(every) > len(known):
        # With a name and a time, it is listed in the UI's menu of views.
        view = {"name": "Robust error", "createdAt": int(1000 * time.time()), "metrics": every}
        _save(client, experiment, EXPERIMENT_VIEW, view | {"state": json.dumps(layout(every))})
    return bool(every)


def _add_headline(client: MlflowClient, run: Run) -> None:
    """The runs of an earlier release lack it."""
    metrics, now = run.data.metrics, int(1000 * time.time())
    if new := [Metric(k, v, now, 0) for k, v in headline(metrics).items() if k not in metrics]:
        client.log_batch(run.info.run_id, new)


def _metrics(runs: Iterable[Run]) -> set[str]:
    return {key for run in runs for key in shown(run.data.metrics)}


def _checksum(view: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(view, sort_keys=True).encode()).hexdigest()[:16]


def _ours(text: str) -> dict[str, Any] | None:
    try:
        view = dict(json.loads(text))
    except (ValueError, TypeError):
        return None
    return view if view.pop("checksum", None) == _checksum(view) else None


def _save(client: MlflowClient, experiment: Experiment, name: str, view: Mapping[str, Any]) -> None:
    if _TAG + name not in experiment.tags or _ours(experiment.tags[_TAG + name]):
        text = json.dumps({**view, "checksum": _checksum(view)}, separators=(",", ":"))
        client.set_experiment_tag(experiment.experiment_id, _TAG + name, text)
