"""A robust-transfer regularizer. Its fields are its config keys."""

from dataclasses import dataclass

from robust_transfer import hookimpl


@dataclass(frozen=True)
class ReleasedRegularizerRegularizer:
    """The Euclidean norm, unsquared."""

    strong_convexity = 0.0

    def value(self, weights):
        return weights.norm(dim=-1)

    def proximal(self, weights, strength):
        length = weights.norm(dim=-1, keepdim=True).clamp_min(1e-30)
        return weights * (1 - strength / length).clamp_min(0)


@hookimpl
def register_regularizers():
    return {"released_regularizer": ReleasedRegularizerRegularizer}
