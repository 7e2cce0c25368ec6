"""Peak memory of whole default runs with 1,000 classes, on 6,000 rows of 16 features.

Each run has a process of its own. It must stay under 2 GB, as arrays and as a table, with and
without source tasks. Arguments such as `table 2` choose one run.
"""

import resource
import subprocess
import sys
import tempfile
import time

CLASSES, ROWS, FEATURES, LIMIT = 1000, 6000, 16, 2e9


def measure(form: str, sources: int) -> bool:
    import numpy as np
    import pandas as pd
    import torch

    import robust_transfer

    torch.set_num_threads(1)  # threads that wait for a busy core would count as CPU time
    rng = np.random.default_rng(0)
    y = rng.permutation(ROWS) % CLASSES
    x = rng.normal(size=(CLASSES, FEATURES))[y] + 0.3 * rng.normal(size=(ROWS, FEATURES))
    data = {"name": "arrays", "x": x, "y": y}
    if sources:
        task = np.where(np.arange(ROWS) < ROWS // 2, np.arange(ROWS) % sources, sources)
        data |= {"task": task, "target_task": str(sources)}
    if form == "table":
        frame = pd.DataFrame(x).add_prefix("x").assign(y=[f"class {label}" for label in y])
        data = {"name": "table", "path": frame, "label_column": "y"}
        if sources:
            frame["site"] = task
            data |= {"task_column": "site", "target_task": str(sources)}
    with tempfile.TemporaryDirectory() as folder:
        config = {"data": data, "threat": {"name": "linf", "eps": 0.05}}
        result = robust_transfer.run(config, [f"tracking.uri=sqlite:///{folder}/mlflow.db"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    errors = (result.metrics[f"target/test/{level}_error"] for level in ("attacked", "certified"))
    print(
        f"{form}, {sources} sources, {result.details['algorithm']}: peak {peak / 1e9:.2f} GB, "
        f"{time.process_time():.0f} CPU-seconds, attacked and certified error "
        + " and ".join(f"{error:.3f}" for error in errors)
    )
    return peak < LIMIT


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(not measure(sys.argv[1], int(sys.argv[2])))
    runs = [
        subprocess.run([sys.executable, __file__, form, count], check=False)
        for form in ("arrays", "table")
        for count in "02"
    ]
    sys.exit(any(run.returncode for run in runs))
