import torch

from robust_transfer.experiment.reuse.radius import certified_radii
from robust_transfer_plugins.threats.balls import OFFERS

TRUTH = torch.logspace(-2, 0, 500, dtype=torch.float64)


def test_most_proofs_are_quick_and_useless_quick_ones_cost_at_most_five_percent():
    asked = []

    def certified(threat, rows, quick):
        asked.append(quick)
        return (TRUTH[rows] >= threat.eps) & (not quick)

    shares = certified_radii(OFFERS["linf"](eps=0.1), len(TRUTH), certified) / TRUTH
    assert shares.min() > 0.95 and shares.max() <= 1
    assert sum(asked) > len(asked) / 2
