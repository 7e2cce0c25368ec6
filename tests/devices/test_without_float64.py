"""Apple's MPS has no float64, so a model there is certified through a copy on the CPU."""

import torch
from torch import nn

from attacks.toys import inputs, network, predictions
from robust_transfer import evaluate
from simulated_device import DEVICE, simulated


class Centred(nn.Module):
    """Its mean is a plain attribute, which `Module.cpu` does not move."""

    def __init__(self, device):
        super().__init__()
        self.mean, self.rest = torch.full((1, 4, 4), 0.1).to(device), network().to(device)

    def forward(self, x):
        return self.rest(x - self.mean)


def test_the_certificates_are_the_cpus_and_the_model_stays_where_it_was():
    x, threat = inputs(8), {"name": "linf", "eps": 0.02, "domain": [0, 1]}
    y = predictions(Centred("cpu"), x)
    expected = evaluate(Centred("cpu"), x, y, threat=threat, attacks=["pgd"])
    with simulated(float64=False):
        model = Centred(DEVICE)
        found = evaluate(model, x, y, threat=threat, attacks=["pgd"])
        assert {tensor.device for tensor in (model.mean, *model.parameters())} == {DEVICE}
    assert expected.certified.any() and found.metrics() == expected.metrics()
    torch.testing.assert_close(
        found.certified_margins, expected.certified_margins, atol=1e-4, rtol=0
    )
