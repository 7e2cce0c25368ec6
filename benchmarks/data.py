"""CPU time and peak memory of reading and screening large tables and many images.

python benchmarks/data.py [tables] [images]

Each measurement has its own process, and its memory is the rise above the imported libraries.
"""

import io
import multiprocessing
import resource
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROWS, COLUMNS = (100_000, 1_000_000), 50
IMAGES, SIDE = 100_000, 32
MOST_GROWTH = 15
"""Ten times the rows may take this many times the time and the memory."""
MOST_OVERHEAD = 1.5
"""Peak memory as a multiple of the pixels."""


def write_table(path: Path, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv

    random = np.random.default_rng(0)
    columns = {f"x{i}": random.normal(size=rows).round(4) for i in range(COLUMNS)}
    columns["site"] = random.choice([f"site-{i}" for i in range(10)], rows)
    columns["outcome"] = random.integers(2, size=rows)
    csv.write_csv(pa.table(columns), path)


def write_images(path: Path) -> None:
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(IMAGES):
            file = io.BytesIO()
            Image.fromarray(random.integers(256, size=(SIDE, SIDE, 3), dtype="u1")).save(
                file, "BMP"
            )
            archive.writestr(f"site-{index % 10}/class-{index % 7}/{index}.bmp", file.getvalue())


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(path: Path, reader: str) -> tuple[float, float, float]:
    """Seconds to read, seconds to screen, and MiB."""
    import pandas as pd

    if reader == "pandas":
        before, start = peak(), time.process_time()
        pd.read_csv(path)
        return time.process_time() - start, 0, peak() - before

    import torch

    from robust_transfer.experiment.prepare.screening import screen
    from robust_transfer_plugins.datasets.images import Images
    from robust_transfer_plugins.datasets.table import Table

    torch.set_num_threads(1)
    common = {"path": path, "target_task": "site-0", "train_size": 100}
    table = Table(**common, label_column="outcome", task_column="site")
    before, start = peak(), time.process_time()
    tasks = (table if reader == "table" else Images(**common)).load(torch.Generator())
    middle = time.process_time()
    screen(tasks)
    return middle - start, time.process_time() - middle, peak() - before


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def tables(folder: Path) -> bool:
    results, path = [], folder / "table.csv"
    for rows in ROWS:
        apart(write_table, path, rows)
        read, screened, memory = apart(measure, path, "table")
        peer, _, peer_memory = apart(measure, path, "pandas")
        results.append((read + screened, memory))
        print(
            f"{rows:,} rows, {path.stat().st_size / 2**20:.0f} MiB: read {read:.1f} s, screen "
            f"{screened:.1f} s, {memory:.0f} MiB; pandas {peer:.1f} s, {peer_memory:.0f} MiB"
        )
    growth = [large / small for small, large in zip(*results, strict=True)]
    print(f"Ten times the rows: {growth[0]:.1f} times the time, {growth[1]:.1f} times the memory")
    return max(growth) <= MOST_GROWTH


def images(folder: Path) -> bool:
    apart(write_images, folder / "images.zip")
    read, screened, memory = apart(measure, folder / "images.zip", "images")
    pixels = IMAGES * 3 * SIDE**2 / 2**20
    print(
        f"{IMAGES:,} images: read {read:.1f} s, screen {screened:.1f} s, {memory:.0f} MiB, "
        f"{memory / pixels:.2f} times their {pixels:.0f} MiB of pixels"
    )
    return memory <= MOST_OVERHEAD * pixels


if __name__ == "__main__":
    parts = {"tables": tables, "images": images}
    with tempfile.TemporaryDirectory() as scratch:
        passed = [parts[name](Path(scratch)) for name in sys.argv[1:] or parts]
    sys.exit(0 if all(passed) else 1)
