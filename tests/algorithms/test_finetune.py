import copy

import pytest
import torch
from torch import nn

from robust_transfer.experiment.prepare import prepare
from robust_transfer.nn import chain
from small import learn
from transfer import GOOD, linear, objective, on_rows


def network(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs)
    ).eval()


def tuned(model, kind="binary", **algorithm):
    target = {"epochs": 15, "learning_rate": 0.02, **algorithm.pop("target", {})}
    algorithm = {"name": "finetune", "target": target, **algorithm}
    return learn(on_rows(kind, auxiliary=model, attack="fgsm", algorithm=algorithm))


def distance(model, start):
    pairs = zip(model.parameters(), start.parameters(), strict=True)
    return sum((a - b).square().sum().item() for a, b in pairs)


def test_full_tuning_moves_every_weight_but_no_statistic_and_not_the_original():
    start = network()
    before = copy.deepcopy(start)
    learner, model = tuned(start)
    assert distance(start, before) == 0
    pairs = zip(model.parameters(), before.parameters(), strict=True)
    assert not any(torch.equal(a, b) for a, b in pairs)
    assert all(torch.equal(a, b) for a, b in zip(model.buffers(), before.buffers(), strict=True))
    still = {"epochs": 1, "learning_rate": 1e-9}
    assert objective(learner) < objective(tuned(start, target=still)[0]) - 0.02


def test_l2sp_penalises_the_distance_from_the_start():
    start = network()
    learner, near = tuned(start, method="l2sp", lam=1, target={"objective": "standard"})
    assert distance(near, start) < distance(tuned(start)[1], start) / 10
    task = learner.job.tasks.train
    loss = nn.functional.binary_cross_entropy_with_logits(near(task.x)[:, 0], task.y.float())
    assert objective(learner) == pytest.approx(loss.item() + distance(near, start), abs=1e-5)


def test_roli_fits_a_new_head_before_it_tunes():
    still = {"epochs": 1, "learning_rate": 1e-9}
    start = network(outputs=7)
    learner, _ = tuned(start, "multiclass", method="roli", target=still, head={"epochs": 30})
    assert list(learner.ledger.fits) == ["adapt/head", "adapt/target"]
    assert learner.ledger.facts["head"] == "new"
    assert objective(learner) < objective(tuned(start, "multiclass", target=still)[0]) - 0.1
    assert list(learner.job.baselines) == ["scratch"]


def test_scratch_keeps_the_layers_and_forgets_the_weights():
    job = prepare(on_rows("binary", auxiliary=linear(GOOD), algorithm="finetune"))
    assert list(job.baselines) == ["auxiliary", "scratch"]
    assert job.baselines["scratch"].config.algorithm.method == "scratch"
    other = network()
    with torch.no_grad():
        for weight in other.parameters():
            weight += 1
    models = [
        tuned(start, method="scratch", target={"epochs": 2})[1] for start in (network(), other)
    ]
    assert distance(*models) == 0


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_trades_matches_its_closed_form_on_a_linear_model(kind):
    """The worst divergence of one logit lies at one of its two extremes."""
    target = {"objective": "trades", "epochs": 1, "learning_rate": 1e-9}
    algorithm = {"name": "finetune", "target": target}
    attack = {"name": "pgd", "steps": 5, "restarts": 12}
    learner, _ = learn(on_rows(kind, auxiliary=linear(GOOD), algorithm=algorithm, attack=attack))
    task = learner.job.tasks.train
    clean, shift = linear(GOOD)(task.x)[:, 0].detach(), 0.05 * abs(GOOD[0, :-1]).sum()
    if kind == "regression":
        expected = (clean - task.y).square().mean() + 6 * shift**2 / 2
    else:
        here = torch.distributions.Bernoulli(logits=clean)
        ends = [torch.distributions.Bernoulli(logits=clean + sign * shift) for sign in (1, -1)]
        worst = torch.maximum(*(torch.distributions.kl_divergence(here, end) for end in ends))
        expected = (6 * worst - here.log_prob(task.y.float())).mean()
    assert objective(learner) == pytest.approx(float(expected), abs=1e-3)


def test_a_larger_trades_weight_gives_a_flatter_model():
    def steepness(weight):
        target = {
            "objective": "trades",
            "trades_weight": weight,
            "epochs": 25,
            "learning_rate": 0.2,
        }
        return tuned(nn.Linear(5, 3), "multiclass", target=target)[1][-1].weight.abs().sum()

    assert steepness(100) < steepness(0) / 1.5


@pytest.mark.parametrize("name", ["adversarial", "certified", "awp"])
def test_lora_changes_each_matrix_by_its_rank_and_leaves_plain_layers(name):
    torch.manual_seed(0)
    layers = [nn.Linear(5, 12), nn.ReLU(), nn.Unflatten(1, (3, 4)), nn.Conv1d(3, 4, 3)]
    start = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 1))
    learner, model = tuned(start, method="lora", lora_rank=2, target={"objective": name})
    assert [type(layer) for layer in chain(model)] == [type(layer) for layer in start]
    for before, after in zip(start[:4:3], chain(model)[:4:3], strict=True):
        change = (after.weight - before.weight).flatten(1)
        assert torch.linalg.matrix_rank(change, atol=1e-5) == 2
        assert torch.equal(after.bias, before.bias)
    if name == "certified":  # the objective saw the merged weights, and not looser factors
        trained = tuned(model, target={"objective": name, "epochs": 1, "learning_rate": 1e-12})
        assert objective(trained[0]) == pytest.approx(objective(learner), abs=1e-5)
