"""Modules that have moved, importable under their earlier names.

Stored MLflow models name `robust_transfer.experiment.prediction` as their loader.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "bounds.estimators.estimate": "theory.estimate",
    "bounds.providers.measured": "bounds.measured",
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
    "nn.operations": "nn.capture.operations",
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
    "training.devices": "training.distributed",
    "training.keeping": "training.stage_cache",
}
_INTO_CORE = {
    "algorithms.heads.attacked": "solvers.heads.attacked",
    "algorithms.heads.bank": "solvers.heads.bank",
    "algorithms.heads.learners": "solvers.heads.choice",
    "algorithms.heads.stages": "solvers.heads.multitask",
    "algorithms.transfer.convex": "solvers.heads.convex",
    "algorithms.transfer.descent": "solvers.heads.gradient",
    "algorithms.transfer.predictor": "solvers.heads.predictor",
}
_AMONG_BUILT_INS = {
    "bounds.mtrl": "algorithms.mtrl_theory.bounds",
    "bounds.pacbayes": "algorithms.pacbayes_theory.bounds",
    "bounds.psat": "algorithms.psat_theory.bounds",
    "bounds.rerm": "algorithms.arerm_theory.bounds",
    "bounds.stability": "algorithms.arerm_theory.stability",
}
_OUT_OF_CORE = {
    "bounds.anatomy": "quantities.anatomy",
    "bounds.estimators": "quantities.estimators",
    "bounds.estimators.best": "quantities.estimators.best",
    "bounds.estimators.constants": "quantities.estimators.constants",
    "bounds.estimators.diversity": "quantities.estimators.diversity",
    "bounds.estimators.geometry": "quantities.estimators.geometry",
    "bounds.estimators.heads": "quantities.estimators.heads",
    "bounds.estimators.networks": "quantities.estimators.networks",
    "bounds.estimators.rademacher": "quantities.estimators.rademacher",
    "bounds.estimators.stability": "quantities.estimators.stability",
    "bounds.hypothesis": "algorithms.transfer.parts",
    "bounds.loss_constants": "quantities.loss_constants",
    "bounds.provenance": "quantities.provenance",
    "bounds.providers": "quantities",
    "bounds.providers.classes": "algorithms.mtrl_theory.classes",
    "bounds.providers.complexity": "algorithms.mtrl_theory.complexity",
    "bounds.providers.diversity": "algorithms.mtrl_theory.diversity",
    "bounds.providers.hypothesis": "algorithms.arerm_theory.quantities",
    "bounds.providers.linear": "quantities.linear",
    "bounds.providers.margin": "quantities.margin",
    "bounds.providers.pacbayes": "algorithms.pacbayes_theory.quantities",
    "bounds.providers.psat": "algorithms.psat_theory.quantities",
    "bounds.providers.risk": "quantities.risk",
    "bounds.providers.stability": "quantities.stability",
    "bounds.providers.threat": "quantities.threat",
    "training.trades": "objectives.trades",
}
_CORE, _BUILT_INS = "robust_transfer", "robust_transfer_plugins"
HOMES = {
    f"{old_package}.{old}": f"{new_package}.{new}"
    for old_package, new_package, moved in (
        (_CORE, _CORE, MOVED),
        (_BUILT_INS, _CORE, _INTO_CORE),
        (_BUILT_INS, _BUILT_INS, _AMONG_BUILT_INS),
        (_CORE, _BUILT_INS, _OUT_OF_CORE),
    )
    for old, new in moved.items()
}


class MovedModules:
    """An import hook. It comes first, or a moved package's files would load a second time."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = import_module(HOMES[name])
