"""Modules that have moved, importable under their earlier names.

Stored MLflow models name `robust_transfer.experiment.prediction` as their loader.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "bounds.estimators.estimate": "theory.estimate",
    "bounds.unseen": "bounds.independence",
    "experiment.checks": "experiment.prepare.checks",
    "experiment.choosing": "experiment.prepare.ranking",
    "experiment.constant": "experiment.results.constant",
    "experiment.findings": "experiment.results.findings",
    "experiment.learning": "experiment.running.learning",
    "experiment.lifecycle": "experiment.running.lifecycle",
    "experiment.loading": "experiment.reuse.loading",
    "experiment.measure": "experiment.results.measure",
    "experiment.orders": "experiment.running.saved_job",
    "experiment.outcomes": "experiment.results.outcomes",
    "experiment.pictures": "experiment.results.pictures",
    "experiment.prediction": "experiment.reuse.prediction",
    "experiment.progress": "experiment.running.progress",
    "experiment.provenance": "experiment.prepare.provenance",
    "experiment.ranks": "experiment.running.ranks",
    "experiment.recording": "experiment.running.recording",
    "experiment.reevaluation": "experiment.reuse.reevaluation",
    "experiment.result": "experiment.results.result",
    "experiment.runner": "experiment.running.runner",
    "experiment.saving": "experiment.running.saving",
    "experiment.screening": "experiment.prepare.screening",
    "experiment.screening_patterns": "experiment.prepare.screening_patterns",
    "experiment.shards": "experiment.running.shards",
    "experiment.theory": "experiment.results.theory",
    "studies.affine": "studies.rates.affine",
    "studies.curves": "studies.rates.curves",
    "studies.descent": "studies.rates.descent",
    "studies.design": "studies.rates.design",
    "studies.grid": "studies.sweeps.grid",
    "studies.lockstep": "studies.rates.lockstep",
    "studies.measures": "studies.rates.measures",
    "studies.nested": "studies.sweeps.nested",
    "studies.points": "studies.sweeps.points",
    "studies.preload": "studies.sweeps.preload",
    "studies.rate_figure": "studies.rates.figure",
    "studies.replicates": "studies.rates.replicates",
    "studies.slopes": "studies.rates.slopes",
    "studies.slurm": "studies.sweeps.slurm",
    "studies.study": "studies.rates.study",
    "studies.sweep": "studies.sweeps.sweep",
    "studies.together": "studies.rates.batching",
    "studies.workers": "studies.sweeps.workers",
    "training.crew": "training.distributed",
    "training.keeping": "training.stage_cache",
}
_MOVED_FROM_BUILT_INS = {
    "algorithms.heads.attacked": "solvers.heads.attacked",
    "algorithms.heads.bank": "solvers.heads.bank",
    "algorithms.heads.learners": "solvers.heads.choice",
    "algorithms.heads.stages": "solvers.heads.multitask",
    "algorithms.transfer.convex": "solvers.heads.convex",
    "algorithms.transfer.descent": "solvers.heads.gradient",
    "algorithms.transfer.predictor": "solvers.heads.predictor",
}
_HOMES = {
    f"{package}.{old}": f"robust_transfer.{new}"
    for package, moved in (
        ("robust_transfer", MOVED),
        ("robust_transfer_plugins", _MOVED_FROM_BUILT_INS),
    )
    for old, new in moved.items()
}
_BUILT_INS = "robust_transfer_plugins"
_HOMES |= {
    f"{_BUILT_INS}.bounds.{old}": f"{_BUILT_INS}.algorithms.{new}"
    for old, new in (
        ("mtrl", "mtrl_theory.bounds"),
        ("pacbayes", "pacbayes_theory.bounds"),
        ("psat", "psat_theory.bounds"),
        ("rerm", "arerm_theory.bounds"),
        ("stability", "arerm_theory.stability"),
    )
}
_HOMES |= {
    f"robust_transfer.bounds.{name}": f"{_BUILT_INS}.quantities.{name}"
    for name in ("estimators", "provenance")
}


class MovedModules:
    """An import hook. Python asks it only about modules that have no file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = import_module(_HOMES[name])
