"""The host's `fit`: it runs the stages that an algorithm describes, and keeps their record."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robust_transfer.config.convert import dump
from robust_transfer.contracts import (
    Constrained,
    Fitted,
    Setup,
    SolverStage,
    Stage,
    Task,
    normalizes,
    traits_of,
)
from robust_transfer.errors import Interrupted, PluginError, require
from robust_transfer.nn import Normalize, Opaque, unknown_layers
from robust_transfer.randomness import derive, isolated, stream
from robust_transfer.registry import Registry
from robust_transfer.training.batches import Batches
from robust_transfer.training.callbacks.users import UserCallbacks, as_new, figure_names
from robust_transfer.training.checkpoints import Checkpoint, checkpoint_file
from robust_transfer.training.digest import digest
from robust_transfer.training.distributed import World
from robust_transfer.training.divergence import require_finite
from robust_transfer.training.objectives import StageObjective
from robust_transfer.training.solver_loop import solve
from robust_transfer.training.stage_cache import Keeper, StageCache
from robust_transfer.training.stage_work import Reporting, StageWork
from robust_transfer.training.validation import ValidationRows

Observer = Callable[[str, Stage | SolverStage, int, int, Mapping[str, float]], None]
"""Hears of each finished epoch: the fit's path, its stage, the epoch, all epochs, its figures."""


