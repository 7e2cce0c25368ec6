import pytest
import torch
from torch import nn

from robust_transfer.nn import (
    Box,
    CustomLeaf,
    Normalize,
    Sum,
    interval_lower_bounds,
    is_affine,
    lipschitz_bound,
    unknown_layers,
)
from robust_transfer.nn.graph import from_graph, to_graph
from robust_transfer_plugins.representations.networks import CNN, MLP
from robust_transfer_plugins.threats.balls import L1, L2, Linf


class Foreign(CustomLeaf):
    arguments = ("gain",)

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def lipschitz(self):
        return self.gain


class Native(Foreign):
    __module__ = "robust_transfer.tests"


def test_only_the_packages_own_custom_leaves_are_known():
    assert unknown_layers(nn.Sequential(Native(2), Foreign(2))) == ["Foreign"]
    loaded = from_graph(to_graph(Native(3)), None)
    assert type(loaded) is Native and lipschitz_bound(loaded) == 3 and not is_affine(loaded)


def test_a_branch_that_works_in_place_leaves_the_others_input_alone():
    model = Sum(nn.ReLU(inplace=True), nn.Identity())
    assert model(torch.tensor([[-1.0, 2.0]])).tolist() == [[-1, 4]]


@pytest.mark.parametrize("layer", [Normalize((3,)), Sum(nn.Identity(), nn.Linear(1, 3))])
def test_no_layer_copies_features_by_broadcasting(layer):
    with pytest.raises(RuntimeError, match="shape"):
        layer(torch.ones(2, 1))


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.1), L1(0.1)])
def test_interval_bounds_have_the_gradients_of_finite_differences(threat):
    torch.manual_seed(0)
    block = Sum(nn.Identity(), nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU(), block, nn.Linear(3, 2))
    box, directions = Box.around(torch.randn(4, 2).double(), threat), torch.randn(4, 1, 2).double()
    weights = [weight for weight in model.double().parameters() if weight.requires_grad]
    assert torch.autograd.gradcheck(
        lambda *_: interval_lower_bounds(model, box, directions)[1], weights, fast_mode=True
    )


def test_a_cnn_can_pool_and_end_without_a_dense_layer():
    settings = {"channels": (4, 6), "kernels": (5, 3), "strides": (2, 1), "pools": (2, 2)}
    x = torch.rand(3, 1, 28, 19)
    assert CNN(**settings, features=None).build(x.shape[1:])(x).shape == (3, 6 * 4 * 3)
    assert CNN(**settings, features=7).build(x.shape[1:])(x).shape == (3, 7)


def test_clipped_inputs_are_clamped_and_start_at_zero():
    x = torch.linspace(0, 1, 22).view(2, 11)
    network = MLP(hidden=(), features=None, normalize=False, clip=(0.3, 0.5)).build((11,))
    torch.testing.assert_close(network(x), x.clamp(0.3, 0.5) - 0.3)
