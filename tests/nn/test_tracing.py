import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from robust_transfer.nn import UnknownLayer, as_graph, is_affine, unknown_layers
from robust_transfer.nn.graph import from_graph, to_graph
from robust_transfer.nn.tracing import trace


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.conv, self.inner = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.dense, self.small, self.one = nn.Linear(32, 3), nn.Linear(2, 3), nn.Linear(32, 1)
        self.relu, self.hard, self.drop = nn.ReLU(inplace=True), nn.Hardswish(), nn.Dropout2d()
        self.line = nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect")
        self.norm = nn.BatchNorm2d(2)
        self.limited = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 3))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("mean", torch.tensor([0.3, 0.6]))
        self.register_buffer("calls", torch.zeros(()))
        self.std = torch.tensor([0.2, 0.4]).view(1, 2, 1, 1)

    def forward(self, x, features=False):
        return x if features else self.function(self, x)


def block(m, x):
    out = m.inner(m.relu(m.norm(m.conv(x))))
    out += x
    return m.dense(m.relu(out).flatten(1))


def crossing(m, x):
    a = m.conv(x).relu()
    b = m.inner(a) + x
    return m.dense((b.tanh() - a).flatten(1))


def unpacking(m, x):
    rows, _, _, _ = x.shape
    return m.dense(x.permute(0, 2, 3, 1).contiguous().view(rows, -1))


def stateful(m, x):
    m.calls += 1
    m.last = x
    return m.dense(x.flatten(1))


def overwriting(m, x):
    h = m.conv(x)
    return m.dense((m.inner(m.relu(h)) + h).flatten(1))


def overwriting_a_view(m, x):
    h = m.conv(x)
    kept = h.flatten(1)
    h += 1
    return m.dense(kept)


def by_channel(m, x):
    for channel in range(2):
        x[:, channel] = (x[:, channel] - m.mean[channel]) / 0.3
    x[:, 0, 0] *= -2
    return m.dense(x.flatten(1))


def filling(m, x):
    out = x.new_ones(len(x), 4)
    out[:, 1:] = m.dense(x.flatten(1))
    return out


def unused(m, x):
    out = m.dense(x.flatten(1))
    m.probabilities = out.softmax(1)
    return out


