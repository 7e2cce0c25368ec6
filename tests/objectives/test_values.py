"""Each objective on one batch, against the formula written out with plain torch."""

import copy
from dataclasses import dataclass, replace
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from robust_transfer import InputError, PluginError
from robust_transfer.contracts import (
    Auxiliary,
    Episodes,
    Head,
    ObjectiveTraits,
    Stage,
    Task,
    Training,
    traits_of,
)
from robust_transfer.experiment.prepare import prepare
from robust_transfer.nn import MultiTask
from robust_transfer.randomness import stream
from robust_transfer.training.attack_goals import keeping_small_gradients
from robust_transfer.training.objectives import StageObjective
from robust_transfer.training.stage_work import StageWork
from robust_transfer_plugins.objectives.awp import AWP
from robust_transfer_plugins.objectives.mart import MART
from robust_transfer_plugins.objectives.mtl_ibp import MTLIBP
from robust_transfer_plugins.objectives.plain import Adversarial
from robust_transfer_plugins.objectives.trades import TRADES
from small import small

EPS, ROWS = 0.1, 12


@pytest.fixture(scope="module")
def setup():
    return prepare(small(threat={"eps": EPS}, attack={"name": "fgsm", "random_start": False})).setup


def task_of(classes, name="rows"):
    y = torch.arange(ROWS) % classes if classes else torch.randn(ROWS)
    return Task(name, torch.randn(ROWS, 5), y, tuple(map(str, range(classes))) or None)


def network(classes, batch_norm=False):
    torch.manual_seed(0)
    norm = [nn.BatchNorm1d(8)] if batch_norm else []
    layers = [nn.Linear(5, 8), *norm, nn.ReLU(), nn.Linear(8, classes if classes > 2 else 1)]
    return nn.Sequential(*layers), task_of(classes)


def value_of(objective, model, tasks, setup, before=lambda: None, **extra):
    order = torch.arange(ROWS * len(tasks))
    stage = Stage("one", model, tasks, Training(objective, batch_size=24), order=order, **extra)
    work = StageWork(StageObjective(stage, setup, objective, traits_of(objective), "attack"), 0)
    before()
    return work.step(work.batches()[0], setup.threat, stream(0)).mean(objective.value)


def logits(model, x):
    outputs = model(x)
    return F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def fgsm(model, task):
    x, model = task.x.clone().requires_grad_(), copy.deepcopy(model).eval()
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits(model, x), task.y), x)
    return task.x + EPS * gradient.sign()


def assert_same_value_and_gradients(ours, model, theirs, twin):
    torch.testing.assert_close(ours, theirs)
    found = torch.autograd.grad(ours, list(model.parameters()))
    torch.testing.assert_close(found, torch.autograd.grad(theirs, list(twin.parameters())))


@pytest.mark.parametrize("classes", [2, 4])
def test_mart(setup, classes):
    model, task = network(classes)
    p, q = (logits(model, x).softmax(1) for x in (task.x, fgsm(model, task)))
    own = F.one_hot(task.y).bool()
    boosted = -q[own].log() - (1 - q.masked_fill(own, 0).amax(1)).log()
    direct = boosted + 3 * (p * (p / q).log()).sum(1) * (1 - p[own])
    ours = value_of(MART(weight=3), model, [task], setup)
    assert_same_value_and_gradients(ours, model, direct.mean(), model)


@pytest.mark.parametrize("classes", [2, 4])
def test_mtl_ibp(setup, classes):
    model, task = network(classes)
    first, _, last = model
    centre, radius = first(task.x), EPS * first.weight.abs().sum(1)
    low, high = (centre - radius).relu(), (centre + radius).relu()
    weight, bias = last.weight, last.bias
    if classes == 2:
        weight, bias = F.pad(weight, (0, 0, 1, 0)), F.pad(bias, (1, 0))
    lead = weight[None] - weight[task.y][:, None]  # of each class over the true one
    worst = (lead * high[:, None]).maximum(lead * low[:, None]).sum(2) + bias - bias[task.y, None]
    attacked = F.cross_entropy(logits(model, fgsm(model, task)), task.y)
    direct = 0.7 * attacked + 0.3 * F.cross_entropy(worst, task.y)
    ours = value_of(MTLIBP(alpha=0.3), model, [task], setup)
    assert_same_value_and_gradients(ours, model, direct, model)


def test_awp_moves_a_copy_and_leaves_the_model_as_one_pass_would(setup):
    model, task = network(4, batch_norm=True)
    worst, proxy, moved = fgsm(model, task), copy.deepcopy(model), copy.deepcopy(model)
    F.cross_entropy(proxy(worst), task.y).backward()
    for weight, probe in zip(moved.parameters(), proxy.parameters(), strict=True):
        if weight.ndim > 1:
            weight.data += 0.05 * weight.data.norm() * probe.grad / probe.grad.norm()
    direct = F.cross_entropy(moved(worst), task.y)
    ours = value_of(AWP(gamma=0.05), model, [task], setup)
    assert_same_value_and_gradients(ours, model, direct, moved)
    torch.testing.assert_close(list(model.parameters()), list(proxy.parameters()), rtol=0, atol=0)
    torch.testing.assert_close(list(model.buffers()), list(moved.buffers()))


@dataclass(frozen=True)
class Formula:
    value: object
    traits: ObjectiveTraits = ObjectiveTraits()  # noqa: RUF009


