import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

import robust_transfer
from robust_transfer import InputError
from robust_transfer.config.layers import read
from robust_transfer.experiment.prepare import prepare

SOURCE = {"objective": "standard", "epochs": 10, "learning_rate": 0.3}
CONFIG = {
    "algorithm": {"name": "pacbayes", "source": SOURCE, "prior_size": 20, "steps": 15},
    "bounds": ["pacbayes"],
}
SINGLE = ["algorithm.single_draw=true", "bounds=[pacbayes_single]"]


def kl_inverse(mean, budget):
    def excess(p):
        return special.rel_entr(mean, p) + special.rel_entr(1 - mean, 1 - p) - budget

    return optimize.brentq(excess, mean + 1e-15, 1 - 1e-15)


def weights(model):
    return np.c_[model[-1].weight.detach(), model[-1].bias.detach()].astype(float)


def stage(run, name):
    return run.learner.ledger.fits[f"adapt/{name}"].stage


def counted(run):
    """The features and labels of the rows that the prior never saw, found without the facts."""
    train, spent = run.tasks.train, stage(run, "prior").tasks[0]
    keep = ~(train.x[:, None] == spent.x).all(2).any(1)
    return np.c_[train.x[keep], np.ones(int(keep.sum()))], train.y[keep].numpy()


def least_margins(heads, x, y, eps=0.03):
    """(heads, rows), exactly, for a linear model under linf changes."""
    if heads.shape[1] == 1:
        heads = np.concatenate([0 * heads, heads], axis=1)
    gaps = heads[:, y, None] - heads[:, None]
    margins = np.einsum("hrck,rk->hrc", gaps, x) - eps * np.abs(gaps[..., :-1]).sum(-1)
    return np.where(np.arange(heads.shape[1]) == y[:, None], np.inf, margins).min(-1)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_the_mean_head_against_a_recomputation(untracked, kind):
    run = untracked(CONFIG, ["algorithm.prior=zero", f"data.kind={kind}"])
    (x, y), head = counted(run), weights(run.model)
    scale, threshold = run.inputs["pacbayes/scale"], run.inputs["pacbayes/threshold"]
    heads = head + scale * np.random.default_rng(0).normal(size=(2000, *head.shape))
    longest = np.linalg.norm(np.abs(x) + np.r_[[0.03] * 4, 0], axis=1) * min(len(head), 2) ** 0.5
    risk = (least_margins(heads, x, y) <= threshold * scale * longest).mean()
    divergence = ((head - weights(stage(run, "prior").model)) ** 2).sum() / (2 * scale**2)
    assert run.inputs["pacbayes/rows"] == len(y) == 100
    assert run.inputs["pacbayes/sampled_risk"] == pytest.approx(risk, abs=0.01)

    sampled = kl_inverse(
        run.inputs["pacbayes/sampled_risk"], math.log(1 / 0.005) / run.inputs["pacbayes/draws"]
    )
    gibbs = kl_inverse(sampled, (divergence + math.log(2 * 24 * 10 / 0.045)) / 100)
    record = run.bounds["pacbayes"]
    assert record["theoretical"] == pytest.approx(gibbs / stats.norm.cdf(threshold))
    assert record["guaranteed"]
    assert record["empirical"] == run.test.certified_error < record["theoretical"] < 1


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_the_drawn_head_is_returned_and_is_the_one_bounded(untracked, kind):
    run = untracked(CONFIG, ["algorithm.prior=zero", f"data.kind={kind}", *SINGLE])
    drawn, scale = weights(run.model), run.inputs["pacbayes_single/scale"]
    prior, posterior = (weights(stage(run, name).model) for name in ("prior", "target"))
    assert 1e-3 < stats.chi2.cdf((((drawn - posterior) / scale) ** 2).sum(), drawn.size) < 1 - 1e-3
    ratio = stats.norm.logpdf(drawn, posterior, scale) - stats.norm.logpdf(drawn, prior, scale)
    error = (least_margins(drawn[None], *counted(run)) <= 0).mean()
    expected = kl_inverse(error, (ratio.sum() + math.log(2 * 8 * 10 / 0.05)) / 100)
    record = run.bounds["pacbayes_single"]
    assert expected <= record["theoretical"] <= expected + 1e-5
    assert record["guaranteed"]


