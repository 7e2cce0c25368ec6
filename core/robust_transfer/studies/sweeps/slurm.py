"""The points of a sweep as a Slurm job array, through submitit.

A task that is pre-empted, or near its time limit, saves its step and goes back into the queue.
The queue and the store say how each point ended: without accounting, submitit cannot.
"""

import inspect
import logging
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from types import FrameType
from typing import Any

from robust_transfer.config.layers import Layer
from robust_transfer.errors import InputError, require
from robust_transfer.experiment.running.lifecycle import interruptible
from robust_transfer.experiment.running.progress import Progress
from robust_transfer.studies.sweeps.grid import Grid, Point
from robust_transfer.studies.sweeps.points import Outcome, run_point, stored_outcomes
from robust_transfer.tracking.store import Store

MAX_RESTARTS = 50
POLL_SECONDS = (1.0, 30.0)
"""The first wait between looks at the queue, and the longest."""
_DEFAULTS = {"time": 240, "stderr_to_stdout": True}
_USERS_OWN = ("SLURM_CONF", "SBATCH_")
"""Variables that submitit would remove along with those of an enclosing job."""
_OURS = ("nodes", "ntasks_per_node", "use_srun", "additional_parameters")
_log = logging.getLogger("robust_transfer")


def slurm_parameters(options: Sequence[str], grid: Grid, jobs: int | None) -> dict[str, Any]:
    """submitit's settings. A name that it does not know goes to sbatch as `--name=value`."""
    require(find_spec("submitit"), "--slurm needs submitit: pip install 'robust-transfer[slurm]'.")
    for program in ("sbatch", "srun", "squeue", "scontrol"):
        require(shutil.which(program), f"--slurm needs Slurm, but {program} is not on the PATH.")
    from submitit.slurm.slurm import _make_sbatch_string

    known = inspect.signature(_make_sbatch_string).parameters
    devices = max(point.devices for point in grid.points)
    parameters: dict[str, Any] = {**_DEFAULTS, "job_name": re.sub(r"\W", "-", grid.experiment)}
    parameters |= {"array_parallelism": jobs} if jobs else {}
    further: dict[str, Any] = {"requeue": True}
    for option in options:
        name, equals, value = option.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        require(equals and name, f"--slurm-option {option!r} must have the form name=value.")
        require(name not in _OURS, f"--slurm-option cannot set {name}: a point is one task.")
        if name in ("setup", "teardown", "srun_args"):
            parameters.setdefault(name, []).append(value)
        else:
            (parameters if name in known else further)[name] = (
                int(value) if value.isdigit() else value
            )
    if not any(re.search("gpus|gres", key) for key in [*parameters, *further]):
        if grid.wants_gpu:
            parameters["gpus_per_node"] = devices
        elif any(point.gpu for point in grid.points):
            _log.warning(
                "The tasks ask Slurm for no GPU, so they will run on CPUs, whatever the partition. "
                "Set trainer.accelerator=gpu to ask for GPUs, or cpu if you want none."
            )
    if "cpus_per_gpu" not in parameters:
        parameters.setdefault("cpus_per_task", devices)
    return {**parameters, "additional_parameters": further}


def on_slurm(
    points: Sequence[Point],
    parent: str,
    store: Store,
    parameters: Mapping[str, Any],
    progress: Progress,
) -> list[Outcome]:
    """Submit the points and wait for them. An interruption cancels those that are left."""
    import submitit

    logs = store.location.folder / "slurm" / parent
    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(**parameters)
    # The store's URI may hold a password, so it travels in the environment and not in a file.
    tasks = [replace(p, layer=p.layer.under(Layer({"tracking": {}}))) for p in points]
    before = dict(os.environ)
    try:
        with submitit.helpers.clean_env():  # the sweep may itself be a job
            os.environ.update({k: v for k, v in before.items() if k.startswith(_USERS_OWN)})
            os.environ["MLFLOW_TRACKING_URI"] = store.location.uri
            jobs = executor.map_array(_task, tasks, [parent] * len(tasks))
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the job array: {str(error).strip()}") from error
    finally:
        os.environ.clear()
        os.environ.update(before)
    array = jobs[0].job_id.partition("_")[0]
    progress.say(f"submitted Slurm job {array}, with logs in {logs}")
    try:
        _wait(array, len(jobs), progress)
    except BaseException:
        subprocess.run(["scancel", array], check=False)
        raise
    store.reconcile()
    return [
        outcome
        if outcome.result
        else replace(outcome, error=f"{outcome.error} See {job.paths.stdout}.")
        for outcome, job in zip(stored_outcomes(store, tuple(points), parent), jobs, strict=True)
    ]


def _wait(array: str, tasks: int, progress: Progress) -> None:
    pause = POLL_SECONDS[0]
    while True:
        queue = _slurm("squeue", "--noheader", "--array", "--format=%i", f"--jobs={array}")
        # Any other failure means that the controller is busy.
        if queue.returncode == 0 or "Invalid job id" in queue.stderr:
            left = len(queue.stdout.split())
            progress.show("waiting for Slurm", tasks - left, tasks)
            if not left:
                return
        time.sleep(pause)
        pause = min(1.1 * pause, POLL_SECONDS[1])


def _slurm(*command: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(command, capture_output=True, text=True, check=False)


def _task(point: Point, parent: str) -> None:
    """What each element of the array runs."""
    warned = False

    def near_the_limit(number: int, frame: FrameType | None) -> None:
        nonlocal warned
        warned = True
        signal.raise_signal(signal.SIGTERM)

    try:
        with interruptible():
            signal.signal(signal.SIGUSR2, near_the_limit)
            outcome = run_point(point, parent, None)
    except SystemExit:
        _requeue_if_wanted(warned)
        raise
    if outcome.error:
        raise SystemExit(f"error: {outcome.error}")


def _requeue_if_wanted(warned: bool) -> None:
    """A plain SIGTERM may be the user's scancel, or Slurm may be requeueing the task itself."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task's plain id stands for the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    state = _slurm("scontrol", "show", "job", job).stdout
    wanted = warned or re.search(r"\bPreemptTime=\d", state)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    if wanted and "JobState=RUNNING" in state and restarts < MAX_RESTARTS:
        _slurm("scontrol", "requeue", job)
