import numpy as np
import pytest
import torch
from torch import nn

from oracle import optimum, rows
from robust_transfer.errors import InputError
from robust_transfer.experiment.prepare import prepare
from robust_transfer.nn import Sum, is_affine
from robust_transfer.theory.rerm import theorem_3_2_regularization
from robust_transfer_plugins.algorithms.transfer import convex
from robust_transfer_plugins.threats.balls import L1, L2, Linf
from small import learn
from transfer import GOOD, linear, objective, on_rows

BOX = {"name": "linf", "eps": 0.05, "domain": [0, 1]}


@pytest.mark.parametrize(("kind", "loss"), [("binary", "logistic"), ("regression", "squared")])
@pytest.mark.parametrize(
    "threat", [Linf(0.05), Linf(0.05, (0, 1)), L2(0.2), L2(0.2, (0, 1)), L1(0.5), L1(0.5, (0, 1))]
)
def test_plain_linear_learning_matches_cvxpy(kind, loss, threat):
    learner, model = learn(on_rows(kind, threat=threat, algorithm={"name": "arerm", "lam": 0.01}))
    best = optimum(*rows(kind), kind, loss, threat)
    assert objective(learner) == pytest.approx(best, abs=1e-6)
    facts, last = learner.ledger.facts, model[-1]
    assert facts["suboptimality"] < 1e-6
    assert facts["norm_bound_holds"] and facts["hypothesis_norm"] <= facts["norm_bound"]
    # The returned model attains it, by the threat's own account of the worst case.
    x, y = (torch.tensor(part) for part in rows(kind))
    w, b = last.weight.detach().double()[0], last.bias.item()
    high, low = (threat.extreme(x, sign * w.expand_as(x)) @ w + b for sign in (1, -1))
    if kind == "binary":
        losses = nn.functional.softplus(torch.where(y == 1, -low, high))
    else:
        losses = torch.maximum(high - y, y - low) ** 2
    assert float(losses.mean() + 0.01 * (w @ w + b * b)) == pytest.approx(best, abs=2e-6)


@pytest.mark.parametrize(
    ("kind", "changes", "stated"),
    [
        ("regression", {"head": {"free_bias": True}}, {"free_bias": True}),
        ("binary", {"head": {"norm_limit": 0.7}}, {"limit": 0.7}),
        ("binary", {"regularizer": "l1"}, {"lam": 0, "lasso": 0.01}),
        ("binary", {"regularizer": "elastic_net"}, {"lam": 0.005, "lasso": 0.005}),
        ("multiclass", {}, {}),
    ],
)
def test_settings_match_cvxpy(kind, changes, stated):
    learner, _ = learn(on_rows(kind, threat=BOX, algorithm="arerm", **changes))
    loss = "squared" if kind == "regression" else "logistic"
    best = optimum(*rows(kind), kind, loss, Linf(0.05, (0, 1)), **stated)
    assert objective(learner) == pytest.approx(best, abs=1e-6)
    assert (learner.ledger.facts["suboptimality"] is None) == ("free_bias" in stated)


def test_normalised_features_of_unlike_scales_do_not_stall_the_solver():
    import cvxpy as cp

    scale = np.array([0.002, 1, 50, 0.05, 10])
    config = on_rows("regression", threat=Linf(0.05, scale=tuple(scale)), head={"free_bias": True})
    config["data"] |= {"x": (config["data"]["x"] + 9) * scale, "y": config["data"]["y"].round() + 5}
    config["data"]["kind"] = "regression"
    representation, algorithm = {"name": "identity", "normalize": True}, {"name": "arerm", "lam": 1}
    learner, _ = learn({**config, "representation": representation, "algorithm": algorithm})
    x, y = (
        part.double().numpy() for part in (learner.job.tasks.train.x, learner.job.tasks.train.y)
    )
    w, b = cp.Variable(5), cp.Variable()
    miss = cp.abs((x - x.mean(0)) / x.std(0) @ w + b - y) + 0.05 * scale / x.std(0) @ cp.abs(w)
    best = cp.Problem(cp.Minimize(cp.mean(cp.square(miss)) + cp.sum_squares(w))).solve("CLARABEL")
    assert objective(learner) == pytest.approx(best, abs=1e-6)
    assert learner.ledger.fits["adapt/target"].steps < 30


def test_a_linear_auxiliary_model_is_biased_regularisation():
    config = on_rows("regression", threat=L2(0.2), auxiliary=linear(GOOD), algorithm={"lam": 0.5})
    (learner, summed), (other, biased) = learn(config), learn(config, "algorithm.biased=true")
    best = optimum(*rows("regression"), "regression", "squared", L2(0.2), 0.5, centre=GOOD)
    assert [objective(learner), objective(other)] == pytest.approx([best, best], abs=1e-6)
    assert isinstance(summed, Sum) and is_affine(summed)
    moved = torch.cat([biased[-1].weight[0], biased[-1].bias]).detach() - torch.tensor(GOOD[0])
    assert float(moved.norm()) == pytest.approx(learner.ledger.facts["hypothesis_norm"], abs=1e-5)
    x = torch.rand(9, 5)
    torch.testing.assert_close(summed(x), biased(x))


