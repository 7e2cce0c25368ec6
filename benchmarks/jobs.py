"""A sweep with two jobs against one, by the wall clock, start-up included. It needs two idle cores.

    python benchmarks/jobs.py [KEY=VALUE ...]

One job may use both cores through torch's threads, as it does for a user.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

SWEEP = ["quickstart", "threat.eps=0.05,0.1", "seed=0,1,2", "baselines={}"]


def timed(jobs: int) -> float:
    command = [sys.executable, "-m", "robust_transfer", "sweep", *SWEEP, *sys.argv[1:]]
    unset = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MLFLOW_TRACKING_URI")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        output = subprocess.check_output(
            [*command, "--json", f"--jobs={jobs}"], cwd=folder, env=environment
        )
        seconds = time.perf_counter() - start
    print(f"--jobs {jobs}: {len(json.loads(output)['runs'])} runs in {seconds:.1f} s", flush=True)
    return seconds


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(f"Two jobs are {timed(1) / timed(2):.2f} times as fast as one.")
