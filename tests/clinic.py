"""A small table with text, gaps and a rare class, and quick models of it."""

from pathlib import Path

import numpy as np
import pandas as pd

from robust_transfer.experiment.reuse.predictor import Predictor
from robust_transfer.experiment.running.decision import decide
from robust_transfer.experiment.running.saving import store_model
from small import learn

EPS = 0.2


def visits(count=300, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(20, 80, count),
            "ward": random.choice(["east", "west", "day care"], count),
            "dose": random.normal(size=count).round(3),
            "smoker": random.random(count) < 0.4,
        }
    )
    risk = (frame.age - 50) / 20 + frame.dose + (frame.ward == "east") + frame.smoker
    frame["ill"] = (risk + random.normal(size=count) > 2.3).astype(int)
    frame.loc[::17, "dose"] = np.nan
    return frame


def linear_config(data, threat=None, **changes):
    """A linear model, whose worst case has a closed form. A DataFrame is saved as a file."""
    if isinstance(data, pd.DataFrame):
        data.to_csv(path := Path("visits.csv").resolve(), index=False)
        data = {"name": "table", "path": path, "label_column": "ill", "missing": "impute"}
    return {
        "data": data,
        "threat": threat or {"name": "linf", "eps": EPS},
        "representation": {"name": "identity", "normalize": True},
        "algorithm": {"name": "arerm", "lam": 0.001},
        "evaluation": {"attacks": ["exact_linear"]},
        "bounds": ["holdout"],
        "baselines": {},
        **changes,
    }


def trained(config, *overrides, folder=None, plugins=()):
    """A model that no store has seen, optionally saved to a folder."""
    learner, model = learn(config, *overrides, plugins=plugins)
    model, decision = decide(learner, model)
    if folder:
        store_model(Path(folder), learner.job, model, decision)
    return Predictor.of(learner.job, model, decision)
