"""The quickstart over ten seeds, as a user runs it: errors, seconds and peak memory.

Arguments are passed on as overrides, such as `baselines={}`. Its settings were chosen on seeds
from 100 up.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from statistics import fmean, stdev

COMMAND = [sys.executable, "-m", "robust_transfer"]
LEVELS = ("clean", "attacked", "certified")


def timed(arguments: list[str], folder: str) -> tuple[str, float]:
    start = time.perf_counter()
    done = subprocess.run([*COMMAND, *arguments], cwd=folder, capture_output=True, check=True)
    return done.stdout.decode(), time.perf_counter() - start


def main() -> None:
    results, seconds = [], []
    for seed in range(10):
        with tempfile.TemporaryDirectory() as folder:
            output, taken = timed(
                ["run", "quickstart", f"seed={seed}", *sys.argv[1:], "--json"], folder
            )
        results.append(json.loads(output))
        seconds.append(taken)
    print("| Test accuracy, mean ± deviation over seeds | " + " | ".join(LEVELS) + " |")
    for label in ("mtrl", *results[0]["baselines"]):
        runs = [result["baselines"].get(label, result)["metrics"] for result in results]
        columns = ([1 - run[f"target/test/{level}_error"] for run in runs] for level in LEVELS)
        print(
            f"| {label} | "
            + " | ".join(f"{fmean(c):.1%} ± {100 * stdev(c):.1f}" for c in columns)
            + " |"
        )
    print(f"best constant: {1 - fmean(r['metrics']['constant/test/error'] for r in results):.1%}")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"seconds a run: {', '.join(f'{s:.0f}' for s in seconds)}; peak memory {peak:.2f} GB")
    print(f"--help: {min(timed(['--help'], '.')[1] for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
