"""A bound for a new task, calibrated on tasks that were held out of pretraining.

Each of T held-out tasks is learnt as the target is, and gets a Clopper-Pearson upper bound U on
its error that fails with probability `row_delta`. The target would have such a bound too, if it
had test rows. When the tasks are exchangeable, that bound exceeds the k-th smallest U with
probability at most `task_delta` = (T + 1 - k) / (T + 1).

If the tasks are scored on the same inputs, the two chances of failure add up. If each has rows of
its own, the target's test rows would be independent of every U. Whenever its true error exceeded
the k-th smallest U, its own bound would then do so too with probability 1 - `row_delta`. So the
chance of failure is at most `task_delta` / (1 - `row_delta`), which allows a larger `row_delta`.
"""

import math
from dataclasses import dataclass
from typing import Any

from robust_transfer.theory.conditions import (
    require,
    require_count,
    require_fraction,
    require_probability,
)
from robust_transfer.theory.holdout import clopper_pearson_upper

_FOR_TASKS = 0.8
"""The largest share of delta that the draw of the task may spend."""
_MOST_FOR_ROWS = 1 / 3
"""Up to here, a Clopper-Pearson bound also holds for rows that are drawn class by class."""


@dataclass(frozen=True)
class Calibration:
    rank: int
    """k: the bound is the k-th smallest of the held-out tasks' bounds."""
    row_delta: float
    """The chance of failure for each of those."""


def tasks_needed(delta: float) -> int:
    """The fewest held-out tasks that give a bound.

    >>> tasks_needed(0.05), tasks_needed(0.1)
    (24, 12)
    """
    require_probability(delta=delta)
    return math.ceil(1 / (_FOR_TASKS * delta) - 1e-9) - 1


def calibration(*, tasks: int, delta: float, shared_inputs: bool) -> Calibration:
    """How delta is divided. It depends on no measurement."""
    needed = tasks_needed(delta)
    require(tasks >= needed, f"at least {needed} held-out tasks", tasks=tasks)
    above = math.floor((tasks + 1) * _FOR_TASKS * delta + 1e-9)
    task_delta = above / (tasks + 1)
    row_delta = delta - task_delta if shared_inputs else 1 - task_delta / delta
    return Calibration(tasks + 1 - above, min(row_delta, _MOST_FOR_ROWS))


def error_bound(
    *, error: float, samples: float, tasks: float, delta: float, shared_inputs: bool = False
) -> float:
    """The bound, from the certified error and the test rows of the held-out task that decides it.

    That task has the k-th smallest bound. With the fewest tasks that will do, it is the worst one.

    >>> round(error_bound(error=0.2, samples=100, tasks=24, delta=0.05), 3)
    0.241
    """
    require_fraction(error=error)
    require_count(samples=samples)
    row_delta = calibration(tasks=int(tasks), delta=delta, shared_inputs=shared_inputs).row_delta
    errors: Any = error * samples  # a fraction of a row keeps the bound falling as samples grow
    return clopper_pearson_upper(errors=errors, rows=int(samples), delta=row_delta)
