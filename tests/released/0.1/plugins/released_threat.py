"""A robust-transfer threat. Its fields are its config keys."""

from dataclasses import dataclass

import torch

from robust_transfer import hookimpl


@dataclass(frozen=True)
class ReleasedThreatThreat:
    """Add the same amount, at most `size`, to every feature."""

    size: float = 0.1

    def contains(self, x, candidate):
        change = (candidate - x).flatten(1)
        even = change.amax(dim=1) - change.amin(dim=1) <= 1e-5
        return even & (change.abs().amax(dim=1) <= self.size + 1e-5)

    def sample(self, x, generator):
        shift = x.new_empty(len(x), *[1] * (x.ndim - 1))
        return x + shift.uniform_(-self.size, self.size, generator=generator)

    def enclosure(self, x) -> tuple[torch.Tensor, torch.Tensor]:
        """Optional: it lets interval bounds certify."""
        return x - self.size, x + self.size


@hookimpl
def register_threats():
    return {"released_threat": ReleasedThreatThreat}
