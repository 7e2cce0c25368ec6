"""The exact complexity of linear margins y w·x, over the w no longer than the model's slopes."""

import math
from functools import partial

from torch import Tensor

from robust_transfer.bounds.anatomy import training_inputs
from robust_transfer.bounds.estimators.geometry import exact_ball, some_rows
from robust_transfer.bounds.estimators.rademacher import margin_complexity
from robust_transfer.bounds.provenance import estimated
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Quantity
from robust_transfer.nn import is_affine
from robust_transfer.nn.affine import affine_matrix
from robust_transfer.theory.conditions import require

_MOST_VALUES = 2**22


def _sample(known: Quantities) -> tuple[Tensor, Tensor, dict[str, float]]:
    evidence = known.evidence
    require(is_affine(evidence.model), "a linear model")
    ball = exact_ball(evidence.outline.setup.threat, known.shared(training_inputs))
    even = ball is not None and ball.norm in (2, math.inf) and len(ball.radii.unique()) == 1
    require(even, "a whole l2 or linf ball, the same for every feature")
    assert ball is not None
    most = max(1, _MOST_VALUES // evidence.train.x[0].numel())
    rows = some_rows(evidence.train, most, evidence.generator("linear rows"))
    x, slopes = rows.inputs().flatten(1).double(), affine_matrix([evidence.model], rows.shape)
    sizes = {
        "weight_radius": float(slopes[0, :-1].norm()),
        "radius": float(ball.radii.max()),
        "order": ball.norm,
    }
    return x, rows.y, sizes


def _complexity(attacked: bool, known: Quantities) -> Quantity:
    x, y, sizes = known.shared(_sample)
    found = margin_complexity(
        x=x,
        y=y,
        weight_radius=sizes["weight_radius"],
        radius=sizes["radius"] * attacked,
        order=sizes["order"],
        generator=known.evidence.generator("margin signs"),
    )
    return estimated(found, "train", "the exact supremum, averaged over random signs")


def _size(name: str, known: Quantities) -> Quantity:
    x, _, sizes = known.shared(_sample)
    own = {"rows": len(x), "input_rms_norm": float(x.square().sum(dim=1).mean().sqrt())}
    from_threat = name in ("radius", "order")
    return Quantity({**own, **sizes}[name], "exact", rows="none" if from_threat else "train")


_SIZES = ("rows", "input_rms_norm", "weight_radius", "radius", "order")
PROVIDERS: dict[str, Provider] = {
    "linear/robust_complexity": partial(_complexity, True),
    "linear/clean_complexity": partial(_complexity, False),
    **{f"linear/{name}": partial(_size, name) for name in _SIZES},
}
