"""Listing experiments and runs. MLflow returns both a page at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType

_EXPERIMENTS_A_QUERY = 100  # the most that Databricks accepts


def _every_page(search: Callable[..., Any]) -> list[Any]:
    found = list(page := search())
    while page.token:
        found += (page := search(page_token=page.token))
    return found


def all_experiments(client: MlflowClient) -> list[Experiment]:
    return _every_page(client.search_experiments)


def find_runs(
    client: MlflowClient,
    condition: str = "",
    experiment_ids: Sequence[str] = (),
    view: int = ViewType.ACTIVE_ONLY,
) -> list[Run]:
    """The runs that meet the condition, newest first. By default in every experiment."""
    ids = list(experiment_ids) or [found.experiment_id for found in all_experiments(client)]
    runs: list[Run] = []
    for start in range(0, len(ids), _EXPERIMENTS_A_QUERY):
        some = ids[start : start + _EXPERIMENTS_A_QUERY]
        runs += _every_page(partial(client.search_runs, some, condition, view))
    return sorted(runs, key=lambda run: -(run.info.start_time or 0))