@dataclass
class Ledger:
    """The record of one run's training: its finished stages, and what the algorithm logged."""

    fits: dict[str, Fitted] = field(default_factory=dict)
    """The main fits by path, such as `adapt/target`, in order."""
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reused: dict[str, str] = field(default_factory=dict)
    """For each fit that came from the cache, the run that trained it."""
    speeds: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each gradient stage by name, the ranks that trained it and their rows a second."""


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
    validation: ValidationRows | None = None
    callbacks: UserCallbacks | None = None

    def __call__(self, stage: Stage | SolverStage) -> Fitted:
        path = f"{self.path}/{stage.name}"
        if path in self.ledger.fits:
            raise PluginError(f"The algorithm fits {path!r} twice. Rename one, or use fit.at().")
        shapes = [tuple(tensor.shape) for tensor in stage.model.state_dict().values()]
        world = self.world.check_in(f"{path} {type(stage).__name__} {digest(shapes)}")
        _take_weights_of_rank_zero(stage.model, world)
        file = checkpoint_file(self.checkpoints, path) if self.checkpoints else None
        work = self._work(stage, path) if isinstance(stage, Stage) else None
        keeper = Keeper(stage, work and self._context(work, path), file, self.cache, world)
        with keeper.earlier_work() as done:
            if done:
                stage.model.load_state_dict(done.weights)
            if done is None or done.objective is None:
                with isolated(self.seed, path), torch.inference_mode(False), torch.enable_grad():
                    if isinstance(stage, SolverStage):
                        # Every rank solves, since a solver keeps results outside its model.
                        observer = self.observer and partial(self.observer, path, stage)
                        done = keeper.save(solve(stage, derive(self.seed, path), observer))
                    else:
                        assert work
                        done = self._train(replace(work, start=done), path, keeper)
                done = world.share(done)
                if world.rank:
                    stage.model.load_state_dict(done.weights)
        if "best_epoch" in done.state:
            self.record({f"best_epoch_of_{stage.name}": done.state["best_epoch"]})
        if keeper.reused_from:
            self.ledger.reused[path] = keeper.reused_from
        elif "speed" in done.state:
            self.ledger.speeds[stage.name] = done.state["speed"]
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
        path = f"{self.path}/{label}"
        return replace(self, path=path, ledger=Ledger(), observer=None, callbacks=None)

    def generator(self, label: str) -> torch.Generator:
        return stream(self.seed, self.path, "generator", label)

    def body(self, tasks: Sequence[Task]) -> nn.Sequential:
        representation, shape = self.setup.representation, tasks[0].shape
        module = representation.build(shape)
        if not isinstance(module, nn.Module):
            name = self.registry.name_of(representation)
            raise PluginError(f"The representation {name!r} must build an nn.Module.")
        if isinstance(representation, Constrained):
            with torch.no_grad():
                representation.constrain(module)
        if unknown_layers(module):
            recipe = {"representation": dump(representation, self.registry), "shape": list(shape)}
            module = Opaque(module, recipe)
        normalize = normalizes(representation)
        return nn.Sequential(*([Normalize.fitted(tasks)] if normalize else []), module)

    def record(self, facts: Mapping[str, Any]) -> None:
        self.ledger.facts.update(facts)

    def warn(self, message: str) -> None:
        self.ledger.warnings.append(message)

    def _objective(self, stage: Stage) -> StageObjective:
        objective = self.setup.objective(stage.training.objective)
        attack_name = self.registry.name_of(self.setup.attack)
        return StageObjective(stage, self.setup, objective, traits_of(objective), attack_name)

    def _context(self, work: StageWork, path: str) -> tuple[Any, ...]:
        """What training reads besides the stage."""
        setup, traits = self.setup, work.objective.traits
        return (
            (self.seed, path, self.world.precision, setup.loss, work.objective.objective),
            setup.threat if traits.uses_threat else None,
            setup.attack if traits.attacks else None,
            None if traits.plain_loss else setup.auxiliary,
        )

    def _work(self, stage: Stage, path: str) -> StageWork:
        objective, training = self._objective(stage), stage.training
        wanted = training.uses_validation or self.observer or self.callbacks
        validation = self.validation.of(objective) if self.validation and wanted else None
        require(
            validation or not training.uses_validation,
            f"`keep: best` and `patience` need validation rows, and the stage {stage.name!r} has "
            "none. Only a stage on the target's own rows can have them, from data.validation_size.",
        )
        callbacks, folder = [], None
        if self.callbacks:
            callbacks = self.callbacks.for_stage(figure_names(objective, validation))
            folder = self.callbacks.folder and self.callbacks.folder / stage.name
        if self.validation and validation and (training.uses_validation or callbacks):
            self.validation.steered = True
        return StageWork(objective, derive(self.seed, path), None, validation, callbacks, folder)

    def _train(self, work: StageWork, path: str, keeper: Keeper) -> Checkpoint:
        """On all ranks if they can share the stage's batches, and else on rank 0."""
        stage, world = work.stage, keeper.world
        batches = work.batches(world.rank, world.size)
        same = world.agree(str(keeper.key))
        if world.size == 1 or (same and not stage.sequential and batches.most_ranks >= world.size):
            return self._take_steps(work, batches, world, path, keeper)
        if not same:
            self.warn(
                f"The stage {stage.name!r} was trained on one device, since it is not the same "
                "on every rank. It may hold figures that they round differently, or an open file."
            )
        batches, alone = work.batches(), world.alone()
        done = None if world.rank else self._take_steps(work, batches, alone, path, keeper)
        done = world.share(done)
        assert done
        if world.rank and not done.key:  # it changes more than its model, so weights will not do
            self._take_steps(replace(work, callbacks=()), batches, alone, path, keeper)
        return done

    def _take_steps(
        self, work: StageWork, batches: Batches, world: World, path: str, keeper: Keeper
    ) -> Checkpoint:
        stage, done = work.stage, work.start
        if done is None or not (done.state.get("trained") or done.steps >= batches.steps):
            from robust_transfer.training.trainer import train  # Lightning is slow to import

            reporting = Reporting(
                on_epoch=self.observer and partial(self.observer, path, stage),
                save=keeper.save if keeper.file else None,
                log=partial(self.callbacks.log_for, stage.name) if self.callbacks else None,
            )
            with as_new(work.callbacks):
                done = train(work, world, reporting, batches)
        try:
            _take_weights_of_rank_zero(stage.model, world)
            part = work.final_objective(batches, world.device)
            value = sum(map(float, world.meet(repr(part))))
            speed = sum(world.gather(done.state.get("rows_per_second", 0.0)))
        except Interrupted:
            keeper.save(done)
            raise
        require_finite(value, stage.name, "at its last step")
        state = done.state | ({"speed": (world.size, speed)} if speed else {})
        weights = stage.model.state_dict()
        return keeper.save(
            replace(done, weights=weights, optimizer={}, objective=value, state=state)
        )


def _take_weights_of_rank_zero(model: nn.Module, world: World) -> None:
    """Copy rank 0's weights to all ranks, because different processors round differently."""
    weights = world.share(model.state_dict())
    if world.rank:
        model.load_state_dict(weights)
