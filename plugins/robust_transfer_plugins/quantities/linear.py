"""The exact complexity of linear margins y w·x, over the w no longer than the model's slopes."""

import math
from functools import partial

from torch import Tensor

from robust_transfer.contracts import Quantity, RunView
from robust_transfer.nn import is_affine
from robust_transfer.nn.affine import affine_matrix
from robust_transfer.solvers.affine import exact_ball
from robust_transfer.solvers.rademacher import margin_complexity
from robust_transfer.theory.conditions import require
from robust_transfer_plugins.quantities.anatomy import made_up_inputs
from robust_transfer_plugins.quantities.estimators.geometry import some_rows
from robust_transfer_plugins.quantities.provenance import beside, estimated
from robust_transfer_plugins.quantities.table import Provider, Table

_MOST_VALUES = 2**22


def _sample(run: RunView) -> tuple[Tensor, Tensor, dict[str, float]]:
    require(is_affine(run.model), "a linear model")
    ball = exact_ball(run.outline.setup.threat, made_up_inputs(run))
    even = ball is not None and ball.norm in (2, math.inf) and len(ball.radii.unique()) == 1
    require(even, "a whole l2 or linf ball, the same for every feature")
    assert ball is not None
    most = max(1, _MOST_VALUES // run.train.x[0].numel())
    rows = some_rows(run.train, most, run.generator("linear rows"))
    x, slopes = rows.inputs().flatten(1).double(), affine_matrix([run.model.cpu()], rows.shape)
    sizes = {
        "weight_radius": float(slopes[0, :-1].norm()),
        "radius": float(ball.radii.max()),
        "order": ball.norm,
    }
    return x, rows.y, sizes


def _complexity(attacked: bool, run: RunView) -> Quantity:
    if attacked:
        beside(run, "linear/clean_complexity")
    x, y, sizes = run.shared(_sample)
    found = margin_complexity(
        x=x,
        y=y,
        weight_radius=sizes["weight_radius"],
        radius=sizes["radius"] * attacked,
        order=sizes["order"],
        generator=run.generator("margin signs"),
    )
    return estimated(found, "train", "the exact supremum, averaged over random signs")


def _size(name: str, run: RunView) -> Quantity:
    x, _, sizes = run.shared(_sample)
    own = {"rows": len(x), "input_rms_norm": float(x.square().sum(dim=1).mean().sqrt())}
    return Quantity({**own, **sizes}[name], "exact")


_SIZES = ("rows", "input_rms_norm", "weight_radius", "radius", "order")
_PROVIDERS: dict[str, Provider] = {
    "linear/robust_complexity": partial(_complexity, True),
    "linear/clean_complexity": partial(_complexity, False),
    **{f"linear/{name}": partial(_size, name) for name in _SIZES},
}


class LinearMargins(Table):
    """The exact Rademacher complexity of a linear model's margins, and the sizes that bound it."""

    providers = _PROVIDERS


QUANTITIES = dict.fromkeys(_PROVIDERS, LinearMargins)
