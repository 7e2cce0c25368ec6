"""The checks that keep every formula inside the domain where it means something."""

import math


class ConditionViolated(ValueError):
    """A formula was asked for a value where its own conditions fail.

    Attributes:
        condition: The requirement, such as ``"regularization > smoothness"``.
        found: The values that break it; may be empty.
    """

    def __init__(self, condition: str, found: str = "") -> None:
        super().__init__(condition, found)
        self.condition = condition
        self.found = found

    def __str__(self) -> str:
        return f"needs {self.condition}" + (f" (got {self.found})" if self.found else "")


def require(holds: bool, condition: str, **values: float) -> None:
    """Raise `ConditionViolated` unless `holds`, quoting `values` in the message."""
    if not holds:
        found = ", ".join(f"{name} = {value:.6g}" for name, value in values.items())
        raise ConditionViolated(condition, found)


def require_finite(**values: float) -> None:
    """Require each value to be a finite number."""
    for name, value in values.items():
        require(math.isfinite(value), f"a finite {name}", **{name: value})


def require_non_negative(**values: float) -> None:
    """Require each value to be finite and at least 0."""
    require_finite(**values)
    for name, value in values.items():
        require(value >= 0, f"{name} >= 0", **{name: value})


def require_positive(**values: float) -> None:
    """Require each value to be finite and above 0."""
    require_finite(**values)
    for name, value in values.items():
        require(value > 0, f"{name} > 0", **{name: value})


def require_count(**values: float) -> None:
    """Require each value to be finite and at least 1. Fractions pass, so that one can solve."""
    require_finite(**values)
    for name, value in values.items():
        require(value >= 1, f"{name} >= 1", **{name: value})


def require_fraction(**values: float) -> None:
    """Require each value to lie in [0, 1]."""
    for name, value in values.items():
        require(0 <= value <= 1, f"0 <= {name} <= 1", **{name: value})


def require_probability(**values: float) -> None:
    """Require each value to lie strictly between 0 and 1, as a failure probability must."""
    for name, value in values.items():
        require(0 < value < 1, f"0 < {name} < 1", **{name: value})


def log_confidence(delta: float) -> float:
    """Return ``log(1 / delta)`` for a failure probability, after checking it."""
    require_probability(delta=delta)
    return -math.log(delta)
