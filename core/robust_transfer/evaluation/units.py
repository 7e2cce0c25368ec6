"""Turning the caller's numbers into floats without changing what the threat means."""

import torch
from torch import Tensor

from robust_transfer.contracts import ChecksInputs, Threat
from robust_transfer.errors import InputError
from robust_transfer.randomness import stream

_SAMPLED_ROWS = 64
_NEGLIGIBLE = 0.01  # rounding, as a share of how far the threat moves a feature


def in_own_units(threat: Threat, x: Tensor) -> bool:
    """Whether bytes fit the threat's domain as they stand. Otherwise they mean x / 255."""
    return is_bounded(threat, torch.stack(x.aminmax(dim=0)).float())


def is_bounded(threat: Threat, x: Tensor) -> bool:
    """Whether the threat has a domain with an upper end, and these rows lie in it."""
    return _accepts(threat, x) and not _accepts(threat, x[:2] + 1e30)


def _accepts(threat: Threat, x: Tensor) -> bool:
    try:
        if isinstance(threat, ChecksInputs):
            threat.check(x)
    except InputError:
        return False
    return True


def rounding_matters(threat: Threat, x: Tensor) -> bool:
    """Whether float32 would move these rows by a noticeable share of what the threat allows.

    A feature that the threat leaves alone is compared with its own spread.
    """
    if x.dtype.itemsize < 4 or x.dtype == torch.float32 or not _accepts(threat, x[:2].double()):
        return False
    parts = (part.double() for part in x.split(256))
    rounding = torch.stack([(p - p.float()).abs().amax(dim=0) for p in parts]).amax(dim=0)
    rows = x[torch.linspace(0, len(x) - 1, _SAMPLED_ROWS).long()].double()
    moves = (threat.sample(rows, stream(0, "rounding")) - rows).abs().amax(dim=0)
    scale = moves.where(moves > 0, rows.amax(dim=0) - rows.amin(dim=0))
    return bool(((rounding > _NEGLIGIBLE * scale) & (scale > 0)).any())
