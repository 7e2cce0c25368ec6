"""Adversarially robust transfer learning: a few labels in, a robust model and a guarantee out.

Names load on first use, so importing the package does not import torch or MLflow.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from robust_transfer.moved import MovedModules

if TYPE_CHECKING:
    from robust_transfer.contracts import AttackProblem
    from robust_transfer.errors import InputError, PluginError
    from robust_transfer.estimators import RobustTransferClassifier, RobustTransferRegressor
    from robust_transfer.evaluation import Report, evaluate
    from robust_transfer.experiment import Result, load, predict, resume, run
    from robust_transfer.hooks import hookimpl

__all__ = [
    "AttackProblem",
    "InputError",
    "PluginError",
    "Report",
    "Result",
    "RobustTransferClassifier",
    "RobustTransferRegressor",
    "evaluate",
    "hookimpl",
    "load",
    "predict",
    "resume",
    "run",
]

_HOMES = {
    "AttackProblem": "contracts",
    "InputError": "errors",
    "PluginError": "errors",
    "Report": "evaluation",
    "Result": "experiment",
    "RobustTransferClassifier": "estimators",
    "RobustTransferRegressor": "estimators",
    "evaluate": "evaluation",
    "hookimpl": "hooks",
    "load": "experiment",
    "predict": "experiment",
    "resume": "experiment",
    "run": "experiment",
}

sys.meta_path.insert(0, MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
