"""Starting a run, or resuming one: in this process, on new ranks, or under torchrun or srun."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robust_transfer.config.layers import ConfigSource, read
from robust_transfer.errors import InputError, Interrupted, require
from robust_transfer.experiment.prepare import Job, prepare
from robust_transfer.experiment.prepare.provenance import code_digest
from robust_transfer.experiment.results.result import Result
from robust_transfer.experiment.running.flow import Request, callbacks_of, run_on, stored_result
from robust_transfer.experiment.running.lifecycle import end_after
from robust_transfer.experiment.running.progress import Progress, showing
from robust_transfer.experiment.running.ranks import (
    check_ranks,
    joined,
    require_same,
    with_device_warning,
    world_of,
)
from robust_transfer.experiment.running.saved_job import ORDER, input_digests, read_order
from robust_transfer.training.distributed import World, pack, process_group, unpack
from robust_transfer.training.watch import RankDied

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from robust_transfer.tracking.store import Store

__all__ = ["execute", "resume", "run", "stored_result"]
_log = logging.getLogger("robust_transfer")


def run(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
    callbacks: Sequence["Callback"] = (),
) -> Result:
    """Train a model, evaluate it and record the run in MLflow.

    Warnings go to the `robust_transfer` logger and into the result.

    Parameters
    ----------
    config
        The name of a shipped config, the path of a YAML file, or a dict.
    overrides
        Strings such as `"threat.eps=0.05"`, which change the config.
    plugins
        Plugin files to load.
    progress
        Whether to show progress on stderr.
    callbacks
        Lightning callbacks for every stage that takes gradient steps.
    """
    with joined() as world:
        job = prepare(config, overrides, plugins)
        uri = job.config.tracking.uri
        return _carry_out(job, world, uri, progress, Request(callbacks=callbacks))


def resume(
    run_id: str,
    overrides: Sequence[str] = (),
    *,
    tracking_uri: str | None = None,
    plugins: Sequence[str | Path] = (),
    progress: bool = False,
    callbacks: Sequence["Callback"] = (),
    objects: Mapping[str, Any] | None = None,
) -> Result:
    """Continue an interrupted run from its checkpoints. If it has finished, return its result.

    Parameters
    ----------
    run_id
        The id of the run.
    overrides
        Strings of the form `key=value`. They may change where the run computes and where its data
        lie, but not what it does.
    tracking_uri
        The store that holds the run. The default is `MLFLOW_TRACKING_URI`, or else `./mlruns`.
    plugins
        Plugin files to load.
    progress
        Whether to show progress on stderr.
    callbacks
        The Lightning callbacks that the run was given, since a run does not store them.
    objects
        The Python objects that the config held, by their keys, as in `{"data.dataset": photos}`.
    """
    with joined() as world:
        tracking = read({}, overrides).resolved().get("tracking")
        uri = tracking_uri or (tracking.get("uri") if isinstance(tracking, Mapping) else None)
        found = json.loads(world.meet("" if world.rank else json.dumps(_look_up(run_id, uri)))[0])
        if "result" in found:
            return Result(**found["result"])
        job = read_order(found["order"], run_id, overrides, plugins, callbacks, objects)
        request = Request(label=found["label"], earlier=run_id, callbacks=callbacks)
        return _carry_out(job, world, uri, progress, request)


def execute(
    job: Job,
    store: "Store",
    progress: Progress,
    parent: str | None = None,
    label: str | None = None,
    *,
    earlier: str | None = None,
    tags: Mapping[str, str] | None = None,
    cache: Path | None = None,
    callbacks: Sequence["Callback"] = (),
) -> Result:
    """Run a job in a store that is open already. `Request` explains the other arguments."""
    request = Request(parent, label, earlier, tags or {}, cache, callbacks)
    if job.config.trainer.ranks == 1:
        return run_on(world_of(job), job, store, progress, request)
    check_ranks(job.config.trainer, 1)
    return _on_new_ranks(with_device_warning(job), store.location.uri, False, request)


def _open(uri: str | None, create: bool = True) -> "Store":
    from robust_transfer.tracking.store import Store  # slow to import, so mistakes come first

    return Store(uri, create=create)


def _look_up(run_id: str, uri: str | None) -> dict[str, Any]:
    """A finished run's result, or else what it was asked to do. Only rank 0 may see its folder."""
    store = _open(uri, create=False)
    stored = store.get(run_id)
    tags, folder = stored.data.tags, store.folder_of(stored)
    require("sweep" not in tags, f"The run {run_id} is a sweep: give its command again.")
    if stored.info.status == "FINISHED":
        result = stored_result(store, run_id)
        store.save_views_of(stored.info.run_id)
        return {"result": asdict(replace(result, details={**result.details, "store": store.shown}))}
    require(
        (folder / ORDER).is_file(),
        f"The run {run_id} has no checkpoints in {store.work}. Resume it from the folder where "
        f"it began, on {tags.get('host', 'the same machine')} or with the same file system.",
    )
    return {"order": (folder / ORDER).read_text(encoding="utf-8"), "label": tags.get("baseline")}


