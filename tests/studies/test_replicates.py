import threading
from dataclasses import dataclass

import pytest
import torch
from scipy import optimize
from torch import nn

import robust_transfer
from robust_transfer import solvers
from robust_transfer.config.layers import merge
from robust_transfer.contracts import Stage, Training
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.running.learning import Learner
from robust_transfer.nn.affine import linear_layer
from robust_transfer.randomness import isolated
from robust_transfer.studies.rates import descent
from robust_transfer.studies.rates.batching import Learned, Trainer
from robust_transfer.studies.rates.lockstep import in_lockstep
from robust_transfer.studies.rates.measures import MEASURES, Replicate
from robust_transfer.studies.rates.replicates import Sampler
from robust_transfer.training.distributed import World
from robust_transfer.training.fitter import Ledger

BASE = {
    "data": {"name": "synthetic", "dimension": 5, "features": 2, "sources": 2, "source_size": 30,
             "train_size": 24, "test_size": 100},
    "threat": {"name": "l2", "eps": 0.05},
    "representation": "identity",
    "attack": "exact_linear",
    "algorithm": "arerm",
    "evaluation": {"attacks": ["exact_linear"], "certifiers": []},
    "bounds": [],
    "baselines": {},
}  # fmt: skip
LINF = {"name": "linf", "eps": 0.05}
PSAT = {"name": "psat", "lam": 0.2, "step_constant": 0.8}
KERNEL = {"hypothesis": "kernel", "target": {"objective": "certified"}}
MTRL = {"representation": {"name": "linear", "features": 2}, "head": {"norm_limit": 1.5}}
SOURCE = {"epochs": 6, "learning_rate": 0.1}
CASES = {
    "arerm": {"auxiliary": "sources", "threat": LINF},
    "learned beta": {"auxiliary": "sources", "algorithm": {"beta": "learned"}},
    "many classes": {"data": {"kind": "multiclass"}, "threat": LINF},
    "kernel": {"algorithm": KERNEL, "threat": LINF, "attack": "pgd"},
    "psat": {"auxiliary": "sources", "algorithm": PSAT},
    "psat in a domain": {
        "data": {"name": "slanted_digits", "source_size": 40, "train_size": 20},
        "threat": {**LINF, "domain": [0, 1]},
        "auxiliary": "sources",
        "algorithm": {**PSAT, "batch_size": 6, "epochs": 2},
    },
    "mtrl": {**MTRL, "algorithm": {"name": "mtrl", "source": {**SOURCE, "batch_size": 25}}},
    "mtrl by steps": {
        **MTRL,
        "data": {"kind": "regression"},
        "algorithm": {
            "name": "mtrl",
            "solver": "gradient",
            "source": {**SOURCE, "objective": "certified", "lam": 0.1, "clean_weight": 0.3},
            "target": {"epochs": 5, "lam": 0.001},
        },
    },
}


def job_of(changes, seed=0):
    return prepare(merge(BASE, {**changes, "seed": seed}))


@pytest.mark.parametrize("case", CASES)
def test_every_batched_replicate_equals_its_single_run(case, monkeypatch):
    jobs, trainer, sizes = [job_of(CASES[case], seed) for seed in range(3)], Trainer(), []
    train = trainer._train
    monkeypatch.setattr(trainer, "_train", lambda group: sizes.append(len(group)) or train(group))
    rows = [job.tasks.train for job in jobs]
    together = trainer.adapt(list(zip(jobs, trainer.pretrain(jobs), rows, strict=True)))
    assert not trainer.obstacles and set(sizes) == {3}
    for job, learned in zip(jobs, together, strict=True):
        single, x = Learner(job, World(), Ledger()), job.tasks.test.x
        torch.testing.assert_close(learned.model(x), single.learn()(x), rtol=1e-3, atol=1e-4)
        ours, theirs = (each.ledger.fits["adapt/target"].objective for each in (learned, single))
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_replicate_i_is_the_tracked_run_with_seed_plus_i(store, tmp_path):
    changes = {"data": {"name": "slanted_digits", "source_size": 1500, "train_size": 30}}
    changes["threat"] = {"name": "linf", "eps": 0.1, "units": "std"}
    sample = Sampler(3, tmp_path).sample(job_of(changes, 5), ["risk", "gap"], [], "")
    metrics = robust_transfer.run(merge(BASE, changes), ["seed=6", store]).metrics
    test, train = (metrics[f"target/{split}/attacked_loss"] for split in ("test", "train"))
    assert sample.values["risk"][1] == pytest.approx(test, rel=1e-4)
    assert sample.values["gap"][1] == pytest.approx(test - train, rel=1e-3)
    assert len(set(sample.values["risk"])) == 3


