"""The size of the inputs, and of the threat."""

import torch

from robust_transfer.bounds.anatomy import training_inputs
from robust_transfer.bounds.estimators.geometry import euclidean_radius
from robust_transfer.bounds.provenance import sampled_maximum, upper
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Enclosed, Quantity

_SAMPLES = 8


def _radius(known: Quantities) -> Quantity:
    evidence, x = known.evidence, known.shared(training_inputs)
    threat = evidence.outline.setup.threat
    if (radius := euclidean_radius(threat, x)) is not None:
        return upper(radius, "the longest allowed change, in the Euclidean norm")
    if isinstance(threat, Enclosed):
        low, high = threat.enclosure(x)
        changes, note = (high - x).maximum(x - low), "the furthest corner of a row's enclosure"
    else:
        generator = evidence.generator("radius")
        changes = torch.cat([threat.sample(x, generator) - x for _ in range(_SAMPLES)])
        note = "the longest of some random allowed changes"
    return sampled_maximum(float(changes.flatten(1).norm(dim=1).max()), "train", note)


PROVIDERS: dict[str, Provider] = {
    "threat/radius": _radius,
    "input/dimension": lambda known: Quantity(known.evidence.train.x[0].numel(), "exact"),
}