def _carry_out(job: Job, world: World, uri: str | None, progress: bool, request: Request) -> Result:
    require(isinstance(request.callbacks, Sequence), "Give callbacks as a list.")
    check_ranks(job.config.trainer, world.size)
    if world.size > 1:
        digests = {
            "its code or plugin files": code_digest(job.registry),
            "having a GPU": world_of(job).gpu,
            "its callbacks": [type(each).__name__ for each in request.callbacks],
        }
        require_same(world, {**input_digests(job), **digests})
    job = with_device_warning(job)
    for warning in () if world.rank else job.warnings:
        _log.warning("%s", warning)
    if job.config.trainer.ranks > world.size:
        result = _on_new_ranks(job, uri, progress, request)
    else:
        result = _take_part(job, uri, progress, request, world)
    for warning in () if world.rank else result.warnings[len(job.warnings) :]:
        _log.warning("%s", warning)
    return result


def _take_part(job: Job, uri: str | None, progress: bool, request: Request, world: World) -> Result:
    world = world_of(job, world)
    with process_group(world), showing(progress and not world.rank) as shown:
        return run_on(world, job, None if world.rank else _open(uri), shown, request)


def _on_new_ranks(job: Job, uri: str | None, progress: bool, request: Request) -> Result:
    from robust_transfer.experiment.running.launcher import Unsendable, on_new_ranks

    callbacks_of(job, request)  # a mistake in them need not wait for the ranks to start
    plugins = [owner.path for owner in job.registry.owners if owner.path]
    with tempfile.TemporaryDirectory(prefix="robust-transfer-") as folder:
        (begun := Path(folder, "begun")).mkdir()
        work = partial(_as_new_rank, job, uri, progress, replace(request, begun=begun))
        try:
            result, states = on_new_ranks(work, job.config.trainer.ranks, plugins, Path(folder))
        except Unsendable as error:
            warning = f"The run used one device, since it cannot be sent to others: {error}."
            job = replace(job, warnings=(*job.warnings, warning))
            return _take_part(job, uri, progress, request, World())
        except RankDied as death:  # it may be rank 0, which can no longer say so
            with suppress(OSError, InputError):
                _mark_failed(_open(uri), [file.name for file in begun.iterdir()], death)
            raise
        except Interrupted:  # after a second Ctrl-C, rank 0 had no time to say so
            with suppress(OSError, InputError):
                _open(uri, create=False)  # which marks a dead run KILLED
            raise
    for callback, state in zip(request.callbacks, states, strict=True):
        vars(callback).update(unpack(state) if state else {})
    assert isinstance(result, Result)
    return result


def _as_new_rank(
    job: Job, uri: str | None, progress: bool, request: Request, world: World
) -> tuple[Result, list[bytes | None]]:
    """The result, and what the caller's callbacks now hold, such as the best checkpoint's path."""

    def state_of(callback: object) -> bytes | None:
        with suppress(Exception):
            return pack(vars(callback))
        return None

    return _take_part(job, uri, progress, request, world), list(map(state_of, request.callbacks))


def _mark_failed(store: "Store", run_ids: Sequence[str], death: RankDied) -> None:
    for run_id in run_ids:
        if store.get(run_id).info.status != "FINISHED":
            end_after(store.reopen(run_id), death)
