"""One run, start to finish: config, tasks, pretrain, adapt, evaluation, bounds, result.

Names load on first use, so that checking a config or predicting does not import Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robust_transfer.experiment.results.result import Result
    from robust_transfer.experiment.reuse.loading import load
    from robust_transfer.experiment.reuse.prediction import predict
    from robust_transfer.experiment.running.runner import resume, run

__all__ = ["Result", "load", "predict", "resume", "run"]

_HOMES = {
    "Result": "results.result",
    "load": "reuse.loading",
    "predict": "reuse.prediction",
    "resume": "running.runner",
    "run": "running.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
