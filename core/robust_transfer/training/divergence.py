"""Stopping a stage whose objective is no longer a number."""

import math


class Diverged(FloatingPointError):
    """The objective is NaN or infinite. Every rank finds this at the same step."""


def require_finite(objective: float, stage: str, when: str) -> None:
    if not math.isfinite(objective):
        raise Diverged(
            f"The objective of the stage {stage!r} became {objective} {when}. "
            "Lower its learning_rate, or set clip_norm."
        )
