"""Starting a run's ranks on this machine, with the process manager of torch's elastic launcher.

The calling process sends the work once, waits, and takes no part in it. So it can kill a rank
that is stuck, and it outlives them all. Lightning's launcher would run the user's script again
in every rank, and torchrun's agent would open its store to the network.
"""

import logging
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from robust_transfer import tracebacks
from robust_transfer.errors import InputError, Interrupted
from robust_transfer.experiment.running.lifecycle import interruptible
from robust_transfer.experiment.running.ranks import launch, watched
from robust_transfer.files import write_atomically
from robust_transfer.registry import discover
from robust_transfer.tracking.location import WarningsOnStderr, redact
from robust_transfer.training.distributed import World, pack, unpack
from robust_transfer.training.signals import held_signals
from robust_transfer.training.watch import RankDied

_WORK, _RESULT, _FAILURE = "work", "result", "failure"
_EXPECTED = (InputError, OSError, FloatingPointError, Interrupted)
_STOPPED = 75
"""The exit code of a rank that has told the others why it ends."""


class Unsendable(Exception):
    """The work holds something that cannot be pickled."""


def on_new_ranks(
    work: Callable[[World], object], size: int, plugins: Sequence[Path], folder: Path
) -> Any:
    """What `work` returns or raises on rank 0. The ranks meet in `folder`, a private one."""
    _send((work, torch.get_default_dtype()), folder / _WORK)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    command = ("-c", f"from {__name__} import rank; rank()", folder, os.getpid(), *plugins)
    arguments = dict.fromkeys(range(size), tuple(map(str, command)))
    environments = {rank: _environment(rank, size) for rank in range(size)}
    settings = ("rank", sys.executable, arguments, environments, DefaultLogsSpecs(str(folder)))
    with held_signals() as signals:
        with ThreadPoolExecutor(1) as thread:  # from the main thread, it would take the signals
            ranks = thread.submit(start_processes, *settings).result()
        try:
            passed_on = False
            while not (ended := ranks.wait(0)) and not (folder / _FAILURE).exists():
                if signals and not passed_on:
                    os.kill(ranks.pids()[0], signal.SIGTERM)
                    passed_on = True
                time.sleep(0.05)
        finally:
            ranks.close(signal.SIGKILL)
    if (folder / _RESULT).exists():
        return unpack((folder / _RESULT).read_bytes())
    failure = unpack((folder / _FAILURE).read_bytes()) if (folder / _FAILURE).exists() else None
    codes = {rank: each.exitcode for rank, each in (ended.failures if ended else {}).items()}
    for rank, code in codes.items():
        if code != _STOPPED and (failure is None or isinstance(failure, RankDied)):
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            raise RankDied(f"Rank {rank} of {size} ended {how}.")
    raise failure or RankDied(f"Rank 0 of {size} ended without a result.")


def _send(value: object, file: Path) -> None:
    try:
        packed = pack(value)
    except Exception as error:
        raise Unsendable(str(error)) from error
    write_atomically(file, packed)


def _environment(rank: int, size: int) -> dict[str, str]:
    """Ranks talk over loopback, and share this process's threads."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **{n: os.environ.get(n, loopback) for n in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")},
        **{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)},
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size)),
    }


def rank() -> None:
    """The whole life of a rank."""
    folder, parent, plugins = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    place = launch()
    assert place

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    def exit_with(cause: BaseException) -> NoReturn:
        if place.rank == 0:
            write_atomically(folder / _FAILURE, _packed_error(cause))
        os._exit(_STOPPED)  # an ordinary exit could wait for NCCL

    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning is for the parent
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.dup2(2, 1)  # a plugin's prints must not spoil the result
    sys.stdout = sys.stderr
    logging.getLogger("robust_transfer").addHandler(WarningsOnStderr(logging.WARNING))
    store = FileStore(str(folder / "meetings"), -1)
    with interruptible():
        try:
            with watched(place, store, "127.0.0.1", exit_with) as world, _showing_bugs(world):
                discover(plugins)  # the work refers to their classes
                # Mapped, so that the ranks share one copy of the data.
                work, dtype = torch.load(folder / _WORK, "cpu", weights_only=False, mmap=True)
                torch.set_default_dtype(dtype)
                result = work(world)
        except BaseException as error:
            exit_with(error)
    if place.rank == 0:
        write_atomically(folder / _RESULT, pack(result))


@contextmanager
def _showing_bugs(world: World) -> Iterator[None]:
    """Only a message reaches rank 0, so the others print their own tracebacks."""
    try:
        yield
    except Exception as error:
        cause = world.peers.watch.explain(error) if world.peers else error
        explained = isinstance(cause, _EXPECTED) or tracebacks.plugin_fault(cause)
        if world.rank and (tracebacks.wanted() or not explained):
            print(redact(traceback.format_exc()), file=sys.stderr, end="")
        raise


def _packed_error(error: BaseException) -> bytes:
    """The error itself where it can travel, with the traceback of an unexpected one as a note."""
    fault = tracebacks.plugin_fault(error)
    if tracebacks.wanted() or not isinstance(error, _EXPECTED):
        error.add_note(f"On rank 0:\n{tracebacks.in_full(error)}")
    with suppress(Exception):
        if isinstance(unpack(packed := pack(error)), type(error)):
            return packed
    return pack(ChildProcessError(fault or f"{type(error).__name__}: {error}"))
