"""Where the other ranks come from: torchrun or srun, or else processes that rank 0 starts.

Lightning's own launcher would run the user's whole script again in every rank.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import torch
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from torch.distributed import FileStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from robust_transfer.config.runtime import TrainerConfig
from robust_transfer.errors import require
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.training.distributed import Crew, World, follow
from robust_transfer.training.signals import on_stop_signals

T = TypeVar("T")


@dataclass(eq=False)
class Launch:
    """This process's place among those that torchrun or srun started."""

    rank: int
    size: int
    local_rank: int
    crew: Crew | None = None
    """On rank 0, while a run lasts."""
    runs: int = field(default=0, init=False)

    @cached_property
    def _store(self) -> Store:
        if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
            require("SLURM_JOB_ID" in os.environ, "Set MASTER_ADDR and MASTER_PORT for the ranks.")
            # Lightning's constructor would refuse `srun --ntasks`, which works here.
            nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_NODELIST"]
            port = 15_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000
            os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
            os.environ.setdefault("MASTER_PORT", str(port))
        store: Store = next(rendezvous("env://", self.rank, self.size))[0]
        return store

    def next_store(self) -> Store:
        """Keys of its own for each run of a script, and for each of torchrun's restarts."""
        self.runs += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return PrefixStore(f"robust-transfer/{restarts}/{self.runs}", self._store)


@cache
def launch() -> Launch | None:
    for names in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        if all(name in os.environ for name in names):
            rank, size, local_rank = (int(os.environ[name]) for name in names)
            return Launch(rank, size, local_rank) if size > 1 else None
    return None


def is_follower() -> bool:
    return (launched := launch()) is not None and launched.rank > 0


def on_rank_zero(work: Callable[[], T]) -> T:
    """Under a launcher, rank 0 does the work and the others help. All return its result."""
    if (launched := launch()) is None:
        return work()
    store = launched.next_store()
    if launched.rank:
        result: T | None = _follow(store, launched.rank, launched.size, launched.local_rank)
        if result is None:
            raise SystemExit(0)  # rank 0 says what went wrong, and its exit code stands
        return result
    crew = launched.crew = Crew(store, launched.size)
    result = None
    try:
        result = work()
        return result
    finally:
        launched.crew = None
        crew.dismiss(result)


def _follow(store: Store, rank: int, size: int, local_rank: int) -> T | None:
    """Followers outlast a signal, so that rank 0 can finish its step and save it."""
    with on_stop_signals(lambda *_: None):
        result: T | None = follow(store, rank, size, local_rank)
    return result


def check_device(trainer: TrainerConfig) -> None:
    """Not among a job's checks, since a login node prepares jobs for GPUs that it lacks."""
    on_gpu = trainer.accelerator in ("gpu", "cuda")
    if on_gpu or (trainer.accelerator == "auto" and torch.cuda.is_available()):
        found = torch.cuda.device_count()
        require(
            trainer.devices <= found or (launch() and found == 1),  # srun can bind one to a task
            f"trainer needs {trainer.devices} GPU(s), but {found} were found.",
        )


def check_ranks(trainer: TrainerConfig) -> None:
    check_device(trainer)
    if launched := launch():
        require(
            launched.size == trainer.ranks,
            f"The launcher started {launched.size} processes, but trainer.devices × "
            f"trainer.num_nodes is {trainer.ranks}. Make them equal.",
        )
    else:
        require(
            trainer.num_nodes == 1,
            "trainer.num_nodes above 1 needs torchrun, or srun with one task for each device.",
        )


def world_of(job: Job) -> World:
    """One process, on the job's kind of device."""
    trainer = job.config.trainer
    check_device(trainer)
    return World(
        trainer.accelerator != "cpu" and torch.cuda.is_available(),
        trainer.precision,
        checkpoint_seconds=trainer.checkpoint_seconds,
        timeout_seconds=trainer.timeout_seconds,
    )


@contextmanager
def ranks(job: Job, crew: Crew | None = None) -> Iterator[World]:
    """Rank 0's world. It uses the given crew if that fits, as a baseline does with its run's."""
    world, size = world_of(job), job.config.trainer.ranks
    if size == 1:
        yield world
        return
    plugins = [str(owner.path) for owner in job.registry.owners if owner.path]
    if launched := launch():
        check_ranks(job.config.trainer)
        assert launched.crew
        launched.crew.plugins = plugins
        yield replace(world, size=size, crew=launched.crew)
    elif crew and crew.size == size and not crew.broken:
        crew.plugins = plugins
        yield replace(world, size=size, crew=crew)
    else:
        with _own_crew(size, plugins) as crew:
            yield replace(world, size=size, crew=crew)


@contextmanager
def _own_crew(size: int, plugins: list[str]) -> Iterator[Crew]:
    """Ranks meet through a file and talk over loopback, so no port is open to the network."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    threads = torch.get_num_threads()
    share = max(1, threads // size)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OMP_NUM_THREADS": str(share),
    }
    with tempfile.TemporaryDirectory() as folder:
        meeting = str(Path(folder, "meeting"))
        command = [sys.executable, "-c", f"from {__name__} import work; work()", meeting]
        workers: list[subprocess.Popen[bytes]] = []
        try:
            workers += (
                subprocess.Popen(
                    [*command, str(rank), str(size)],
                    stdin=subprocess.PIPE,
                    stdout=2,
                    env=environment,
                    process_group=0,  # Ctrl-C is for rank 0
                )
                for rank in range(1, size)
            )
            torch.set_num_threads(share)
            yield Crew(FileStore(meeting, -1), size, plugins, workers)
        finally:
            torch.set_num_threads(threads)
            for worker in workers:
                worker.kill()
                worker.communicate()


def work() -> None:
    """The whole life of a rank that rank 0 started. It ends when rank 0 does, however that is."""

    def outlive_no_one() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=outlive_no_one, daemon=True).start()
    meeting, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    _follow(FileStore(meeting, -1), rank, size, rank)
