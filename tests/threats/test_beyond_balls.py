import itertools
import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from robust_transfer import InputError, evaluate
from robust_transfer.contracts import Task, Tasks
from robust_transfer_plugins.threats.balls import L2, Linf
from robust_transfer_plugins.threats.patch import Patch
from robust_transfer_plugins.threats.sphere import Sphere
from robust_transfer_plugins.threats.transformations import Transformations
from robust_transfer_plugins.threats.union import Union

THREATS = {
    "transformations": Transformations(1, (-15.0, 15.0)),
    "patch": Patch((1, 2)),
    "sphere": Sphere(0.2),
    "clipped sphere": Sphere(0.2, (0.0, 1.0)),
    "union": Union((Linf(0.03, (0.0, 1.0)), L2(0.2), Union((Patch(1), Transformations(0, (9,)))))),
}


def images(rows=24, shape=(1, 4, 5)):
    return torch.rand(rows, *shape, generator=torch.Generator().manual_seed(0))


def network(outputs=3, activation=nn.ReLU):
    """Centred, so that the images fall in different classes."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(20, 8), activation(), nn.Linear(8, outputs))
    model[-1].bias.data -= model(images()).mean(0).detach()
    return model


def attacked(model, threat, rows=24, **options):
    x = images(rows)
    return evaluate(model, x, model(x).argmax(1), threat=threat, **options)


@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 5)])
@pytest.mark.parametrize("name", THREATS)
def test_the_set_holds_the_input_its_samples_and_its_projections(name, shape):
    threat, x, generator = THREATS[name], images(shape=shape), torch.Generator().manual_seed(1)
    threat.check(x)
    drawn = threat.sample(x, generator)
    assert threat.contains(x, x).all() and threat.contains(x, drawn).all()
    assert (drawn != x).flatten(1).any(1).float().mean() > 0.6
    for size in (1e-3, 1.0):
        noisy = x + size * torch.randn(x.shape, generator=generator)
        assert threat.contains(x, threat.project(x, noisy)).all()
    assert not threat.contains(x, noisy).any()
    torch.testing.assert_close(threat.project(x, drawn), drawn)
    assert 0 < threat.log_covering_number(20, 0.1) <= threat.log_covering_number(20, 0.01) < 200


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("name", THREATS)
def test_attack_and_certificate_bracket_the_error_and_the_loss(name, outputs):
    model, x = network(outputs), images(12)
    y = model(x).detach()
    options = {"loss": "logistic"} if outputs > 1 else {"tolerance": 0.05}
    y = y.argmax(1) if outputs > 1 else y[:, 0]
    report = evaluate(model, x, y, threat=THREATS[name], **options)
    assert THREATS[name].contains(x, report.adversarial).all()
    assert report.clean_error <= report.attacked_error <= report.certified_error
    assert report.attacked_error + 0.35 > report.certified_error
    assert report.clean_loss < report.attacked_loss <= (report.certified_loss or math.inf)


def test_transformations_are_scipys_and_are_solved_exactly_for_any_layer():
    model, x = network(activation=nn.Hardswish), images()
    threat = Transformations(1, (20.0,), fill=0.5)
    options = {"order": 1, "mode": "grid-constant", "cval": 0.5}
    expected = [
        ndimage.shift(ndimage.rotate(x, angle, (3, 2), False, **options), (0, 0, i, j), **options)
        for angle in (0, 20)
        for i, j in itertools.product((1, 0, -1), repeat=2)
    ]
    expected = torch.tensor(np.stack(expected))
    torch.testing.assert_close(torch.stack(list(threat.variants(x))), expected)
    assert threat.log_covering_number(20, 1e-9) == pytest.approx(math.log(18))
    model[-1].bias.data[0] += 0.1
    robust = torch.stack([model(v).argmax(1) == model(x).argmax(1) for v in expected]).all(0)
    report = attacked(model, threat)
    assert 0 < robust.sum() < len(x)
    assert torch.equal(report.certified, robust) and torch.equal(report.broken, ~robust)


def test_enumeration_certifies_no_random_model():
    model = network()
    model[-1].bias.data[0] += 10
    model.register_forward_hook(lambda _, __, outputs: outputs + torch.rand_like(outputs))
    assert not attacked(model, Transformations(1)).certified.any()


@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU])
def test_a_patch_agrees_with_a_grid_over_every_place(activation):
    model, x = network(activation=activation), images(60)
    model[-1].bias.data[0] += 0.15
    y, robust = model(x).argmax(1), torch.ones(60, dtype=torch.bool)
    values = torch.cartesian_prod(*[torch.linspace(0, 1, 9)] * 2)
    for top, left in itertools.product(range(4), range(4)):
        changed = x.repeat(len(values), 1, 1, 1, 1)
        changed[:, :, 0, top, left : left + 2] = values[:, None]
        robust &= (model(changed.flatten(0, 1)).argmax(1).view(-1, 60) == y).all(0)
    report = attacked(model, {"name": "patch", "size": [1, 2]}, rows=60)
    assert 0 < robust.sum() < 60
    assert torch.equal(report.broken, ~robust)
    assert not (report.certified & ~robust).any()
    assert report.certified.sum() >= robust.sum() * (1 if activation is nn.Identity else 0.6)


def test_a_patch_is_one_rectangle_and_its_cover_counts_places_and_values():
    x = images(1, (3, 4, 5))
    apart, together = x.clone(), x.clone()
    apart[0, 0, 0, 0], apart[0, 2, 2, 0], together[0, :, 1:3, 3:] = 0, 0, 1
    assert Patch(2).contains(x, together) and not Patch(2).contains(x, apart)
    assert not Patch(2).contains(x, together + 0.1 * (together != x))
    task = Task("t", x, torch.zeros(1), None)
    # Twelve values, each within 0.1 / √12 of one of 18 grid points, at no more than 20 places.
    cover = Patch(2).for_tasks(Tasks((), task, task)).log_covering_number(60, 0.1)
    assert cover == pytest.approx(math.log(20 * 18**12))
    assert Patch(2).log_covering_number(60, 0.1) >= cover


def test_the_sphere_has_no_inside_but_a_linear_model_cannot_tell():
    x, threat = images(), Sphere()
    direction = nn.functional.normalize(images().flip(0).flatten(1) - 0.5).view_as(x)
    assert threat.contains(x, x + direction).all()
    assert not threat.contains(x, x + 0.99 * direction).any()
    torch.testing.assert_close(
        threat.project(x, x + 0.01 * direction), x + direction, atol=1e-4, rtol=0
    )
    model = network(activation=nn.Identity)
    sphere, ball = attacked(model, Sphere(0.2)), attacked(model, L2(0.2))
    assert 0 < sphere.attacked_error == ball.attacked_error == sphere.certified_error < 1


def test_a_union_is_as_bad_as_the_worst_member_on_each_row():
    model = network(activation=nn.Identity)
    model[1].weight.data[:, 7] *= 5
    members = [{"name": "linf", "eps": 0.04}, {"name": "l1", "eps": 0.3}]
    first, second = (attacked(model, member, rows=200) for member in members)
    both = attacked(model, {"name": "union", "threats": members}, rows=200)
    assert (first.broken & ~second.broken).any() and (second.broken & ~first.broken).any()
    assert torch.equal(both.broken, first.broken | second.broken)
    assert torch.equal(both.certified, first.certified & second.certified)


def test_a_union_passes_settings_to_its_members():
    union = Union((Linf(0.5, units="std"), Transformations(1)))
    task = Task("t", images(), torch.zeros(24), None)
    assert len(union.for_tasks(Tasks((), task, task)).threats[0].scale) == 20
    assert union.scaled(0.5).threats == (Linf(0.25, units="std"), Transformations(1))
    assert union.describe() == "linf changes up to 0.5, or shifts of up to 1 pixel"
    cover = Union((Transformations(1), Transformations(2))).log_covering_number(20, 1)
    assert cover == pytest.approx(math.log(9 + 25))


@pytest.mark.parametrize(
    ("threat", "attack", "message"),
    [
        ("transformations", "pgd", "'pgd' cannot be used"),
        ({"name": "patch", "size": 2}, "pgd", "'pgd' cannot be used"),
        (THREATS["union"], "fgsm", "'fgsm' cannot be used"),
        (THREATS["union"], {"name": "union", "attacks": ["pgd"]}, "cannot search the member"),
        (THREATS["union"], {"name": "union", "attacks": ["pgd"] * 2}, "2 attacks for 3"),
        (L2(1), "enumerate", "not a finite set"),
        (L2(1), "patch", "needs the threat `patch`"),
        (L2(1), "union", "needs the threat `union`"),
        ({"name": "patch", "size": 5}, "auto", "does not fit images of 4×5"),
        ({"name": "patch", "size": 1, "domain": None}, "auto", "finite domain"),
        ({"name": "transformations", "shift": 4}, "auto", "whole image"),
        ({"name": "union", "threats": []}, "auto", "cannot be empty"),
        (Union((L2(1), Linf(0.1, (0, 0.5)))), "auto", "outside threat.domain"),
    ],
)
def test_what_cannot_work_is_refused(threat, attack, message):
    with pytest.raises(InputError, match=message):
        attacked(network(), threat, attacks=[attack])


@pytest.mark.parametrize("threat", [Patch(1), Transformations()])
def test_image_threats_refuse_a_table(threat):
    with pytest.raises(InputError, match="needs images"):
        threat.check(torch.rand(3, 4))
