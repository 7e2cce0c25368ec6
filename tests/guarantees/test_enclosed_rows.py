from itertools import product

import pytest
import torch
from torch import nn

from robust_transfer.contracts import Ball, Scoring, Task
from robust_transfer.nn import Normalize
from robust_transfer.nn.enclosed_rows import BallImage, EnclosedRows
from robust_transfer_plugins.threats.balls import L1, L2, Linf

CORNERS = torch.tensor(list(product((-1.0, 1.0), repeat=3)), dtype=torch.float64)


def scaled():
    layer = Normalize((3,))
    layer.deviation.copy_(torch.tensor([0.5, 1.0, 4.0]))
    return nn.Sequential(layer, nn.Flatten())


BODIES = {
    "identity": nn.Flatten,
    "scaled": scaled,
    "linear": lambda: nn.Linear(3, 3),
    "network": lambda: nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 3), nn.ReLU()),
}


def boundary(threat):
    """Every corner of a linf or l1 ball, or many points on an l2 sphere."""
    if threat.norm == 2:
        return threat.eps * nn.functional.normalize(torch.randn(4000, 3, dtype=torch.float64))
    identity = torch.eye(3, dtype=torch.float64)
    return threat.eps * (torch.cat([identity, -identity]) if threat.norm == 1 else CORNERS)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("threat", [Linf(0.2), L2(0.2), L1(0.2)], ids=lambda t: t.label)
@pytest.mark.parametrize("name", BODIES)
@torch.no_grad()
def test_enclosures_against_brute_force(name, threat, classes):
    torch.manual_seed(0)
    body = BODIES[name]().double()
    task = Task("t", torch.randn(7, 3), torch.randint(classes, (7,)), tuple("abcd"[:classes]))
    rows = EnclosedRows.of(body, task, threat, batch_size=3)
    head, root = torch.randn(task.outputs, 4).double(), torch.randn(4, 4).double()
    margins, (_, deviations) = rows.margins(head), rows.deviations(root @ root.T)
    for place, row in enumerate(task.y.argsort(stable=True)):
        features = nn.functional.pad(body(task.x[row] + boundary(threat)), (0, 1), value=1.0)
        scores = Scoring(task.kind).scores(features @ head.T, task.y[row].expand(len(features)))
        assert (margins[:, place] <= scores.amin(0) + 1e-12).all()
        if name != "network":
            assert torch.allclose(margins[:, place], scores.amin(0), atol=1e-2)
        largest = (features @ root).norm(dim=1).max() * (2**0.5 if classes > 2 else 1)
        assert largest <= deviations[place] + 1e-12


@pytest.mark.parametrize("threat", [Linf(0.2), L2(0.2), L1(0.2)], ids=lambda t: t.label)
@pytest.mark.parametrize("name", ["identity", "scaled", "linear"])
@torch.no_grad()
def test_the_radius_covers_every_change(name, threat):
    torch.manual_seed(0)
    body = BODIES[name]().double()
    longest = (body(boundary(threat)) - body(torch.zeros(1, 3).double())).norm(dim=1).max()
    assert longest - 1e-12 <= BallImage.through(body, (3,), threat).radius <= 1.8 * longest


def test_a_ball_that_grows_with_the_input_is_not_taken_for_a_fixed_one():
    class Relative:
        def ball(self, x):
            return Ball(2.0, 0.1 * x.abs())

    assert BallImage.through(nn.Linear(3, 2), (3,), Relative()) is None
