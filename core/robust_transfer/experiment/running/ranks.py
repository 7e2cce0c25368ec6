"""A run's devices, and joining the ranks that torchrun, srun or the launcher started."""

import atexit
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from types import FrameType

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from robust_transfer.config.runtime import TrainerConfig
from robust_transfer.errors import InputError, Interrupted, require
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.running.lifecycle import interruptible
from robust_transfer.tracking.location import redact
from robust_transfer.training.distributed import Peers, World
from robust_transfer.training.signals import on_stop_signals
from robust_transfer.training.watch import Watch


@dataclass(eq=False)
class Launch:
    """This process's place among those that torchrun or srun started."""

    rank: int
    size: int
    local_rank: int
    runs: int = field(default=0, init=False)

    @cached_property
    def _store(self) -> Store:
        if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
            require("SLURM_JOB_ID" in os.environ, "Set MASTER_ADDR and MASTER_PORT for the ranks.")
            from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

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


@contextmanager
def joined() -> Iterator[World]:
    """The ranks that torchrun or srun started, or else this process alone."""
    if (place := launch()) is None:
        with interruptible():
            yield World()
        return
    store = place.next_store()
    try:
        with interruptible(), watched(place, store, os.environ["MASTER_ADDR"], _exit_with) as world:
            yield world
    finally:
        if dist.is_initialized():  # the run failed
            dist.distributed_c10d._abort_process_group()
            atexit.register(signal.alarm, 30)  # in case NCCL holds up the exit all the same


@contextmanager
def watched(
    place: Launch, store: Store, address: str, exit_with: Callable[[BaseException], None]
) -> Iterator[World]:
    """Inside the block, whatever ends one rank ends them all. `address` is rank 0's."""
    watch, stop = Watch(place.rank, place.size, exit_with), signal.getsignal(signal.SIGTERM)
    peers = Peers(store, watch)
    world = World(rank=place.rank, size=place.size, local_rank=place.local_rank, peers=peers)

    def unless_failed(number: int, frame: FrameType | None) -> None:
        """A launcher signals the ranks that are left, which must still record the failure."""
        if callable(stop) and not isinstance(watch.cause, Exception):
            stop(number, frame)

    watch.start(address, world.meet)
    with on_stop_signals(unless_failed), watch.guarding(watch.leave):
        yield world


def _exit_with(cause: BaseException) -> None:
    if isinstance(cause, Interrupted):
        os._exit(128 + cause.signal_number)
    print(f"error: {redact(str(cause))}", file=sys.stderr, flush=True)
    os._exit(2 if isinstance(cause, InputError) else 1)


def require_same(world: World, digests: Mapping[str, object]) -> None:
    """Refuse ranks that have read different things. The keys say what each digest is of."""
    first, *others = map(json.loads, world.meet(json.dumps(digests)))
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in first if theirs.get(name) != first[name]]
        require(
            not differing,
            f"Rank {rank} differs from rank 0 in {' and in '.join(differing)}. "
            "Every node needs the same files, settings and packages.",
        )


def check_device(trainer: TrainerConfig) -> None:
    """Check the device at the start of a run, since a login node lacks the GPUs of its jobs."""
    on_gpu = trainer.accelerator in ("gpu", "cuda")
    if on_gpu or (trainer.accelerator == "auto" and torch.cuda.is_available()):
        found = torch.cuda.device_count()
        require(
            trainer.devices <= found or (launch() and found == 1),  # srun can bind one to a task
            f"trainer needs {trainer.devices} GPU(s), but {found} were found.",
        )


def check_ranks(trainer: TrainerConfig, started: int) -> None:
    """`started` counts the processes that torchrun or srun started."""
    check_device(trainer)
    require(
        started in (1, trainer.ranks),
        f"The launcher started {started} processes, but trainer.devices × "
        f"trainer.num_nodes is {trainer.ranks}. Make them equal.",
    )
    require(
        started > 1 or trainer.num_nodes == 1,
        "trainer.num_nodes above 1 needs torchrun, or srun with one task for each device.",
    )


def world_of(job: Job, place: World | None = None) -> World:
    """The job's kind of device, for this process alone or at its place among ranks."""
    trainer = job.config.trainer
    check_device(trainer)
    return replace(
        place or World(),
        gpu=trainer.accelerator != "cpu" and torch.cuda.is_available(),
        precision=trainer.precision,
        checkpoint_seconds=trainer.checkpoint_seconds,
        timeout_seconds=trainer.timeout_seconds,
    )


def with_device_warning(job: Job) -> Job:
    """Several devices usually mean GPUs, so a run that falls back to CPUs says so."""
    trainer = job.config.trainer
    if trainer.ranks == 1 or trainer.accelerator != "auto" or torch.cuda.is_available():
        return job
    warning = (
        f"No GPU was found, so the {trainer.ranks} devices are CPU processes. Set "
        "trainer.accelerator=cpu if that is what you want, or gpu to refuse to run without GPUs."
    )
    return replace(job, warnings=(*job.warnings, warning))


def device_name(world: World) -> str:
    if not world.gpu:
        return "cpu"
    return f"{world.device} ({torch.cuda.get_device_name(world.device)})"
