"""The host's side of an objective: it runs the model and the attack, and averages the rows."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robust_transfer.attacking import Queries, at_rest, fit_attack, perturb
from robust_transfer.contracts import (
    Attack,
    AttackGoal,
    Batch,
    FittableAttack,
    Objective,
    ObjectiveTraits,
    Scoring,
    Setup,
    Stage,
    Task,
    Threat,
)
from robust_transfer.errors import PluginError, require
from robust_transfer.nn import MultiTask
from robust_transfer.training.attack_goals import GoalScoring, keeping_small_gradients
from robust_transfer.training.batches import Block, Minibatch
from robust_transfer.training.objective_batch import BlockBatch
from robust_transfer.training.score_bounds import ScoreBounds

T = TypeVar("T")
Head = Callable[[Tensor, Tensor | None, Tensor | slice], Tensor]
"""A block's outputs from features, the rows of them to use (None: all), and the block's pairs."""
Bounds = Callable[[Block, Tensor], tuple[Tensor, Tensor]]
"""A block's clean outputs, and lower bounds on matrix (rows, J, K) · outputs."""
_ALL = slice(None)


@dataclass(eq=False)
class StageObjective:
    """An objective, bound to a stage. Make it before the model trains or loads a checkpoint."""

    stage: Stage
    setup: Setup
    objective: Objective
    traits: ObjectiveTraits
    attack_name: str
    trained: list[str] = field(init=False)
    initial: dict[str, Tensor] = field(init=False, default_factory=dict)
    _teachers: dict[int, nn.Module] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        stage, model = self.stage, self.stage.model
        if (len(stage.tasks) != 1 or stage.episodes) and not isinstance(model, MultiTask):
            raise PluginError(f"The stage {stage.name!r} needs one task, or a MultiTask model.")
        for kind in ["multiclass"] if stage.episodes else {task.kind for task in stage.tasks}:
            require(kind in self.traits.kinds, f"{self.title} does not suit {kind} tasks.")
        self.trained = [name for name, p in model.named_parameters() if p.requires_grad]
        if self.traits.plain_loss is None:
            tensors = (*model.named_parameters(), *model.named_buffers())
            self.initial = {name: t.detach().clone() for name, t in tensors}

    @property
    def title(self) -> str:
        return f"The objective {str(self.stage.training.objective)!r}"

    def teacher(self, index: int) -> nn.Module:
        if index not in self._teachers:
            models = self.setup.auxiliary
            require(0 <= index < len(models), f"{self.title} needs auxiliary model {index}.")
            parts = (models[index].inputs, models[index].body, models[index].head)
            whole = [part for part in parts if part is not None]
            require(len(whole) == 3, f"{self.title} needs a trained auxiliary model with a head.")
            self._teachers[index] = copy.deepcopy(nn.Sequential(*whole)).requires_grad_(False)
        return self._teachers[index].eval()


