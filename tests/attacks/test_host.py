"""The host takes no plugin's word."""

from dataclasses import dataclass

import pytest
import torch

from attacks.toys import L1, L2, LINF, hosted, inputs, network, predictions
from robust_transfer import InputError, PluginError, evaluate
from robust_transfer.attacking import Queries

X, MODEL = inputs(12), network()
Y = predictions(MODEL, X)


@dataclass(frozen=True)
class Suspect:
    perturb: object


@pytest.mark.parametrize(
    ("cheat", "message"),
    [
        (lambda p: p.x + 0.11 * (p.x < 0.5), "left the threat set"),
        (lambda p: p.x + 0.1, "left the threat set"),  # the domain
        (lambda p: p.x.mul_(0), "left the threat set"),
        (lambda p: vars(p.threat).update(eps=1.0) or 1 - p.x, "left the threat set"),
        (lambda p: p.x.flip(0), "left the threat set"),
        (lambda p: p.x * torch.nan, "not finite"),
        (lambda p: p.x / 0, "not finite"),
        (lambda p: p.x[1:], "must return a tensor of shape"),
        (lambda p: p.x.numpy(), "must return a tensor of shape"),
        (lambda p: None, "must return a tensor of shape"),
        (lambda p: p.loss(p.x[:3]), "select"),
    ],
)
def test_a_bad_result_is_refused_by_name(cheat, message):
    x = X.clone()
    with pytest.raises(PluginError, match=f"'Suspect'.*{message}"):
        evaluate(MODEL, x, Y, threat=LINF, attacks=[Suspect(cheat)], certifiers=[])
    assert torch.equal(x, X)


@pytest.mark.parametrize("threat", [L2, L1])
def test_a_result_a_thousandth_too_long_is_refused(threat):
    x = torch.full_like(X, 0.5)
    size = threat["eps"] / (4 if threat is L2 else 16)
    hosted(Suspect(lambda p: p.x + size), MODEL, x, Y, threat)
    with pytest.raises(PluginError, match="left the threat set on 12 of 12"):
        hosted(Suspect(lambda p: p.x + 1.001 * size), MODEL, x, Y, threat)


def test_changing_the_model_is_refused_and_undone():
    model = network()

    def sabotage(problem):
        model[-1].bias.data += 1
        return problem.x

    with pytest.raises(PluginError, match=r"changed the model \(3\.bias\)"):
        hosted(Suspect(sabotage), model, X, Y)
    assert torch.equal(model(X), MODEL(X))


def test_changing_the_labels_wins_nothing():
    def relabel(problem):
        problem.y.add_(1).remainder_(3)
        return problem.x * (1 - 1e-6)

    report = evaluate(MODEL, X, Y, threat=LINF, attacks=[Suspect(relabel)], certifiers=[])
    assert report.attacked_error == 0 and report.attacks[0].successes == 0


def test_queries_are_counted_by_the_host():
    def search(problem):
        problem.loss(problem.x)
        problem.select(slice(5)).margin(problem.x[:5].clone().requires_grad_())
        return problem.x

    queries = Queries()
    hosted(Suspect(search), MODEL, X, Y, queries=queries)
    assert (queries.forward, queries.gradient) == (17, 5)


@pytest.mark.parametrize(
    ("attack", "threat", "reason"),
    [
        ("apgd", L1, "annealed"),
        ("square", L1, "linf and l2"),
        ("apgd", {"name": "sphere", "eps": 0.3}, "linf and l2"),
        ("square", {"name": "sphere", "eps": 0.3}, "linf and l2"),
        ("apgd", {"name": "patch", "size": 2}, "linf and l2"),
        ("square", {"name": "union", "threats": [LINF, L2]}, "linf and l2"),
        ("pgd", {"name": "transformations", "angles": [10]}, "projection"),
        ("exact_linear", LINF, "not linear"),
    ],
)
def test_an_attack_refuses_what_it_cannot_search(attack, threat, reason):
    with pytest.raises(InputError, match=f"'{attack}' cannot be used.*{reason}"):
        evaluate(MODEL, X, Y, threat=threat, attacks=[attack], certifiers=[])