@dataclass(frozen=True)
class Anchored:
    """Its penalty holds a number from the rows, which differs from replicate to replicate."""

    def pretrain(self, sources, fit):
        return None

    def adapt(self, transferred, target_train, fit):
        model, anchor = nn.Linear(5, 1), 5 * target_train.x[0]
        training = Training(epochs=5, learning_rate=0.2)
        fit(Stage("target", model, [target_train], training, lambda: model.weight.dist(anchor)))
        return model


def test_a_batch_that_differs_from_the_single_run_is_trained_again_one_at_a_time(tmp_path):
    config = {"algorithm": Anchored()}
    sample = Sampler(3, tmp_path).sample(job_of(config), ["risk"], [], "")
    assert any("differed from its single run" in warning for warning in sample.warnings)
    job = job_of(config, 1)
    alone = Replicate(job).risk(Learner(job, World(), Ledger()).learn())
    assert sample.values["risk"][1] == pytest.approx(alone, rel=1e-6)


def test_networks_train_one_at_a_time_and_share_their_source_stage(tmp_path, monkeypatch):
    steps = {"epochs": 2, "lam": 0.001}
    config = {"representation": "mlp", "attack": "fgsm", "evaluation": {"attacks": ["fgsm"]}}
    config["algorithm"] = {"name": "mtrl", "source": steps, "target": steps, "solver": "gradient"}
    sampler, stages, obstacle = Sampler(3, tmp_path), [], descent.obstacle
    monkeypatch.setattr(descent, "obstacle", lambda s, f: stages.append(s.name) or obstacle(s, f))
    for rows in (10, 20):
        sample = sampler.sample(job_of({**config, "data": {"train_size": rows}}), ["risk"], [], "")
    assert stages.count("source") == 3 and stages.count("target") == 6
    assert sample.disagreement == 0 and "not linear" in sample.warnings[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"data": {"noise": 0.7}, "threat": LINF},
        {"data": {"noise": 0, "margin": 0.3}, "loss": "hinge"},
        {"data": {"noise": 0.3, "margin": 0.3}, "loss": "squared"},
        {"data": {"margin": 1, "flip": 0.1, "fragile": 0.3}, "loss": "squared_hinge"},
        {"data": {"kind": "regression"}, "loss": "huber", "threat": {"name": "l1", "eps": 0.1}},
    ],
)
def test_the_closed_form_is_the_mean_attacked_loss_of_many_rows(changes):
    job, generator = job_of(changes), torch.Generator().manual_seed(0)
    truth = job.tasks.truth
    weights = 3 * truth.target_head @ truth.basis + 0.5 * torch.randn(5, generator=generator)
    model = linear_layer(weights, torch.tensor([0.4]))
    rows = truth.draw("target", truth.target_head, 200_000, generator)
    report = robust_transfer.evaluate(
        model, rows.x, rows.y, threat=job.setup.threat, loss=job.setup.loss,
        attacks=["exact_linear"], certifiers=[], batch_size=200_000,
    )  # fmt: skip
    losses = report.losses["attacked"].double()
    error = float(losses.std()) / len(losses) ** 0.5
    assert Replicate(job).risk(model) == pytest.approx(float(losses.mean()), abs=4 * error)