@dataclass(eq=False)
class Step:
    """One minibatch, with the passes through the model that its blocks share."""

    bound: StageObjective
    data: Minibatch
    threat: Threat
    generator: torch.Generator
    progress: float = 1.0
    ranks: int = 1
    statistics: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Gives BatchNorm the rows of all ranks, in a pass that all of them make."""
    stand_ins: Mapping[str, Tensor] | None = None
    """Tensors that replace the model's parameters or buffers of the same names."""
    attacks: dict[AttackGoal | None, dict[Block, Tensor]] = field(default_factory=dict)
    wholes: dict[int, tuple[Tensor, int, Tensor]] = field(default_factory=dict)
    """For each block's tensor that was handed out: it, its version, and the step's whole one."""
    fitted: Attack | None = None
    """What the configured attack learnt from other rows. It then runs in that attack's place."""
    _done: dict[Any, Any] = field(init=False, default_factory=dict)

    @property
    def model(self) -> nn.Module:
        return self.bound.stage.model

    def mean(self, value: Callable[[Batch], Tensor]) -> Tensor:
        """The weighted sum of the value over all blocks' rows."""
        sums = []
        for block in self.data.blocks:
            rows = value(BlockBatch(self, block))
            if not isinstance(rows, Tensor) or rows.shape != block.y.shape:
                got = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else repr(rows)[:40]
                raise PluginError(
                    f"{self.bound.title} must return one number for each of the {len(block.y)} "
                    f"rows, not {got}."
                )
            sums.append((block.weight * rows).sum())
        return sums[0] if len(sums) == 1 else torch.stack(sums).sum()

    def once(self, key: object, work: Callable[[], T]) -> T:
        """Run the work once a step. Results with and without gradients are cached separately."""
        if (key, True) not in self._done and (key, torch.is_grad_enabled()) not in self._done:
            self._done[key, torch.is_grad_enabled()] = work()
        result: T = self._done[key, (key, True) in self._done]
        return result

    def part_of(self, whole: Tensor, block: Block) -> Tensor:
        part = whole[block.rows]
        self.wholes[id(part)] = (part, part._version, whole)
        return part

    def _whole_of(self, x: Tensor | None) -> Tensor | None:
        """The step's inputs of which x is an untouched part, if there are any."""
        if x is None:
            return self.data.x
        _, version, whole = self.wholes.get(id(x), (None, None, None))
        return whole if version == x._version and not x.requires_grad else None

    def _run(self, work: Callable[..., T], *arguments: Any, shared: bool = True) -> T:
        """Work that reads the model. Ranks have different blocks if there are several kinds."""
        several = isinstance(self.model, MultiTask) and len(self.model.groups) > 1
        alike = not (several or self.bound.stage.episodes)
        with self.statistics if shared or alike else nullcontext():
            if self.stand_ins is None:
                return work(*arguments)
            tensors = {f"model.{name}": tensor for name, tensor in self.stand_ins.items()}
            result: T = torch.func.functional_call(_Runs(self.model), tensors, (work, *arguments))
            return result

    def features(self, whole: Tensor) -> Tensor:
        return self.once(("features", id(whole)), partial(self._run, self._body, whole))

    def _body(self, x: Tensor) -> Tensor:
        result: Tensor = self.model.body(x) if isinstance(self.model, MultiTask) else self.model(x)
        return result

    def head(self, block: Block) -> Head:
        model = self.model
        if not isinstance(model, MultiTask):
            return lambda outputs, rows, pairs: outputs.reshape(len(outputs), -1)
        heads = model.heads[block.group]
        return lambda features, rows, pairs: heads(features, block.task[pairs], rows)

    def head_to_attack(self, block: Block) -> Head:
        return self.head(block)

    def outputs(self, block: Block, x: Tensor | None) -> Tensor:
        def through_head(features: Tensor, rows: Tensor | None) -> Tensor:
            return self._run(self.head(block), features, rows, _ALL).to(self.data.x.dtype)

        if (whole := self._whole_of(x)) is None:
            return through_head(self._run(self._body, x, shared=False), None)
        outputs = self.once(
            (block, id(whole)), lambda: through_head(self.features(whole), block.rows)
        )
        return outputs if torch.is_grad_enabled() else outputs.detach()

    def bounds(self, x: Tensor, threat: Threat) -> Bounds:
        return ScoreBounds(self.model, x, threat)

    def shared_bounds(self) -> Bounds:
        return self.once("bounds", partial(self._run, self.bounds, self.data.x, self.threat))

    def lower_bounds(
        self, block: Block, matrix: Tensor, x: Tensor | None, threat: Threat | None
    ) -> Tensor:
        with torch.autocast(self.data.x.device.type, enabled=False):
            if threat is None and self._whole_of(x) is self.data.x:
                clean, lower = self._run(self.shared_bounds(), block, matrix)
                self.once((block, id(self.data.x)), lambda: clean)
                return lower
            x = self.data.x[block.rows] if x is None else x
            return self.own_bounds(block, matrix, x, threat or self.threat)

    def own_bounds(self, block: Block, matrix: Tensor, x: Tensor, threat: Threat) -> Tensor:
        """Lower bounds around inputs that are this block's alone."""
        alone = replace(block, rows=torch.arange(len(x), device=x.device))
        return self._run(lambda: self.bounds(x, threat)(alone, matrix), shared=False)[1]

    def attacked(self, block: Block, goal: AttackGoal | None, threat: Threat | None) -> Tensor:
        if threat is not None:
            return self._attack(block, goal, threat)
        if goal not in self.attacks:
            whole = self.data.x.clone()
            for each in self.data.blocks:
                whole[each.rows] = self._attack(each, goal, self.threat)
            self.attacks[goal] = {each: self.part_of(whole, each) for each in self.data.blocks}
        return self.attacks[goal][block]

    def _attack(self, block: Block, goal: AttackGoal | None, threat: Threat) -> Tensor:
        x, head, setup = self.data.x[block.rows], self.head_to_attack(block), self.bound.setup
        scoring: Scoring = Scoring(block.kind, setup.loss)

        def forward(candidates: Tensor, rows: Tensor) -> Tensor:
            if isinstance(scoring, GoalScoring):
                scoring.rows[:] = [rows]
            return keeping_small_gradients(
                lambda inputs: head(self._body(inputs), None, rows).to(x.dtype), candidates
            )

        if goal is not None:
            # A distance from the clean outputs has no gradient there, so they are moved a little.
            nearby = x.lerp(threat.sample(x, self.generator), 1e-2)
            with torch.no_grad(), at_rest(self.model):
                clean = forward(nearby, torch.arange(len(x), device=x.device))
            scoring = GoalScoring(block.kind, goal=goal, clean=clean)
        return perturb(
            setup.attack if self.fitted is None else self.fitted,
            self.bound.attack_name,
            model=self.model,
            forward=forward,
            x=x,
            y=block.y,
            threat=threat,
            scoring=scoring,
            generator=self.generator,
            fitted=self.fitted is not None,
        )

    def with_attack_fitted_on(self, task: Task) -> Self:
        """For held-out rows of that task, from which an attack must not learn."""
        setup, block = self.bound.setup, self.data.blocks[0]
        if not isinstance(setup.attack, FittableAttack):
            return self
        size = self.bound.stage.training.batch_size
        rows = torch.arange(0, len(task), -(-len(task) // size))
        x = task.inputs(rows).to(self.data.x)
        head = self.head(replace(block, task=block.task[:1].expand(len(x))))
        fitted = fit_attack(
            setup.attack,
            self.bound.attack_name,
            model=self.model,
            forward=lambda inputs, among: head(self._body(inputs), None, among).to(x.dtype),
            x=x,
            y=task.y[rows].to(block.y),
            threat=self.threat,
            scoring=Scoring(block.kind, setup.loss),
            generator=self.generator,
            queries=Queries(),
            batch_size=size,
        )
        return replace(self, fitted=fitted)

    @property
    def weights(self) -> dict[str, Tensor]:
        tensors = dict(self.model.named_parameters()) | dict(self.stand_ins or {})
        return {name: tensors[name] for name in self.bound.trained}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """The same rows and attacks, for the model with other weights or buffers."""
        return replace(self, stand_ins={**(self.stand_ins or {}), **tensors})

    def weight_gradients(self, value: Callable[[Batch], Tensor]) -> dict[str, Tensor]:
        leaves = {name: w.detach().requires_grad_() for name, w in self.weights.items()}
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        with torch.enable_grad():
            total = self.with_tensors(leaves | buffers).mean(value)
            found = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        if self.ranks > 1:
            joined = torch.cat([gradient.flatten() for gradient in found]) / self.ranks
            dist.all_reduce(joined)
            parts = joined.split([gradient.numel() for gradient in found])
            found = tuple(part.view_as(g) for part, g in zip(parts, found, strict=True))
        return dict(zip(leaves, found, strict=True))


class _Runs(nn.Module):
    """Lets `functional_call` swap a model's tensors for any work, not just its `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)
