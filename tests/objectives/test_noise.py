"""The noise that the objective `noise` shows to the model."""

from types import SimpleNamespace

import pytest
import torch

from robust_transfer import InputError
from robust_transfer.randomness import stream
from robust_transfer_plugins.objectives.noise import Noise
from robust_transfer_plugins.threats.balls import L1, L2, Linf


def added(objective, threat):
    x = torch.full((20_000, 5), 0.5)
    batch = SimpleNamespace(x=x, threat=threat, generator=stream(0), loss=lambda noisy: noisy - x)
    return objective.value(batch)


@pytest.mark.parametrize(
    ("sigma", "threat", "deviations"),
    [
        (None, L2(0.5, domain=(0, 1)), [0.5] * 5),  # the noise is not clipped
        (None, L1(0.5), [0.5] * 5),
        (None, Linf(0.5, scale=(1, 1, 1, 3, 0)), [1, 1, 1, 3, 0]),
        (2, L2(0.5, scale=(1, 1, 1, 3, 0)), [2, 2, 2, 6, 0]),
    ],
)
def test_the_noise_follows_the_threat(sigma, threat, deviations):
    found = added(Noise(sigma), threat).square().mean(0).sqrt()
    assert found.tolist() == pytest.approx(deviations, rel=0.02)


def test_a_threat_that_is_no_ball_is_refused():
    with pytest.raises(InputError, match="norm ball"):
        added(Noise(), object())
