"""Finding out, before any training, whether an algorithm's model can be stored."""

import ast
import copy
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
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
_KNOWN_PACKAGES = {*sys.stdlib_module_names, "torch", "robust_transfer", "robust_transfer_plugins"}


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
    """Whether its files, or those that they import, have a module type with no built-in rule."""
    pending, seen = [cls.__module__ for cls in type(algorithm).__mro__], set()
    while pending:
        name = pending.pop()
        if name in seen or name.partition(".")[0] in _KNOWN_PACKAGES:
            continue
        seen.add(name)
        if name not in sys.modules:  # it is imported only once the algorithm runs
            return True
        scope = vars(sys.modules[name])
        file = Path(scope.get("__file__") or "")
        source = file.read_bytes() if file.suffix == ".py" and file.is_file() else b""
        if _names_unknown_layers(scope, source.decode(errors="replace")):
            return True
        if b"torch" in source or b"robust_transfer" in source:  # else it builds no layers
            pending += _imports(source, scope.get("__package__") or "")
    return False


def _names_unknown_layers(scope: Mapping[str, object], source: str) -> bool:
    named = [getattr(nn, name, None) for name in re.findall(r"\bnn\.(\w+)", source)]
    return bool(_OWN_CODE.search(source)) or any(
        isinstance(kind, type)
        and issubclass(kind, nn.Module)
        and kind.__name__ not in (*BUILT_IN, *_CONTAINERS)
        and not kind.__module__.startswith("robust_transfer.")
        for kind in (*scope.values(), *named)
    )


def _imports(source: bytes, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            name = resolve_name("." * node.level + (node.module or ""), package or "__main__")
            yield name
            yield from (own for a in node.names if (own := f"{name}.{a.name}") in sys.modules)
