"""The host's `fit`: it runs the stages that an algorithm describes, and keeps their record."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_transfer.attacking import at_rest
from robust_transfer.config.convert import dump
from robust_transfer.contracts import Fitted, Setup, SolverStage, Stage, Task
from robust_transfer.errors import PluginError
from robust_transfer.nn import MultiTask, Normalize, Opaque, unknown_layers
from robust_transfer.randomness import derive, isolated, stream
from robust_transfer.registry import Registry
from robust_transfer.training.checkpoints import save_checkpoint
from robust_transfer.training.devices import World, run_module
from robust_transfer.training.module import StageModule
from robust_transfer.training.objectives import Objective

Observer = Callable[[str, Stage | SolverStage, int, int, Mapping[str, float]], None]
"""Hears of each finished epoch: the fit's path, its stage, the epoch, all epochs, its figures."""


@dataclass
class Ledger:
    """What the fits of one run leave behind."""

    fits: dict[str, Fitted] = field(default_factory=dict)
    """The main fits by path, such as `adapt/target`, in order."""
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Fitter:
    setup: Setup
    registry: Registry
    seed: int
    path: str
    world: World = field(default_factory=World)
    ledger: Ledger = field(default_factory=Ledger)
    observer: Observer | None = None
    checkpoints: Path | None = None

    def __call__(self, stage: Stage | SolverStage) -> Fitted:
        path, start = f"{self.path}/{stage.name}", time.perf_counter()
        if path in self.ledger.fits:
            raise PluginError(f"The algorithm fits {path!r} twice. Rename one, or use fit.at().")

        def on_epoch(epoch: int, epochs: int, figures: Mapping[str, float]) -> None:
            if self.observer:
                self.observer(path, stage, epoch, epochs, figures)

        objective = self._objective(stage) if isinstance(stage, Stage) else None
        module = StageModule(stage, objective, self.setup.threat, derive(self.seed, path), on_epoch)
        with isolated(self.seed, path), torch.inference_mode(False), torch.enable_grad():
            if isinstance(stage, Stage):
                run_module(module, range(module.steps), self.world, shared=not stage.sequential)
                value = self._final_objective(stage, module)
            else:
                run_module(module, range(module.steps), World(), shared=False)
                value = module.last_value
        stage.model.eval().zero_grad()
        fitted = Fitted(stage, value, module.steps_done, time.perf_counter() - start)
        self.ledger.fits[path] = fitted
        if self.checkpoints:
            save_checkpoint(self.checkpoints, path, fitted)
        return fitted

    def at(self, label: str) -> "Fitter":
        return replace(
            self, path=f"{self.path}/{label}", ledger=Ledger(), observer=None, checkpoints=None
        )

    def generator(self, label: str) -> torch.Generator:
        return stream(self.seed, self.path, "generator", label)

    def body(self, tasks: Sequence[Task]) -> nn.Sequential:
        representation, shape = self.setup.representation, tasks[0].shape
        module = representation.build(shape)
        if not isinstance(module, nn.Module):
            name = self.registry.name_of(representation)
            raise PluginError(f"The representation {name!r} must build an nn.Module.")
        if hasattr(representation, "constrain"):
            with torch.no_grad():
                representation.constrain(module)
        if unknown_layers(module):
            recipe = {"representation": dump(representation, self.registry), "shape": list(shape)}
            module = Opaque(module, recipe)
        normalize = getattr(representation, "normalize", False)
        return nn.Sequential(*([Normalize.fitted(tasks)] if normalize else []), module)

    def record(self, facts: Mapping[str, Any]) -> None:
        self.ledger.facts.update(facts)

    def warn(self, message: str) -> None:
        self.ledger.warnings.append(message)

    def _objective(self, stage: Stage) -> Objective:
        if len(stage.tasks) != 1 and not isinstance(stage.model, MultiTask):
            raise PluginError(f"The stage {stage.name!r} needs one task, or a MultiTask model.")
        setup = self.setup
        return Objective(
            stage.model,
            stage.training,
            setup.loss,
            setup.attack,
            self.registry.name_of(setup.attack),
        )

    def _final_objective(self, stage: Stage, module: StageModule) -> float:
        assert module.batches and module.objective
        device = self.world.device
        generator = stream(module.seed, "final", device=device)
        with at_rest(stage.model.to(device)), torch.no_grad():
            batches = module.batches.whole(device)
            total = sum(float(module.objective(b, self.setup.threat, generator)) for b in batches)
            total += sum(float(term()) for term in (stage.penalty, stage.proximal_penalty) if term)
        stage.model.cpu()
        return total
