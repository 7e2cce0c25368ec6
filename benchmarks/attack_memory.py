"""Peak memory of the default attacks, against the batch size and the number of rows (Linux).

    python benchmarks/attack_memory.py

Each case runs in a process of its own. The report holds one adversarial input for each row, which
is counted apart from the memory that the search works in.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from attack_models import mnist, wong_kolter

import robust_transfer


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024


def measure(rows: int, batch_size: int) -> None:
    torch.set_num_threads(1)
    case, (x, y) = wong_kolter(), mnist()
    settings = {"threat": case.threat, "certifiers": []}
    robust_transfer.evaluate(case.model, x[:8], y[:8], **settings)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = megabytes("VmRSS")
    report = robust_transfer.evaluate(
        case.model, x[:rows], y[:rows], batch_size=batch_size, **settings
    )
    result = report.adversarial.nbytes / 2**20
    working = megabytes("VmHWM") - before - result
    print(f"| {rows:,} | {batch_size} | {working:.0f} | {result:.1f} |")


def main() -> None:
    print(
        "| Rows | Batch size | Working memory, MB | The result, MB |\n|---|---|---|---|", flush=True
    )
    # Have glibc return freed tensors at once, so that the peak is of memory in use.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072"}
    for rows, batch_size in ((500, 64), (500, 256), (4000, 256)):
        command = [sys.executable, __file__, str(rows), str(batch_size)]
        subprocess.run(command, check=True, env=environment)


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