READABLE = {
    "view": lambda m, x: m.dense(F.relu(m.conv(x)).view(x.size(0), -1)),
    "len": lambda m, x: m.dense(torch.relu(m.conv(x)).reshape(len(x), -1)) * 1000,
    "fixed width": lambda m, x: m.dense(x.float().view(-1, 32)) / m.temperature,
    "normalise": lambda m, x: m.dense(torch.flatten((x - m.mean.view(2, 1, 1)) / m.std, 1)),
    "squeeze": lambda m, x: 2 - m.one(x.flatten(1)).squeeze(),
    "column": lambda m, x: -m.dense(x.flatten(1))[:, -1].sigmoid(),
    "mean": lambda m, x: m.small(m.drop(m.conv(x)).mean((2, 3))),
    "pools": lambda m, x: m.small(F.avg_pool2d(F.max_pool2d(x, 2), 2).flatten(1)),
    "dropout": lambda m, x: m.dense(F.dropout(x, 0.5, m.training).flatten(1)),
    "functional": lambda m, x: F.conv2d(x, m.conv.weight, padding=1).flatten(1) @ m.dense.weight.T,
    "ensemble": lambda m, x: sum(f(x.flatten(1)) for f in (m.dense, m.limited)) / 2,
    "block": block,
    "crossing": crossing,
    "unpacking": unpacking,
    "stateful": stateful,
    "overwriting": overwriting,
    "overwriting a view": overwriting_a_view,
    "by channel": by_channel,
    "filling": filling,
    "unused": unused,
    "is_tensor": lambda m, x: m.dense(x.flatten(1)) + torch.is_tensor(x),
    "cat": lambda m, x: m.dense(torch.cat([m.conv(x)[:, :1].relu(), x[:, 1:]], 1).flatten(1)),
    "stack": lambda m, x: torch.stack([f(x.flatten(1)) for f in (m.dense, m.limited)]).mean(0),
    "pad": lambda m, x: m.dense(F.pad(x[..., ::2], (1, 1), value=0.3).flip(2).flatten(1)),
    "columns": lambda m, x: m.small(x.flatten(1)[:, [7, 7]]),
    "sequence": lambda m, x: m.small(m.line(x.flatten(2)).mT).relu().sum(1),
    "rows last": lambda m, x: (m.dense.weight @ x.flatten(1).T + m.dense.bias[:, None]).T,
    "einsum": lambda m, x: torch.einsum("kd,nd->nk", m.dense.weight, x.flatten(1)),
    "vector": lambda m, x: x.flatten(1) @ m.one.weight[0],
    "activations": lambda m, x: F.gelu(F.elu(F.leaky_relu(m.conv(x), 0.2), 2)).clamp(max=0.1),
    "more": lambda m, x: F.softplus(F.silu(F.relu6(9 * m.conv(x))), beta=2).mean((2, 3)),
}
UNREADABLE = {
    "calls sin": lambda m, x: m.dense(torch.sin(x).flatten(1)),
    "calls hardswish in Hardswish": lambda m, x: m.dense(m.hard(x).flatten(1)),
    "calls mul": lambda m, x: m.dense((x * x).flatten(1)),
    "calls reciprocal": lambda m, x: m.dense((1 / x).flatten(1)),
    "calls gt": lambda m, x: m.dense(x.where(x > -1, 5).flatten(1)),
    "calls softplus": lambda m, x: m.dense(F.softplus(x, threshold=3).flatten(1)),
    "calls to_copy": lambda m, x: m.dense(x.long().float().flatten(1)),
    "other rows of its batch": lambda m, x: m.dense((x - x.mean(0)).flatten(1)),
    "calls bernoulli": lambda m, x: m.dense(F.dropout(x).flatten(1)),
    "control flow": lambda m, x: m.dense(x.flatten(1)) if x.sum() > 0 else x,
    "random": lambda m, x: m.dense(x.flatten(1) + 1e-9 * torch.randn(32)),
    "one tensor": lambda m, x: (m.dense(x.flatten(1)), x),
    "with numpy": lambda m, x: m.dense(x.flatten(1)) + int(x.detach().numpy().max() > 2),
    "with tolist": lambda m, x: m.dense(x.flatten(1)) + int(max(x.flatten().tolist()) > 2),
}
X = torch.rand(5, 2, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", READABLE)
def test_the_graph_computes_the_same_and_can_be_stored(name):
    model = Net(READABLE[name]).eval()
    graph = as_graph(model, X)
    assert not unknown_layers(graph)
    loaded = from_graph(json.loads(json.dumps(to_graph(graph))), None).eval()
    loaded.load_state_dict(graph.state_dict())
    other = 3 * torch.randn(7, 2, 4, 4)
    torch.testing.assert_close(loaded(other), model(other.clone()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reason", UNREADABLE)
def test_anything_else_is_left_alone_with_a_reason(reason):
    model = Net(UNREADABLE[reason])
    assert as_graph(model, X) is model
    with pytest.raises(UnknownLayer, match=reason):
        trace(model, X)


def test_a_forward_hook_is_part_of_the_graph():
    model = Net(block).eval()
    plain = model(X)
    model.conv.register_forward_hook(lambda *call: -call[2].tanh())
    graph = as_graph(model, X)
    assert not unknown_layers(graph) and not torch.allclose(graph(X), plain)
    torch.testing.assert_close(graph(X), model(X))


@pytest.mark.parametrize("name", ["view", "mean", "block"])
def test_without_inputs_their_shape_is_guessed(name):
    model = Net(READABLE[name]).eval()
    graph = as_graph(model)
    assert not unknown_layers(graph)
    torch.testing.assert_close(graph(X), model(X))


def test_tracing_shares_weights_and_leaves_the_model_as_it_was():
    model = Net(stateful)
    model.norm.eval()
    names, state = set(vars(model)), torch.get_rng_state()
    graph = as_graph(model)
    assert graph[-1].weight is model.dense.weight
    assert is_affine(graph)
    assert set(vars(model)) == names
    assert model.calls == 0
    assert model.training and model.dense.training and not model.norm.training
    assert torch.equal(state, torch.get_rng_state())


def test_sizes_come_from_the_inputs():
    model = Net(lambda m, x: m.small(F.avg_pool2d(x, x.size(3)).flatten(1)))
    assert as_graph(model) is model
    torch.testing.assert_close(as_graph(model, X)(X), model(X))


def test_a_known_model_is_returned_as_it_is():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    assert as_graph(model) is model
