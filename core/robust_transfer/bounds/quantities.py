"""Named quantities. Each is computed once, and the host notes what it was computed from."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn

from robust_transfer.adapter import private_copy, set_eval
from robust_transfer.bounds import parts
from robust_transfer.bounds.checks import Checks
from robust_transfer.bounds.evidence import Evidence
from robust_transfer.bounds.independence import repeated_rows
from robust_transfer.bounds.measured import MEASURED, attacked_losses
from robust_transfer.contracts import (
    Fitted,
    HeldOutTask,
    ModelParts,
    Quantity,
    SourceParts,
    Task,
    Unavailable,
)
from robust_transfer.contracts.bound import Rows
from robust_transfer.contracts.quantity import Split
from robust_transfer.errors import PluginError, cause_of, choices
from robust_transfer.evaluation import Report, assess
from robust_transfer.randomness import isolated
from robust_transfer.theory.conditions import ConditionViolated

T = TypeVar("T")
_ROWS: tuple[Rows, ...] = get_args(Rows)


class Quantities:
    def __init__(self, evidence: Evidence, earlier: Mapping[str, Quantity] | None = None) -> None:
        """`earlier` holds quantities that have not changed since they were computed."""
        self.evidence = evidence
        self.failures: list[str] = []
        self.outline = replace(evidence.outline, checks=Checks(evidence, self._checked_parts))
        self.of_model: set[str] = set()
        """The quantities that were computed from the target's model."""
        self._known: dict[str, Quantity | Unavailable | ConditionViolated] = dict(earlier or {})
        self._shared: dict[object, tuple[View, Any] | Exception] = {}

    def get(self, name: str) -> Quantity:
        if name not in self._known:
            self._known[name] = self._compute(name)
        found = self._known[name]
        if isinstance(found, Exception):
            raise found
        return found

    def computed(self) -> dict[str, Quantity]:
        return {name: q for name, q in sorted(self._known.items()) if isinstance(q, Quantity)}

    def about_sources(self) -> dict[str, Quantity]:
        """The quantities of the sources alone, which stay the same while the target trains."""
        return {
            name: quantity
            for name, quantity in self.computed().items()
            if quantity.rows_read == ("source",) and name not in self.of_model
        }

    def _checked_parts(self) -> ModelParts | None:
        with suppress(Unavailable):
            return self.shared(View.checked_parts)[1]
        return None

    def shared(self, work: Callable[["View"], T]) -> tuple["View", T]:
        """The result of the work, and the view through which it read the run."""
        if work not in self._shared:
            view = View(self)
            try:
                self._shared[work] = view, work(view)
            except (Unavailable, ConditionViolated) as error:
                self._shared[work] = error
            except PluginError as error:  # such as wrong parts: say so once, for all quantities
                self.failures.append(f"Some bounds are withheld, because {error}.")
                self._shared[work] = Unavailable(str(error))
        found = self._shared[work]
        if isinstance(found, Exception):
            raise found
        return found

    def _compute(self, name: str) -> Quantity | Unavailable | ConditionViolated:
        registry, view = self.evidence.plan.registry, View(self)
        if name not in (names := [*MEASURED, *registry.names("quantity")]):
            return Unavailable(f"there is no quantity {name!r}. {choices(name, names)}")
        try:
            with isolated(self.evidence.plan.seed, "bounds", name), torch.inference_mode(False):
                if name in MEASURED:
                    found = MEASURED[name](view)
                else:
                    found = registry.find("quantity", name)().compute(name, view)
            if not isinstance(found, Quantity):
                raise PluginError(f"compute must return a Quantity, not {type(found).__name__}")
            quantity = view.stamped(found)
        except (Unavailable, ConditionViolated) as error:
            return error
        except Exception as error:
            self.failures.append(f"The quantity {name!r} could not be computed: {cause_of(error)}")
            return Unavailable(f"{name} could not be computed: {cause_of(error)}")
        if "model" in view.read:
            self.of_model.add(name)
        return quantity


