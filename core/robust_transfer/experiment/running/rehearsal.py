"""Finding out, before any training, whether an algorithm's model can be stored."""

import copy
import re
import sys
from pathlib import Path

from torch import nn

from robust_transfer.contracts import Fitted, SolverStage, Stage
from robust_transfer.errors import PluginError
from robust_transfer.experiment.prepare.job import Job
from robust_transfer.experiment.running.saving import storable_model
from robust_transfer.nn import UnknownLayer
from robust_transfer.nn.rules import BUILT_IN
from robust_transfer.randomness import isolated
from robust_transfer.training.fitter import Fitter

_OWN_CODE = re.compile(r"class \w+\(.*\b(nn\.\w+|Module)\)|register_forward|parametriz|nn\.utils")
_CONTAINERS = ("Module", "Sequential", "ModuleList")


class _WithoutTraining(Fitter):
    def __call__(self, stage: Stage | SolverStage) -> Fitted:
        stage.model.eval()
        return Fitted(stage, 0.0, 0, 0.0)


def require_storable(job: Job) -> None:
    """Run the algorithm with a `fit` that trains nothing, and try to store what it returns.

    Its own code then runs twice, so this is done only if it may use layers that have no rule.
    """
    if not _may_use_unknown_layers(job.config.algorithm):
        return
    try:
        with isolated(job.config.seed, "rehearsal"):
            algorithm, setup = copy.deepcopy((job.config.algorithm, job.setup))
            fit = _WithoutTraining(setup, job.registry, job.config.seed, "rehearsal")
            transferred = algorithm.pretrain(job.tasks.sources, fit)
            model = algorithm.adapt(transferred, job.tasks.train, fit)
            model(job.tasks.train.inputs(slice(2)).clone())
    except Exception:  # it may need trained stages. If it has a fault, the real run will show it
        return
    try:
        storable_model(job, model)
    except UnknownLayer as error:
        name = job.registry.name_of(job.config.algorithm)
        raise PluginError(
            f"The algorithm {name!r} returns a model that cannot be stored: {error}. Nothing was "
            "trained. Build the model from known layers, or add a rule under register_layers."
        ) from error


def _may_use_unknown_layers(algorithm: object) -> bool:
    """Whether its file defines, imports or names a module type that has no built-in rule."""
    scope = vars(sys.modules[type(algorithm).__module__])
    file = Path(scope.get("__file__") or "")
    source = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    named = [getattr(nn, name, None) for name in re.findall(r"\bnn\.(\w+)", source)]
    return bool(_OWN_CODE.search(source)) or any(
        isinstance(kind, type)
        and issubclass(kind, nn.Module)
        and kind.__name__ not in (*BUILT_IN, *_CONTAINERS)
        and not kind.__module__.startswith("robust_transfer.")
        for kind in (*scope.values(), *named)
    )
