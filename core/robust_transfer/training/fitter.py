"""The host's `fit`: it runs the stages that an algorithm describes, and keeps their record."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_transfer.attacking import at_rest
from robust_transfer.config.convert import dump
from robust_transfer.contracts import Fitted, Setup, SolverStage, Stage, Task
from robust_transfer.errors import Interrupted, PluginError
from robust_transfer.nn import MultiTask, Normalize, Opaque, unknown_layers
from robust_transfer.randomness import derive, isolated, stream
from robust_transfer.registry import Registry
from robust_transfer.training.checkpoints import Checkpoint, checkpoint_file
from robust_transfer.training.distributed import Unshareable, World
from robust_transfer.training.episodes import EpisodeObjective
from robust_transfer.training.module import StageModule, require_finite
from robust_transfer.training.objectives import Objective
from robust_transfer.training.stage_cache import Keeper, StageCache

Observer = Callable[[str, Stage | SolverStage, int, int, Mapping[str, float]], None]
"""Hears of each finished epoch: the fit's path, its stage, the epoch, all epochs, its figures."""


@dataclass
class Ledger:
    """What the fits of one run leave behind."""

    fits: dict[str, Fitted] = field(default_factory=dict)
    """The main fits by path, such as `adapt/target`, in order."""
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reused: dict[str, str] = field(default_factory=dict)
    """For each fit that came from the cache, the run that trained it."""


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
    cache: StageCache | None = None

    def __call__(self, stage: Stage | SolverStage) -> Fitted:
        path = f"{self.path}/{stage.name}"
        if path in self.ledger.fits:
            raise PluginError(f"The algorithm fits {path!r} twice. Rename one, or use fit.at().")
        file = checkpoint_file(self.checkpoints, path) if self.checkpoints else None
        keeper = Keeper(stage, self._context(stage, path), file, self.cache)
        with keeper.earlier_work() as done:
            if done:
                stage.model.load_state_dict(done.weights)
            if done is None or done.objective is None:
                with isolated(self.seed, path), torch.inference_mode(False), torch.enable_grad():
                    done = keeper.save(self._train(stage, path, done, keeper))
        if keeper.reused_from:
            self.ledger.reused[path] = keeper.reused_from
        stage.model.eval().zero_grad()
        assert done.objective is not None
        fitted = self.ledger.fits[path] = Fitted(stage, done.objective, done.steps, done.seconds)
        return fitted

    def __reduce__(self) -> tuple[Any, ...]:
        """A stage's closures may hold their trainer. Its files and ranks do not travel."""
        return Fitter, (self.setup, self.registry, self.seed, self.path)

    @property
    def device(self) -> torch.device:
        return self.world.device

    def at(self, label: str) -> "Fitter":
        return replace(self, path=f"{self.path}/{label}", ledger=Ledger(), observer=None)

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

    def _context(self, stage: Stage | SolverStage, path: str) -> tuple[Any, ...]:
        """What training reads besides the stage."""
        objective = stage.training.objective if isinstance(stage, Stage) else None
        threat = self.setup.threat if objective != "standard" else None
        attack = self.setup.attack if objective not in ("standard", "certified") else None
        return self.seed, path, self.world.precision, self.setup.loss, threat, attack

    def _train(
        self, stage: Stage | SolverStage, path: str, start: Checkpoint | None, keeper: Keeper
    ) -> Checkpoint:
        objective = self._objective(stage) if isinstance(stage, Stage) else None
        arguments = (stage, objective, self.setup.threat, derive(self.seed, path), start)
        module = StageModule(*arguments)
        run = partial(
            module.run,
            on_epoch=self.observer and partial(self.observer, path, stage),
            save=keeper.save if keeper.file else None,
        )
        alone, crew = replace(self.world, size=1), self.world.crew
        if isinstance(stage, SolverStage):
            run(World(checkpoint_seconds=alone.checkpoint_seconds))
            value = module.last_value
        else:
            assert module.batches
            if crew and not stage.sequential and module.batches.smallest >= crew.size:
                try:
                    crew.run(self.world, partial(_take_share, arguments), run)
                except Unshareable as error:
                    self.warn(f"The stage {stage.name!r} was trained on one device: {error}.")
                    run(alone)
            else:
                run(alone)
            try:
                value = self._final_objective(stage, module)
            except Interrupted:
                keeper.save(Checkpoint(stage.model.state_dict(), {}, module.seed, module.steps))
                raise
            require_finite(value, stage.name, "at its last step")
        weights = stage.model.state_dict()
        return Checkpoint(weights, {}, module.seed, module.steps_done, objective=value)

    def _objective(self, stage: Stage) -> Objective:
        if (len(stage.tasks) != 1 or stage.episodes) and not isinstance(stage.model, MultiTask):
            raise PluginError(f"The stage {stage.name!r} needs one task, or a MultiTask model.")
        setup = self.setup
        return (EpisodeObjective if stage.episodes else Objective)(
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


def _take_share(arguments: tuple[Any, ...], world: World) -> None:
    StageModule(*arguments).run(world)
