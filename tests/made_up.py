"""Run records with chosen outcomes, so that a comparison can be checked without training."""

import itertools

import numpy as np
from scipy.stats import beta

from robust_transfer.reports.records import RunRecord
from robust_transfer.reports.settings import flatten

CONFIG = {
    "data": {"name": "table", "train_size": 40},
    "threat": {"name": "linf", "eps": 0.1},
    "algorithm": {"name": "mtrl", "lam": 0.1},
    "loss": {"name": "logistic"},
    "evaluation": {"attacks": [{"name": "auto"}], "tolerance": None},
}
_ids = itertools.count()


def first(count, rows=200):
    """Outcomes in which the first rows are the errors."""
    return np.arange(rows) < count


def record(broken, *, seed=0, method="mtrl", test="t", certified=True, config=None, **fields):
    """`broken` is a count or each row's outcome. Ten more rows go uncertified."""
    broken = first(broken) if isinstance(broken, int) else broken
    rows, unproved = len(broken), broken | first(10, len(broken))[::-1]
    low, high = int(broken.sum()), int(unproved.sum())
    lower, upper = beta.ppf([0.025, 0.975], [low, high + 1], [rows - low + 1, rows - high])
    metrics = {
        "target/test/clean_error": 0.0,
        "target/test/attacked_error": float(broken.mean()),
        "guarantee/robust_error_lower": float(lower),
        "guarantee/robust_error_upper": float(upper) if certified else 1.0,
        "constant/test/error": 0.5,
    }
    columns = {"wrong": np.zeros(rows), "broken": broken}
    if certified:
        metrics["target/test/certified_error"] = float(unproved.mean())
        columns["certified"] = ~unproved
    lines = [columns, *np.array([*columns.values()], int).T.astype(str)]
    files = {"rows.csv": "\n".join(map(",".join, lines)).encode()}
    details = {"test_rows": rows, "threat": "some threat", "delta": 0.05}
    values = {
        "run_id": f"run{next(_ids)}",
        "settings": flatten(CONFIG | (config or {})),
        "metrics": metrics,
        "details": details | fields.pop("details", {}),
        "fingerprints": {"data": test, "test": test},
        "read": files.get,
    }
    return RunRecord(method=method, seed=seed, **values | fields)


def lam(value):
    return {"algorithm": {"name": "mtrl", "lam": value}}
