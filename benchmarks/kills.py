"""Kill runs at random moments, resume them, and compare them with an undisturbed run. For Linux.

    python benchmarks/kills.py [KILLS]

Half of the signals are SIGKILL, and the rest SIGTERM or Ctrl-C. A moment is drawn evenly from the
CPU time between a run's printing its id and its end. The exit code is 1 if anything was lost.
"""

import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

import robust_transfer
from robust_transfer import cli
from robust_transfer.tracking.store import PARENT, Store

CONFIG = """
data: {name: digits, sources: 4, source_size: 256, train_size: 40}
threat: {name: linf, eps: 0.05, domain: [0, 1]}
representation: {name: mlp, hidden: [16], features: 8, batch_norm: true}
attack: {name: pgd, steps: 3, random_start: true}
algorithm: {name: mtrl, source: {min_steps: 120, batch_size: 64}, target: {min_steps: 80}}
evaluation: {attacks: [pgd], certifiers: [interval], source_rows: 64}
bounds: []
baselines: {scratch: {algorithm: {target: {min_steps: 60}}}}
trainer: {accelerator: cpu, checkpoint_seconds: 0.2}
"""
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT)
FORK = multiprocessing.get_context("fork")  # so that the imports are paid for once
LOG = Path("log")


def start(*arguments: str) -> BaseProcess:
    def command() -> None:
        with LOG.open("w", buffering=1) as sys.stderr, Path(os.devnull).open("w") as sys.stdout:
            cli.main(arguments)

    LOG.write_text("")
    process = FORK.Process(target=command)
    process.start()
    return process


def cpu_seconds(process: BaseProcess) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run_until(seconds: float, sent: int = signal.SIGKILL) -> tuple[str, float]:
    """Start a run and signal it after so long. Returns its id and how long it went on."""
    process = start("run", "config.yaml")
    while not (announced := re.search(r"--resume (\w{32})", LOG.read_text())):
        assert process.is_alive(), LOG.read_text()
        time.sleep(0.01)
    begun, spent = cpu_seconds(process), 0.0
    while process.is_alive() and process.pid:
        if (spent := cpu_seconds(process) - begun) >= seconds:
            os.kill(process.pid, sent)
            break
        time.sleep(0.01)
    process.join()
    return announced[1], spent


def describe(run_id: str) -> list[dict[str, Any]]:
    """The run and its baselines: status and, once finished, weights and every metric's history."""
    store, found = Store(), []
    for run in (store.get(run_id), *store.tagged({PARENT: run_id})):
        found.append({"status": run.info.status})
        if run.info.status == "FINISHED":
            weights = robust_transfer.load(run.info.run_id).state_dict()
            found[-1] |= {name: tensor.tolist() for name, tensor in weights.items()}
            for key in (key for key in run.data.metrics if not re.search("^time/|seconds$", key)):
                history = store.client.get_metric_history(run.info.run_id, key)
                found[-1][key] = sorted({(point.step, point.value) for point in history})
    return found


def next_command(run_id: str) -> list[dict[str, Any]]:
    with FORK.Pool(1) as pool:  # a database's connections must not cross a fork
        return pool.apply(describe, (run_id,))


def main(kills: int = 20) -> None:
    torch.set_num_threads(1)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    Path("config.yaml").write_text(CONFIG)
    robust_transfer.run("config.yaml", ["tracking.uri=warm-up", "baselines={}"])
    run_id, seconds = run_until(float("inf"))
    expected, moments, signals = next_command(run_id), random.Random(0), itertools.cycle(SIGNALS)
    assert [run["status"] for run in expected] == ["FINISHED"] * 2, LOG.read_text()
    places: Counter[str] = Counter()
    intact, sent = 0, next(signals)
    while places.total() < kills:
        run_id, _ = run_until(moments.uniform(0, seconds), sent)
        found = next_command(run_id)
        if found == expected:  # it was over before the signal came
            continue
        place = LOG.read_text().splitlines()[-1]
        place = "starting" if run_id in place else place
        truthful = found[0]["status"] == "KILLED"
        truthful &= all(run["status"] in ("KILLED", "FINISHED") for run in found)
        (process := start("run", "--resume", run_id)).join()
        same = process.exitcode == 0 and next_command(run_id) == expected
        print(f"{sent.name} while {place}: status true: {truthful}; same end: {same}", flush=True)
        places[place], intact, sent = places[place] + 1, intact + (truthful and same), next(signals)
    print(f"{intact} of {kills} kills lost nothing. They fell in: {dict(places)}")
    sys.exit(intact < kills)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main(*map(int, sys.argv[1:]))
