"""The guarantee that needs no test rows. It is calibrated on source tasks that are held out."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from robust_transfer.contracts import (
    BoundValue,
    Condition,
    Quantity,
    RunOutline,
    RunView,
    Unavailable,
)
from robust_transfer.errors import require
from robust_transfer.theory.new_task import calibration, tasks_needed

_NAMES = ("bound", "error", "samples", "tasks", "shared_inputs", "fresh")


@dataclass(frozen=True)
class NewTask:
    """The robust error of a model for a new task, if that is exchangeable with the sources."""

    tasks: int | None = None
    """How many source tasks to hold out. With null, it is the fewest that give a bound: 24 at delta
    0.05."""

    needs: ClassVar[tuple[str, ...]] = tuple(f"new_task/{name}" for name in _NAMES)
    measures: ClassVar[tuple[str, ...]] = ("heldout/certified_error",)
    example_config: ClassVar[dict[str, Any]] = {
        "data": {"name": "synthetic", "dimension": 6, "sources": 5, "train_size": 20},
        "algorithm": "mtrl",
        "evaluation": {"delta": 0.4},
        "bounds": ["new_task"],
    }

    def __post_init__(self) -> None:
        require(self.tasks is None or self.tasks > 0, f"tasks must be positive, not {self.tasks}.")

    def held_out_tasks(self, delta: float) -> int:
        needed = tasks_needed(delta)
        require(
            (self.tasks or needed) >= needed,
            f"bounds: new_task needs {needed} held-out tasks at evaluation.delta={delta:g}, but "
            f"its `tasks` is {self.tasks}.",
        )
        return self.tasks or needed

    def applies(self, run: RunOutline) -> bool:
        """It takes tasks away from pretraining, so a config has to name it."""
        return False

    def evaluate(self, quantities: Mapping[str, Quantity], run: RunOutline) -> BoundValue:
        if run.kind == "regression" and run.tolerance is None:
            raise Unavailable("it bounds an error rate, so it needs evaluation.tolerance")
        if not run.held_out_tasks:
            self._explain_shortage(quantities, run.delta)
        found = {name: quantities[f"new_task/{name}"].value for name in _NAMES}
        bound, fresh, measured = found.pop("bound"), found.pop("fresh"), None
        with suppress(Unavailable):
            measured = quantities["heldout/certified_error"].value
        conditions: dict[str, Condition] = {
            "exchangeable tasks": "assumed",
            "independent rows": "assumed",
            "no copies or groups among the held-out tasks' rows": "met" if fresh else "assumed",
            "a threat fixed in advance": run.checks["a threat fixed in advance"],
        }
        mix = ", at the held-out rows' mix of classes" if run.sampling == "shots" else ""
        return BoundValue(
            quantity=f"robust error on a new task{mix}",
            theoretical=bound,
            empirical=measured,
            validity="proved",
            mode="high_probability",
            trivial=1.0,
            conditions=conditions,
            arguments={**found, "shared_inputs": bool(found["shared_inputs"]), "delta": run.delta},
        )

    def _explain_shortage(self, quantities: Mapping[str, Quantity], delta: float) -> None:
        try:
            quantities["new_task/tasks"]
        except Unavailable as error:
            raise Unavailable(
                f"it needs {self.held_out_tasks(delta)} source tasks to hold out at "
                f"{100 * (1 - delta):g}% confidence, and at least one more to pretrain on. {error}"
            ) from None


def _deciding_task(run: RunView) -> dict[str, Quantity]:
    """The held-out task with the k-th smallest bound.

    All tasks get the cheapest certifier. The others can only lower a bound, so they run on the
    largest bounds alone, until the k-th smallest is one that they have already worked on.
    """
    tasks = run.held_out_tasks
    shared, fresh = any(t.shares_inputs for t in tasks), all(t.fresh for t in tasks)
    split = calibration(tasks=len(tasks), delta=run.outline.delta, shared_inputs=shared)

    def measured(index: int, tighten: bool) -> tuple[float, float, int]:
        report = tasks[index].certify(tighten=tighten)
        if report is None:
            return 1.0, 1.0, 1
        bracket = report.bracket(2 * split.row_delta)
        if report.certified_error is None or bracket is None:
            raise Unavailable("no certifier applies to the model")
        return bracket[1], report.certified_error, len(report.certified)

    found = [measured(index, tighten=False) for index in range(len(tasks))]
    loose = set(range(len(tasks)))
    while True:
        worst = sorted(range(len(tasks)), key=lambda i: (found[i][0], i not in loose))
        worst = worst[split.rank - 1 :]
        if (index := next((i for i in reversed(worst) if i in loose), None)) is None:
            break
        found[index] = measured(index, tighten=True)
        loose.remove(index)
    bound, error, rows = found[worst[0]]
    note = f"of the held-out task {tasks[worst[0]].name!r}, number {split.rank} from the best"
    sizes = {"samples": rows, "tasks": len(tasks), "shared_inputs": shared, "fresh": fresh}
    return {
        "bound": Quantity(bound, "upper_bound", note=note),
        "error": Quantity(error, "upper_bound", note=note),
        **{name: Quantity(int(value), "exact") for name, value in sizes.items()},
    }


@dataclass(frozen=True)
class NewTaskQuantities:
    """What the held-out tasks say about a new one."""

    example_config: ClassVar[dict[str, Any]] = NewTask.example_config

    def compute(self, name: str, run: RunView) -> Quantity:
        return run.shared(_deciding_task)[name.removeprefix("new_task/")]


OFFERS = {"new_task": NewTask}
QUANTITIES = dict.fromkeys(NewTask.needs, NewTaskQuantities)
