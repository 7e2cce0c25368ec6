"""Training on several devices. The caller is rank 0 and owns the run; workers only train.

Lightning's own launcher would run the user's whole script again in every rank.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from robust_transfer.config.layers import Layer
from robust_transfer.errors import InputError
from robust_transfer.experiment.learning import Learner
from robust_transfer.experiment.prepare import Job, prepare_layer
from robust_transfer.registry import discover
from robust_transfer.training.devices import World
from robust_transfer.training.fitter import Ledger


def world_of(job: Job, rank: int = 0) -> World:
    trainer = job.config.trainer
    return World(
        trainer.accelerator != "cpu" and torch.cuda.is_available(),
        trainer.precision,
        rank,
        trainer.devices,
    )


@contextmanager
def ranks(job: Job) -> Iterator[World]:
    """Start the other ranks, and make sure that they are gone afterwards."""
    world = world_of(job)
    if world.size == 1:
        yield world
        return
    with tempfile.TemporaryDirectory() as folder:
        _write_order(job, Path(folder))
        command = [sys.executable, "-c", f"from {__name__} import work; work()", folder]
        workers = [
            subprocess.Popen([*command, str(rank)], stdout=2) for rank in range(1, world.size)
        ]
        try:
            with _group(world, Path(folder)):
                yield world
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def _write_order(job: Job, folder: Path) -> None:
    def refuse(value: object) -> str:
        if isinstance(value, os.PathLike):
            return str(os.fspath(value))
        raise InputError(
            f"With trainer.devices above 1, a config cannot hold a live {type(value).__name__}."
        )

    order = {
        "values": {**job.layer.values, "baselines": {}},
        "folders": job.layer.folders,
        "plugins": [owner.path for owner in job.registry.owners if owner.path],
    }
    (folder / "order.json").write_text(json.dumps(order, default=refuse), encoding="utf-8")


@contextmanager
def _group(world: World, folder: Path) -> Iterator[None]:
    """Ranks meet through a file and talk over loopback, so no port is open to the network."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    backend = "nccl" if world.gpu else "gloo"
    dist.init_process_group(
        backend, (folder / "meeting").as_uri(), rank=world.rank, world_size=world.size
    )
    try:
        yield
        dist.barrier()
    finally:
        dist.destroy_process_group()


def work() -> None:
    """The whole life of a worker."""
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    order = json.loads((folder / "order.json").read_bytes())
    layer = Layer(order["values"], {key: Path(path) for key, path in order["folders"].items()})
    job = prepare_layer(layer, discover(order["plugins"]))
    world = world_of(job, rank)
    with _group(world, folder):
        Learner(job, world, Ledger()).learn()
