"""A pool of worker processes that outlives the death of any one of them.

This file imports nothing slow, so that `warm_up` can start the workers' imports beside the
command's own. The pools of the standard library fail every waiting task when one worker dies.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import connection, forkserver
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_STOP_SECONDS = 60


@dataclass(frozen=True)
class Died:
    """In place of the result of a task whose process ended."""

    exit_code: int

    def __str__(self) -> str:
        code = self.exit_code
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
        return f"Its worker process ended {how}."


def warm_up() -> None:
    """Start the process that makes the slow imports. Workers are forked from it."""
    forkserver.set_forkserver_preload(["robust_transfer.studies.sweeps.preload"])
    forkserver.ensure_running()


def environments(jobs: int, gpus: int, each: int, threads: int) -> list[dict[str, str]]:
    """For each worker, `each` GPUs of its own, or else a share of the threads."""
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",")[:gpus] if visible else [str(index) for index in range(gpus)]
        jobs = min(jobs, len(names) // each)
        own = [",".join(names[job * each : (job + 1) * each]) for job in range(jobs)]
    share = {"OMP_NUM_THREADS": str(max(1, threads // jobs))}
    return [share | ({"CUDA_VISIBLE_DEVICES": own[job]} if gpus else {}) for job in range(jobs)]


class _Worker:
    def __init__(self, function: Callable[[Any], Any], environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("forkserver")
        self.environment = environment
        self.pipe, theirs = context.Pipe()
        arguments = (function, theirs, {**os.environ, **environment})
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()


def in_workers(
    function: Callable[[T], R], tasks: Sequence[T], places: Sequence[Mapping[str, str]]
) -> Generator[tuple[T, R | Died], None, None]:
    """Each task with its result, as they finish, from one worker for each environment.

    Leaving early sends the workers SIGTERM, and waits for them to save their work.
    """
    warm_up()
    waiting = deque(tasks)
    idle: list[_Worker] = []
    busy: dict[Any, tuple[_Worker, T]] = {}
    try:
        idle += (_Worker(function, place) for place in places[: len(tasks)])
        while waiting or busy:
            while idle and waiting:
                worker, task = idle.pop(), waiting.popleft()
                busy[worker.pipe] = (worker, task)
                with suppress(BrokenPipeError):  # reading will say that it died
                    worker.pipe.send(task)
            for pipe in connection.wait(list(busy)):
                worker, task = busy[pipe]
                try:
                    result = worker.pipe.recv()
                except (EOFError, ConnectionError):
                    worker.process.join()
                    result = Died(worker.process.exitcode or 0)
                    worker = _Worker(function, worker.environment)
                del busy[pipe]
                idle.append(worker)
                yield task, result
    finally:
        workers = [*idle, *(worker for worker, _ in busy.values())]
        for worker in workers:
            worker.process.terminate()
        for worker in workers:
            worker.process.join(_STOP_SECONDS)
            worker.process.kill()


def _serve(function: Callable[[Any], Any], pipe: Any, environment: Mapping[str, str]) -> None:
    import torch

    from robust_transfer.experiment.running.lifecycle import interruptible

    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    os.environ.clear()
    os.environ.update(environment)
    os.setpgid(0, 0)  # Ctrl-C is for the parent, which passes it on
    sys.stdout = sys.stderr  # a plugin's prints must not spoil the result
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    threading.Thread(target=stop_with_parent, daemon=True).start()
    with interruptible(), suppress(EOFError):
        while True:
            pipe.send(function(pipe.recv()))