def test_an_objective_can_differentiate_its_inputs(setup):
    def slope(x, loss):
        return torch.autograd.grad(loss.sum(), x, create_graph=True)[0].square().sum(1)

    model, task = network(3)
    x = task.x.clone().requires_grad_()
    direct = slope(x, F.cross_entropy(model(x), task.y, reduction="none")).mean()
    penalty = Formula(lambda batch: slope(batch.x.requires_grad_(), batch.loss(batch.x)))
    torch.testing.assert_close(value_of(penalty, model, [task], setup), direct)


def test_an_objective_can_distil_from_the_start_and_from_an_auxiliary_model(setup):
    def distance(batch):
        teachers = batch.initial_outputs(batch.x) + 2 * batch.auxiliary_outputs(batch.x)
        return (batch.outputs() - teachers).square().sum(1)

    model, task = network(3, batch_norm=True)
    start, head = copy.deepcopy(model).eval(), nn.Linear(5, 3)
    setup = replace(setup, auxiliary=(Auxiliary("teacher", nn.Sequential(), nn.Tanh(), head),))
    ours = value_of(Formula(distance), model, [task], setup, lambda: model[0].weight.data.mul_(2))
    direct = (model(task.x) - start(task.x) - 2 * head(task.x.tanh())).square().sum(1).mean()
    torch.testing.assert_close(ours, direct)


def test_small_boxes_around_other_points_are_exact_on_a_linear_model(setup):
    def sabr(batch):
        centre = batch.attacked(threat=batch.threat.scaled(0.6))
        return batch.certified_loss(centre, threat=batch.threat.scaled(0.4))

    model, task = nn.Linear(5, 1), task_of(2)
    margin = (2 * task.y - 1) * model(task.x)[:, 0] - EPS * model.weight.abs().sum()
    ours = value_of(Formula(sabr), model, [task], setup)
    torch.testing.assert_close(ours, F.softplus(-margin).mean())


OBJECTIVES = [Adversarial(), TRADES(), MART(), MTLIBP(), AWP(gamma=0), AWP(0, MTLIBP())]


@pytest.mark.parametrize("objective", [each for each in OBJECTIVES if each != TRADES()])
def test_a_stage_on_unlike_tasks_is_the_mean_of_its_tasks(setup, objective):
    torch.manual_seed(0)
    tasks = [task_of(2, "two"), task_of(3, "three")]
    model = MultiTask(nn.Sequential(nn.Linear(5, 8), nn.ReLU()), tasks, Head())
    alone = [value_of(objective, model.task_model(i), [t], setup) for i, t in enumerate(tasks)]
    torch.testing.assert_close(value_of(objective, model, tasks, setup), sum(alone) / 2)


def test_an_episode_is_attacked_against_its_clean_class_means(setup):
    torch.manual_seed(0)
    task = task_of(2)
    model, losses = MultiTask(nn.Identity(), [task], Head()), []
    for row in range(ROWS):
        others = torch.arange(ROWS) != row
        means = torch.stack([task.x[others & (task.y == label)].mean(0) for label in range(2)])
        corners = task.x[row] + EPS * torch.tensor(list(product([-1.0, 1.0], repeat=5)))
        scores = -0.8 * (corners[:, None] - means).square().sum(2)
        losses.append(F.cross_entropy(scores, task.y[row].expand(32), reduction="none").max())
    ours = value_of(Adversarial(), model, [task], setup, episodes=Episodes(2, 6))
    torch.testing.assert_close(ours, torch.stack(losses).mean())


@pytest.mark.parametrize("objective", [*OBJECTIVES, AWP(0.01, TRADES())])
def test_every_objective_trains_a_body_on_episodes(setup, objective):
    torch.manual_seed(0)
    task = task_of(3)
    model = MultiTask(nn.Sequential(nn.Linear(5, 8), nn.ReLU()), [task], Head())
    value_of(objective, model, [task], setup, episodes=Episodes(3, 4)).backward()
    assert 0 < model.body[0].weight.grad.norm() < torch.inf


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Formula(lambda batch: batch.loss().mean()), "one number for each of the 12 rows"),
        (Formula(lambda batch: batch.loss(batch.x[:3])), "passed 3 inputs"),
        (Formula(lambda b: b.loss(b.attacked()), ObjectiveTraits(attacks=False)), "traits deny"),
    ],
)
def test_a_broken_contract_is_named(setup, objective, message):
    model, task = network(3)
    with pytest.raises(PluginError, match=message):
        value_of(objective, model, [task], setup)


def test_a_subclass_with_its_own_value_is_not_replaced_by_a_solver():
    class Doubled(Adversarial):
        def value(self, batch):
            return 2 * super().value(batch)

    class Renamed(Adversarial):
        pass

    assert (traits_of(Doubled()).plain_loss, traits_of(Renamed()).plain_loss) == (None, "attacked")


def test_mart_is_refused_for_regression_before_training():
    with pytest.raises(InputError, match="'mart' does not suit regression"):
        prepare(small(data={"kind": "regression"}), ["algorithm.source.objective=mart"])


def test_an_attack_in_float16_sees_the_gradient_of_a_confident_row():
    layer, x = nn.Linear(2, 1), torch.ones(1, 2, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        plain = layer(x).float()
        kept = keeping_small_gradients(lambda inputs: layer(inputs).float(), x)
    assert not torch.autograd.grad(1e-12 * plain.sum(), x)[0].any()
    found = torch.autograd.grad(1e-12 * kept.sum(), x)[0]
    torch.testing.assert_close(1e12 * found, layer.weight, rtol=2e-3, atol=0)
