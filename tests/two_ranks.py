"""This process as rank 0, and one more process that is rank 1 in test after test."""

import multiprocessing
import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import cloudpickle
from torch import distributed

from robust_transfer.experiment.running.flow import Request, run_on
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.experiment.running.lifecycle import interruptible
from robust_transfer.experiment.running.progress import Progress
from robust_transfer.experiment.running.ranks import Launch, watched, world_of
from robust_transfer.tracking.store import Store
from robust_transfer.training.distributed import process_group
from robust_transfer.training.fitter import Ledger


class Pair:
    """`pair(work)` gives what `work(world)` returns or raises on each rank."""

    def __init__(self, accelerator):
        self.trainer = {"accelerator": accelerator, "devices": 2, "precision": "64-true"}
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["robust_transfer.studies.sweeps.preload"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def __call__(self, work):
        with tempfile.TemporaryDirectory() as folder:
            self.pipe.send_bytes(cloudpickle.dumps((Path.cwd(), dict(os.environ), folder, work)))
            ours = _take_part(0, folder, work)
            return ours, cloudpickle.loads(self.pipe.recv_bytes())

    def close(self):
        self.process.kill()
        self.process.join()


def _serve(pipe):
    with suppress(EOFError):
        while True:
            directory, environment, folder, work = cloudpickle.loads(pipe.recv_bytes())
            os.chdir(directory)
            with mock.patch.dict(os.environ, environment, clear=True):
                pipe.send_bytes(cloudpickle.dumps(_take_part(1, folder, work)))


def _take_part(rank, folder, work):
    store = distributed.FileStore(f"{folder}/meetings", -1)
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    try:
        with (
            mock.patch.dict(os.environ, loopback),
            interruptible(),
            watched(Launch(rank, 2, rank), store, "127.0.0.1", lambda cause: None) as world,
        ):
            return work(world)
    except BaseException as error:
        if distributed.is_initialized():
            distributed.distributed_c10d._abort_process_group()
        return error


@contextmanager
def placed(job, world):
    with process_group(world := world_of(job, world)):
        yield world


def learned(job, world):
    """The ledger's warnings, each stage's ranks, the model, and what was transferred."""
    with placed(job, world) as world:
        learner = Learner(job, world, ledger := Ledger())
        model = world.together(learner.learn, lambda: ledger.warnings.append("parted"))
    ranks = {name: count for name, (count, _) in ledger.speeds.items()}
    return ledger.warnings, ranks, model and model.state_dict(), learner.transferred


def tracked_run(job, world, uri, **request):
    with placed(job, world) as world:
        return run_on(
            world, job, None if world.rank else Store(uri), Progress(), Request(**request)
        )
