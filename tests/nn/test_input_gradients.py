import pytest
import torch
from torch import nn

from robust_transfer.nn.input_gradients import quick_input_gradients


@pytest.mark.parametrize(
    ("channels", "settings", "quick"),
    [
        (1, {"padding": 1}, True),
        (3, {"stride": (2, 3), "padding": (0, 2), "dilation": (2, 1), "bias": False}, True),
        (1, {"padding": "same"}, False),
        (1, {"padding": 1, "padding_mode": "reflect"}, False),
        (2, {"stride": 2, "groups": 2}, False),
    ],
)
def test_it_is_torchs_own_gradient_and_leaves_the_layer_as_it_was(channels, settings, quick):
    layer = nn.Conv2d(channels, 4, (3, 5), **settings).double()
    model = nn.Sequential(layer, nn.Conv2d(4, 2, 1), nn.Flatten()).double()
    x = torch.rand(2, channels, 12, 11, dtype=torch.float64, requires_grad=True)

    def derivatives():
        (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        by_row = torch.func.vmap(torch.func.grad(lambda row: model(row[None]).sin().sum()))(x)
        return first, torch.autograd.grad(first.square().sum(), x), by_row

    with quick_input_gradients(model):
        ours = derivatives()
        assert ("Folded" in layer(x).grad_fn.name()) == quick
    torch.testing.assert_close(ours, derivatives(), rtol=0, atol=1e-12)
    assert torch.autograd.grad(layer(x).sum(), layer.weight)[0].any()


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize("last", [nn.Flatten(), Viewing()])
def test_only_known_layers_meet_another_layout(last):
    model, x = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 2, 3), last), torch.rand(2, 1, 8, 8)
    expected = model(x)
    with quick_input_gradients(model):
        torch.testing.assert_close(model(x), expected)
        assert model[0](x).is_contiguous() == isinstance(last, Viewing)


def test_the_gradient_keeps_the_layout_of_the_activations():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 2, 3), nn.Flatten(), nn.ReLU(True))
    with quick_input_gradients(model):
        hidden = model[:2](torch.rand(2, 1, 8, 8, requires_grad=True))
        (gradient,) = torch.autograd.grad(model[2:](hidden).sum(), hidden)
    assert gradient.stride() == hidden.stride() and not gradient.is_contiguous()
    assert torch.equal(gradient, (hidden > 0).float()) and "forward" not in vars(model[2])