def test_the_prior_is_centred_on_the_sources_and_shaped_by_them(untracked):
    run = untracked(CONFIG, ["algorithm.prior_size=0"])
    heads = run.learner.transferred.all_heads()[0].matrix().detach().double().numpy()[:, 0]
    moment = heads.T @ heads / 3
    covariance = 0.95 * moment + 0.05 * np.eye(5) * moment.trace() / 5
    change = weights(run.model)[0] - heads.mean(0)
    distance = (change @ np.linalg.solve(covariance, change)) ** 0.5
    assert run.inputs["pacbayes/distance"] == pytest.approx(distance)
    assert run.inputs["pacbayes/rows"] == 120


def test_counted_rows_cannot_move_the_prior(untracked):
    first = untracked(CONFIG)
    flip = torch.ones(120, dtype=torch.long)
    flip[first.learner.ledger.facts["prior_rows"]] = 0
    second = untracked(
        CONFIG, change=lambda t: replace(t, train=replace(t.train, y=t.train.y ^ flip))
    )
    assert (weights(stage(first, "prior").model) == weights(stage(second, "prior").model)).all()
    assert second.bounds["pacbayes"]["theoretical"] > first.bounds["pacbayes"]["theoretical"] + 0.2


def test_training_lowers_the_guarantee_that_it_estimates(untracked):
    short, long = (
        untracked(CONFIG, ["algorithm.prior_size=0", f"algorithm.steps={n}"]) for n in (1, 40)
    )
    value = long.bounds["pacbayes"]["theoretical"]
    assert value < short.bounds["pacbayes"]["theoretical"] - 0.1
    assert long.learner.ledger.fits["adapt/target"].objective == pytest.approx(value, abs=0.05)


@pytest.mark.parametrize(
    ("overrides", "risk"), [([], "pacbayes/sampled_risk"), (SINGLE, "pacbayes_single/error")]
)
def test_rows_that_the_sources_saw_count_as_errors(untracked, overrides, risk):
    def leak(tasks):
        return replace(tasks, sources=(*tasks.sources, tasks.train.select(slice(90))))

    assert untracked(CONFIG, ["algorithm.prior_size=0", *overrides], leak).inputs[risk] >= 0.75


def test_a_head_from_mtrl_has_the_guarantee_when_it_is_named(untracked):
    algorithm = {"name": "mtrl", "source": SOURCE, "target": SOURCE}
    run = untracked({"algorithm": algorithm, "bounds": ["pacbayes", "pacbayes_single"]})
    assert run.bounds["pacbayes"]["guaranteed"]
    assert "no head has been drawn" in run.bounds["pacbayes_single"]["reason"]


def test_violated_conditions_are_named_and_give_no_number(untracked):
    shots = untracked(CONFIG, change=lambda tasks: replace(tasks, sampling="shots"))
    scratch = untracked(
        {"algorithm": {"name": "scratch", "target": SOURCE}, "bounds": ["pacbayes"]},
        ["representation=mlp"],
    )
    for run, word in ((shots, "shots"), (scratch, "never saw the training rows")):
        record = run.bounds["pacbayes"]
        assert (record["theoretical"], record["guaranteed"]) == (None, False)
        assert word in record["reason"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.prior_size=40", "leaves none of the 40"),
        ("algorithm.prior_size=-1", "prior_size"),
        ("algorithm.steps=0", "steps"),
        ("data.kind=regression", "needs classes"),
        ("data.sources=0", "needs source tasks"),
        ("head.norm_limit=1", "head.norm_limit"),
    ],
)
def test_mistakes_are_refused_before_training(override, message):
    config = {"data": "synthetic", "threat": {"name": "linf", "eps": 0.1}, "algorithm": "pacbayes"}
    with pytest.raises(InputError, match=message):
        prepare(config, [override])


def test_the_shipped_config_has_the_quickstart_s_task_and_recipe():
    ours, theirs = (read(name).resolved() for name in ("pacbayes", "quickstart"))
    assert ours["algorithm"]["source"] == theirs["algorithm"]["source"] | {"min_steps": "1600"}
    assert ours["data"] == theirs["data"] | {"train_size": "200", "held_out_share": "0"}


@pytest.mark.slow
def test_the_shipped_config_reaches_its_guarantee_for_the_stored_model(store):
    result = robust_transfer.run("pacbayes", [store, "baselines={}"])
    (record,) = (bound for bound in result.bounds if bound["name"] == "pacbayes")
    assert record["guaranteed"]
    assert record["empirical"] < result.metrics["bound/pacbayes/theoretical"] <= 0.40
    job = prepare("pacbayes")
    report = robust_transfer.evaluate(
        robust_transfer.load(result.run_id, tracking_uri=store.partition("=")[2]),
        job.tasks.test.x,
        job.tasks.test.y,
        threat=job.config.threat,
        attacks=[],
    )
    assert report.certified_error == record["empirical"]