class View:
    """The `RunView` of one quantity, or of one piece of shared work."""

    def __init__(self, quantities: Quantities) -> None:
        self._quantities, self._evidence = quantities, (evidence := quantities.evidence)
        self.outline, self.effort, self.truth = quantities.outline, evidence.effort, evidence.truth
        self.seed, self.device = evidence.plan.seed, evidence.device
        self.read: set[str] = set()
        """Kinds of rows, and `model`."""
        self._inputs: list[Quantity] = []

    def stamped(self, quantity: Quantity) -> Quantity:
        """The quantity with the rows that it read, and no surer than what it was computed from."""
        read = tuple(rows for rows in _ROWS if rows in self.read)
        optimistic = any(q.optimistic or q.origin in ("estimate", "assumed") for q in self._inputs)
        origin = quantity.origin
        if origin == "exact" and any(q.origin != "exact" for q in self._inputs):
            origin = "estimate"
        return replace(
            quantity,
            value=float(quantity.value) if isinstance(quantity.value, Tensor) else quantity.value,
            origin="estimate" if optimistic and origin == "upper_bound" else origin,
            optimistic=optimistic or quantity.optimistic or origin in ("estimate", "assumed"),
            rows=max((quantity.rows, *read), key=_ROWS.index),
            rows_read=read,
        )

    def get(self, name: str) -> Quantity:
        quantity = self._quantities.get(name)
        self._inputs.append(quantity)
        self.read.update(quantity.rows_read)
        if name in self._quantities.of_model:
            self.read.add("model")
        return quantity

    def shared(self, work: Callable[["View"], T]) -> T:
        view, result = self._quantities.shared(work)
        self.read |= view.read
        self._inputs += view._inputs
        return result

    @cached_property
    def model(self) -> nn.Module:
        self.read.add("model")
        return set_eval(private_copy(self._evidence.model))

    @cached_property
    def source_parts(self) -> SourceParts:
        return parts.copy_to(self.shared(View.taken_source_parts), self.device)

    def taken_source_parts(self) -> SourceParts:
        return parts.source_parts(self._evidence)

    @cached_property
    def model_parts(self) -> ModelParts:
        return parts.copy_to(self.shared(View.checked_parts), self.device)

    def checked_parts(self) -> ModelParts:
        return self.parts_of(self._evidence.model)

    def parts_of(self, model: nn.Module) -> ModelParts:
        self.read.add("model")
        return parts.model_parts(self._evidence, model)

    @property
    def stages(self) -> dict[str, Fitted]:
        self.read |= {"model", "train"}
        fits = self._evidence.fits.items()
        return {fitted.stage.name: fitted for path, fitted in fits if path.startswith("adapt/")}

    @property
    def sources(self) -> tuple[Task, ...]:
        self.read.add("source")
        return self._evidence.sources

    @property
    def held_out_tasks(self) -> Sequence[HeldOutTask]:
        if self.outline.facts.get("unfinished"):
            raise Unavailable("held-out tasks are learnt once the target's training has ended")
        self.read.add("source")
        return self._evidence.held_out_tasks()

    @property
    def train(self) -> Task:
        self.read.add("train")
        return self._evidence.train

    @property
    def heldout(self) -> Task:
        self.read.add("heldout")
        return self._evidence.task("heldout")

    def tensors(self, task: Task) -> tuple[Tensor, Tensor]:
        return self._evidence.tensors(task)

    def generator(self, label: str) -> torch.Generator:
        return self._evidence.generator(label)

    def report(self, split: Split) -> Report:
        self.read.add(split)
        return self._evidence.report(split)

    def attacked_losses(self, model: nn.Module, task: Task) -> Tensor:
        self._inputs.append(Quantity(0.0, "lower_bound", optimistic=True))
        plan = replace(self._evidence.plan, certifiers=(), seek_errors=False)
        return attacked_losses(assess(model, task, plan))

    def seen_before(self, *others: Task) -> Tensor:
        return repeated_rows(self.train, [*self._evidence.sources, *others])

    def refit(self, train: Task, label: str) -> nn.Module:
        self.read.add("model")
        return private_copy(self._evidence.refit(train, label)).to(self.device)