@pytest.mark.parametrize("limit", [None, 2.0])
def test_the_minimiser_on_very_many_rows_has_almost_no_excess_risk(limit):
    job = job_of({"data": {"noise": 0.5, "train_size": 40_000}, "head": {"norm_limit": limit}})
    x, y = job.tasks.train.x.double()[None], job.tasks.train.y[None]
    limits = limit and torch.ones(1, 6, dtype=torch.float64) / limit
    region = solvers.Region.balls(x, 0.05, 2)
    v = solvers.solve(solvers.Problem(region, y, "binary", "logistic", 1e-9, limit=limits)).solution
    one = Replicate(job, Learned(linear_layer(v[:, :-1], v[:, -1]), None, Ledger()))
    assert 0 < MEASURES["excess_risk"].of(one) < 3e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"threat": {**LINF, "eps": 0.15}},
        {"threat": {**LINF, "eps": 0.15}, "head": {"norm_limit": 1}, "loss": "squared_hinge"},
        {"auxiliary": "sources", "head": {"norm_limit": 1}},
    ],
)
def test_the_best_model_is_what_a_search_over_all_weights_finds(changes):
    job = job_of({"data": {"noise": 0.5, "sources": 1}, **changes})
    (learned,) = Trainer().adapt([(job, *Trainer().pretrain([job]), job.tasks.train)])
    one, limit = Replicate(job, learned), job.setup.head.norm_limit or 100
    centre = sum(one.matrix(function)[0] for function in learned.transferred.functions)
    # As the difference of two positive parts, the weights have no corner at zero to stop at.
    signs = torch.cat([torch.eye(6), -torch.eye(6)], dim=1).double().numpy()
    found = optimize.minimize(
        lambda parts: one.population_risk(centre + torch.tensor(signs @ parts)),
        [0.1] * 6 + [0.0] * 6,
        method="SLSQP",
        bounds=[(0, None)] * 12,
        constraints={"type": "ineq", "fun": lambda parts: limit**2 - sum((signs @ parts) ** 2)},
        tol=1e-10,
    )
    best = one.risk(one.model) - MEASURES["excess_risk"].of(one)
    assert found.fun - 1e-4 < best < found.fun + 1e-7


def test_a_fragile_feature_has_one_strong_input_and_many_weak_ones():
    basis = job_of({"data": {"dimension": 100, "fragile": 0.36}}).tasks.truth.basis
    torch.testing.assert_close(basis @ basis.T, torch.eye(2))
    torch.testing.assert_close(basis[:, :2], 0.8 * torch.eye(2))
    assert basis[:, 2:].abs().max() < 0.25


def test_convex_stability_falls_as_one_over_lam_n(tmp_path):
    def distance(lam, rows):
        job = job_of({"algorithm": {"lam": lam}, "data": {"train_size": rows}})
        values = Sampler(24, tmp_path).sample(job, ["stability"], [], "").values["stability"]
        return sum(values) / len(values)

    # Under a strong penalty w = mean(y (x, 1)) / (4 lam), and two such rows are about 1.9 apart.
    assert distance(5, 20) == pytest.approx(1.9 / (4 * 5 * 20), rel=0.25)
    assert distance(10, 80) == pytest.approx(1.9 / (4 * 10 * 80), rel=0.25)


def test_similarity_is_the_cosine_and_about_the_root_of_the_diversity():
    job = job_of({"data": {"similarity": 0.3, "features": 3, "sources": 200, "source_size": 2}})
    truth = job.tasks.truth
    torch.testing.assert_close(
        truth.source_heads[:, 0] @ truth.target_head[0], torch.full([200], 0.3)
    )
    assert MEASURES["diversity"].of(Replicate(job)) == pytest.approx(0.09, rel=0.05)


def test_calls_in_lockstep_keep_their_own_random_state():
    def work(seed, ask):
        with isolated(seed):
            return [ask(float(torch.rand(()))) for _ in range(seed)]

    before = torch.get_rng_state()
    found = in_lockstep([lambda ask, seed=seed: work(seed, ask) for seed in range(4)], list)
    assert found == [work(seed, lambda request: request) for seed in range(4)]
    assert torch.equal(before, torch.get_rng_state())


def test_a_failure_in_lockstep_unwinds_the_other_calls():
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        in_lockstep([lambda ask: ask(ask(1)), lambda ask: 1 / ask(0), lambda ask: ask(2)], list)
    assert threading.active_count() <= threads
