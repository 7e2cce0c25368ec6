"""How far the weights move when one training row changes, measured by adapting again."""

from typing import ClassVar

from torch import Tensor, nn

from robust_transfer.contracts import RunView, Task, Unavailable
from robust_transfer_plugins.quantities.estimators.stability import (
    Stability,
    all_weights,
    on_average_stability,
)
from robust_transfer_plugins.quantities.provenance import estimated
from robust_transfer_plugins.quantities.table import Provider, Table

_NOTE = "by adapting again with a held-out row in place of a training row"
_FEWEST_REFITS = 2


def _measured(run: RunView) -> Stability:
    facts = run.outline.facts
    if facts.get("unfinished"):
        raise Unavailable("it takes new fits, which wait for the end of training")
    if facts.get("class_depends_on_rows"):
        raise Unavailable("the features change with the rows, so two fits' weights do not compare")

    def weights(model: nn.Module) -> Tensor:
        """Where only h trains, its weights count in the coordinates of the penalty."""
        if "hypothesis" not in facts:
            return all_weights(model)
        return run.parts_of(model).weights.flatten().cpu()

    def learn(rows: Task) -> nn.Module:
        """An estimate that nobody asked for saves one fit, by starting from the run's own."""
        own = rows is run.train and not run.effort.stability_refits
        return run.model if own else run.refit(rows, "adapt")

    return on_average_stability(
        learn=learn,
        train=run.train,
        spare=run.heldout,
        refits=run.effort.stability_refits or _FEWEST_REFITS,
        generator=run.generator("neighbours"),
        weights=weights,
    )


_PROVIDERS: dict[str, Provider] = {
    "stability/distance": lambda run: estimated(run.shared(_measured).distance, "heldout", _NOTE),
    "stability/squared_distance": lambda run: estimated(
        run.shared(_measured).squared_distance, "heldout", _NOTE
    ),
}


class MeasuredStability(Table):
    """The distance between the weights from samples that differ in one row."""

    providers = _PROVIDERS
    requested_by: ClassVar = dict.fromkeys(_PROVIDERS, "stability_refits")


QUANTITIES = dict.fromkeys(_PROVIDERS, MeasuredStability)