def test_learned_beta_matches_cvxpy_and_finds_the_good_model():
    span = [np.array([[0, 0, 3.0, 0, 0, -1.5]]), GOOD, np.array([[0, 0, 1.0, -3, 0, 1]])]
    algorithm = {"beta": "learned", "lam": 1}
    config = on_rows("binary", threat=BOX, auxiliary=list(map(linear, span)), algorithm=algorithm)
    learner, model = learn(config)
    best = optimum(*rows("binary"), "binary", "logistic", Linf(0.05, (0, 1)), 1, span=span)
    assert objective(learner) == pytest.approx(best, abs=1e-6)
    first, good, last = learner.ledger.facts["beta"]
    assert good > 4 * max(abs(first), abs(last))
    assert model.weights.tolist() == pytest.approx([1, first, good, last])


@pytest.mark.parametrize(("kind", "beta"), [("binary", "learned"), ("regression", [0.5])])
def test_gradient_steps_come_close_to_the_solver(kind, beta, monkeypatch):
    config = on_rows(kind, threat=BOX, auxiliary=linear(GOOD), algorithm={"beta": beta})
    exact, _ = learn(config)
    monkeypatch.setattr(convex, "MOST_VALUES", 0)
    learner, _ = learn(config, "attack=exact_linear")
    assert learner.ledger.facts["solver"] == "gradient"
    assert objective(exact) - 1e-6 <= objective(learner) <= objective(exact) + 5e-3


def test_cross_validation_scores_are_those_of_separate_fits():
    algorithm = {"lam": "cv", "beta": "cv", "lam_grid": [3, 0.03], "beta_grid": [[-1], [1]]}
    config = on_rows("regression", count=8, threat=BOX, auxiliary=linear(GOOD), algorithm=algorithm)
    learner, _ = learn(config, "algorithm.folds=8")
    facts, task, threat = learner.ledger.facts, learner.job.tasks.train, learner.job.setup.threat
    best = min(facts["cross_validation"], key=lambda entry: entry["loss"])
    assert (facts["lam"], facts["beta"]) == (best["lam"], [1]) and best["beta"] == [1]
    fixed, _ = learn(config, f"algorithm.lam={best['lam']}", "algorithm.beta=[1]")
    losses = []
    for row in range(8):
        model, x = fixed.refit(task.select(torch.arange(8) != row), "refit"), task.x[[row]]
        slope = torch.autograd.functional.jacobian(model, x).view(1, 5)
        ends = torch.cat([model(threat.extreme(x, sign * slope)) for sign in (1, -1)])
        losses.append((ends - task.y[row]).square().max().item())
    assert best["loss"] == pytest.approx(np.mean(losses), rel=0.02)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1))


def test_cross_validation_through_a_network_turns_a_harmful_model_off():
    harmful = nn.Sequential(linear(-3 * GOOD), nn.Tanh(), linear(np.array([[5.0, 0]])))
    algorithm = {"beta": "cv", "beta_grid": [[1], [0]], "folds": 2, "target": {"epochs": 5}}
    config = on_rows("binary", threat=BOX, auxiliary=harmful, algorithm=algorithm)
    learner, _ = learn(config, "attack.steps=2")
    assert learner.ledger.facts["beta"] == [0]


@pytest.mark.parametrize(
    "more", [{}, {"biased": True}, {"hypothesis": "kernel"}, {"beta": "learned"}]
)
def test_the_certified_objective_is_the_interval_bound_of_the_returned_model(more):
    import robust_transfer

    algorithm = {"target": {"objective": "certified"}, **more}
    learner, model = learn(on_rows("binary", threat=BOX, auxiliary=network(), algorithm=algorithm))
    facts, task = learner.ledger.facts, learner.job.tasks.train
    report = robust_transfer.evaluate(
        model, task.x, task.y, threat=BOX, loss="logistic", attacks=[], certifiers=["interval"]
    )
    penalty = 0.01 * facts["hypothesis_norm"] ** 2
    penalty += 0.01 * facts["beta"][0] ** 2 / 2 if "beta" in more else 0
    assert facts["solver"] == "convex"
    assert objective(learner) == pytest.approx(report.certified_loss + penalty, abs=1e-4)


@pytest.mark.parametrize("name", ["gaussian", "polynomial"])
def test_an_exact_kernel_without_attack_is_kernel_ridge_regression(name):
    from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

    algorithm = {
        "hypothesis": "kernel",
        "kernel": {"name": name, "bandwidth": 0.8},
        "name": "arerm",
    }
    config = on_rows("regression", threat=BOX, algorithm=algorithm)
    learner, model = learn(config, "algorithm.target.objective=standard")
    (x, y), (fresh, _) = rows("regression"), rows("regression", seed=5)

    def gram(a):
        if name == "gaussian":
            return rbf_kernel(a, x, gamma=0.5 / 0.8**2) + 1
        return polynomial_kernel(a, x, degree=2, gamma=1 / 0.8**2, coef0=1) + 1

    alpha = np.linalg.solve(gram(x) + 40 * 0.01 * np.eye(40), y)
    found = model(torch.tensor(fresh).float())[:, 0].detach()
    np.testing.assert_allclose(found, gram(fresh) @ alpha, atol=2e-3)
    norm = (alpha @ gram(x) @ alpha) ** 0.5
    assert learner.ledger.facts["hypothesis_norm"] == pytest.approx(norm, rel=1e-3)


