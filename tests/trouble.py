"""Runs that go wrong at a chosen moment, and commands in processes of their own."""

import multiprocessing
import os
import shutil
from pathlib import Path

import torch

from robust_transfer import load
from robust_transfer.cli import main
from robust_transfer.config.convert import to_yaml
from robust_transfer.config.layers import merge
from robust_transfer.studies.sweeps.points import cache_of
from robust_transfer.tracking.store import Store
from small import small

TRAP = '''
import os, signal, subprocess, time, traceback
from dataclasses import dataclass
import torch
from robust_transfer import hookimpl

calls = {True: 0, False: 0}

def await_signal(then=lambda: None):
    """Call `then`, and stay in this step until a SIGTERM has come."""
    seen, handler = [], signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *call: (seen.append(1), handler(*call)))
    then()
    while not seen:
        time.sleep(0.05)

@dataclass(frozen=True)
class Trap:
    """A random attack. TRAP="CALL RANK STATEMENT" has it run the statement at that call."""

    def perturb(self, problem):
        training = any("objectives" in frame.filename for frame in traceback.extract_stack(limit=6))
        calls[training] += 1 if training else -1
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        call, where, statement = os.environ.get("TRAP", "0 0 pass").split(" ", 2)
        if (calls[training], rank) == (int(call), int(where)):
            exec(statement)
        noise = problem.threat.sample(problem.x, problem.generator) - problem.x
        return problem.x + noise * torch.rand(())

@hookimpl
def register_attacks():
    return {"trap": Trap}
'''
# Training calls the trap once a step and once at the end of a stage: 13 times for the sources,
# then 7 for the target and 7 for the baseline. Evaluation's calls are counted downwards.
IN_SOURCE, END_OF_SOURCE, IN_TARGET, IN_EVALUATION, IN_BASELINE, ALL_CALLS = 6, 13, 15, -2, 23, 27
TRAPPED = small(
    representation={"name": "mlp", "hidden": [8], "features": 4, "batch_norm": True},
    attack="trap",
    algorithm={
        "source": {"epochs": 3, "batch_size": 32},
        "target": {"epochs": 6, "lam": 0.001},
        "solver": "gradient",
    },
    evaluation={"attacks": ["trap"], "certifiers": ["interval"]},
    baselines={"scratch": {"algorithm": {"target": {"min_steps": 6, "min_epochs": 1}}}},
)


def trapped(folder=Path(), **changes):
    """The arguments that name a config with the trap, and its plugin."""
    (folder / "trap.py").write_text(TRAP)
    (folder / "trapped.yaml").write_text(to_yaml(merge(TRAPPED, changes) if changes else TRAPPED))
    return [str(folder / "trapped.yaml"), "--plugin", str(folder / "trap.py")]


def kill(name):
    return f"os.kill(os.getpid(), signal.{name})"


def uri_of(store):
    return store.removeprefix("tracking.uri=")


def forget_stages(store):
    """Empty the shared store's cache, so that source stages are trained."""
    shutil.rmtree(cache_of(Store(uri_of(store))), ignore_errors=True)


def runs_of(uri, experiment):
    """Oldest first."""
    client = Store(uri).client
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])[::-1]


def weights(run_id, uri):
    return load(run_id, tracking_uri=uri).state_dict()


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_close(ours, theirs):
    """Equal in float64, but for the order of sums."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


def start_command(*arguments, log="command.log", **environment):
    """The command line in a new process. It is forked from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["robust_transfer.studies.sweeps.preload"])
    settings = ([str(a) for a in arguments], Path(log).resolve(), {**os.environ, **environment})
    process = context.Process(target=_command, args=settings)
    process.start()
    return process


def _command(arguments, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(arguments)


def finish(process, seconds=900):
    process.join(seconds)
    if process.is_alive():
        process.kill()
        raise TimeoutError("The command hangs.")
    return process.exitcode
