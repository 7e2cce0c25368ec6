"""The size of the threat, and what was fixed before the training rows were seen."""

import torch

from robust_transfer.contracts import Enclosed, Quantity, RunView, Unavailable
from robust_transfer_plugins.bounds.theorem import FROZEN
from robust_transfer_plugins.quantities.anatomy import made_up_inputs, training_inputs
from robust_transfer_plugins.quantities.estimators.geometry import euclidean_radius
from robust_transfer_plugins.quantities.provenance import sampled_maximum, upper
from robust_transfer_plugins.quantities.table import Provider, Table

_SAMPLES = 8


def _radius(run: RunView) -> Quantity:
    threat = run.outline.setup.threat
    if (radius := euclidean_radius(threat, made_up_inputs(run))) is not None:
        return upper(radius, "the longest allowed change, in the Euclidean norm")
    x = run.shared(training_inputs)
    if isinstance(threat, Enclosed):
        low, high = threat.enclosure(x)
        changes, note = (high - x).maximum(x - low), "the furthest corner of a row's enclosure"
    else:
        generator = run.generator("radius")
        changes = torch.cat([threat.sample(x, generator) - x for _ in range(_SAMPLES)])
        note = "the longest of some random allowed changes"
    return sampled_maximum(float(changes.flatten(1).norm(dim=1).max()), "train", note)


def _fixed_head(run: RunView) -> Quantity:
    head, frozen = run.model_parts.head, run.outline.checks[FROZEN]
    if frozen == "assumed":
        raise Unavailable("the algorithm's source_parts has no representation to compare with")
    return Quantity(float(frozen == "met" and head is not None), "exact")


_PROVIDERS: dict[str, Provider] = {
    "threat/radius": _radius,
    "fixed/threat": lambda run: Quantity(
        float(run.outline.checks["a threat fixed in advance"] == "met"), "exact"
    ),
    "fixed/representation": _fixed_head,
}


class Setting(Table):
    """The threat's radius, and whether the threat and the representation were fixed in advance."""

    providers = _PROVIDERS


QUANTITIES = dict.fromkeys(_PROVIDERS, Setting)