@pytest.mark.parametrize(
    "algorithm",
    [
        {"hypothesis": "two_layer", "width": 32},
        {
            "hypothesis": "kernel",
            "lam": 1e-4,
            "kernel": {"approximation": "random", "features": 64},
        },
        {
            "hypothesis": "kernel",
            "lam": 1e-4,
            "kernel": {"name": "polynomial", "features": 20, "approximation": "nystrom"},
        },
    ],
)
def test_nonlinear_classes_learn_exclusive_or(algorithm):
    x = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    x = (x + 0.2 * np.sign(x)).astype(np.float32)
    data = {"name": "arrays", "x": x, "y": (x.prod(axis=1) > 0).astype(int), "train_size": 100}
    config = {"data": data, "threat": Linf(0.05), "algorithm": {"name": "arerm", **algorithm}}
    learner, model = learn(config, "attack=fgsm", "algorithm.target.min_steps=60")
    test = learner.job.tasks.test
    assert ((model(test.x)[:, 0] > 0) == test.y).double().mean() > 0.95
    assert learner.ledger.facts["norm_bound_holds"]
    if "width" in algorithm:
        assert set(model[-1].module.weight.abs().flatten().tolist()) == {1 / 32}


def test_the_theorem_chooses_lam():
    config = on_rows("binary", threat=Linf(0.05), auxiliary=linear(GOOD), head={"norm_limit": 2})
    learner, _ = learn(config, "algorithm.lam=theorem")
    (x, y), (w, b) = rows("binary"), (GOOD[0, :-1], GOOD[0, -1])
    kappa, largest = ((x + 0.05) ** 2).sum(axis=1).max() + 1, np.abs(x @ w + b).max()
    risk = np.logaddexp(0, 0.05 * np.abs(w).sum() - (2 * y - 1) * (x @ w + b)).mean()
    expected = theorem_3_2_regularization(
        auxiliary_risk=risk,
        hypothesis_penalty=4,
        mixing_penalty=0.5,
        smoothness=0.25,
        kernel_bound=kappa,
        auxiliary_bound=largest,
        loss_bound=np.logaddexp(0, largest + 2 * kappa**0.5),
        samples=40,
        delta=0.05,
    )
    assert learner.ledger.facts["lam"] == pytest.approx(expected, rel=1e-5)


def test_a_solution_that_breaks_lemma_a3_is_reported():
    wild = {"epochs": 1, "learning_rate": 1000}
    config = on_rows("binary", threat=BOX, auxiliary=network(), algorithm={"target": wild})
    learner, _ = learn(config)
    assert not learner.ledger.facts["norm_bound_holds"]
    assert "Lemma A.3" in learner.ledger.warnings[0]


def test_default_baselines():
    config = on_rows("binary", threat=BOX, auxiliary=linear(GOOD), algorithm={"beta": [0.5]})
    baselines = prepare(config).baselines
    assert list(baselines) == ["auxiliary", "scratch"]
    assert baselines["scratch"].setup.auxiliary == ()
    assert baselines["scratch"].config.algorithm.lam == "cv"
    _, alone = learn(baselines["auxiliary"].layer.values)
    x = torch.rand(7, 5)
    torch.testing.assert_close(alone(x), 0.5 * linear(GOOD)(x))
    own = prepare({**config, "baselines": {"scratch": {"algorithm": "scratch"}}})
    assert own.baselines["scratch"].setup.auxiliary == ()
    assert type(own.baselines["scratch"].config.representation).__name__ == "MLP"
    assert not prepare(on_rows("binary", threat=BOX, algorithm="arerm")).baselines


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.beta=[1,2]", "2 entries for 1 auxiliary"),
        ("algorithm.lam=-1", "lam must be finite"),
        ("algorithm.lam=theorem", "needs head.norm_limit"),
        ("algorithm.target.lam=1", "beside the algorithm's name"),
        ("representation=mlp", "representation=identity"),
        ("algorithm={hypothesis: kernel, biased: true}", "biased needs hypothesis: linear"),
    ],
)
def test_mistakes_are_explained(override, message):
    with pytest.raises(InputError, match=message):
        prepare(on_rows("binary", threat=BOX, auxiliary=linear(GOOD)), [override])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["arerm", "psat", "decoys"])
def test_shipped_configs_transfer(name):
    learner, model = learn(name)
    test = learner.job.tasks.test
    assert ((model(test.x)[:, 0] > 0) == test.y).double().mean() > 0.8
    assert {"auxiliary", "scratch"} <= set(learner.job.baselines)
    assert np.argmax(np.abs(learner.ledger.facts["beta"])) == 0
