"""Randomised smoothing, against the closed form for linear models and by coverage."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from scipy.stats import beta
from torch import nn

import robust_transfer
from clinic import linear_config, visits
from copied import copy_out
from robust_transfer import InputError, PluginError, RobustTransferClassifier, evaluate
from robust_transfer.evaluation.voting import Smoothed
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.reuse.export import export
from robust_transfer.experiment.reuse.reevaluation import reevaluate
from robust_transfer.nn.affine import linear_layer
from robust_transfer.reports.evaluations import bracket
from robust_transfer.reports.records import select
from robust_transfer.theory.sequential import looks
from robust_transfer.tracking.store import Store
from robust_transfer_plugins.certifiers.smoothing import Smoothing
from robust_transfer_plugins.threats import balls

WEIGHT = torch.tensor([[3.0, -4.0, 12.0]])
L2 = {"name": "l2", "eps": 0.5}


def linear(weight=WEIGHT):
    return linear_layer(weight, torch.zeros(len(weight)))


def at_distance(distances):
    """Rows of the class 1, that far from the linear model's boundary."""
    return distances[:, None] * WEIGHT / 13, torch.ones(len(distances), dtype=torch.long)


@pytest.mark.parametrize(
    ("threat", "provable", "reach"),
    [  # the margins beyond which Gaussian noise proves a row, and within which it can be broken
        (L2, 0.5 * 13, 0.5 * 13),
        (L2 | {"scale": [10, 10, 0]}, 0.5 * 50, 0.5 * 50),
        (L2 | {"domain": [-9, 9]}, 0.5 * 13, 0.5 * 13),
        ({"name": "l1", "eps": 0.5}, 0.5 * 13, 0.5 * 12),
        ({"name": "linf", "eps": 0.5}, 0.5 * 3**0.5 * 13, 0.5 * 19),
    ],
)
def test_a_linear_model_has_the_closed_form(threat, provable, reach):
    """Smoothing leaves a linear classifier as it is, and the l2 certificate is exact for it."""
    margins = provable * torch.linspace(-1, 3, 81)
    report = evaluate(linear(), *at_distance(margins / 13), threat=threat, certifiers=["smoothing"])
    assert not report.certified[margins <= provable].any()
    assert report.certified[margins > 1.12 * provable].all()
    assert report.broken[margins < reach].all()
    assert report.votes.outvoted[margins < 0.7 * reach].all()
    assert not report.votes.outvoted[margins > reach].any()
    assert report.votes.abstained[20] and report.wrong[20]  # on the boundary
    assert report.votes.passes < 81 * 1500


def test_false_certificates_and_false_winners_are_rarer_than_alpha():
    """Testing at every look without dividing alpha among them would give 0.42 and 0.53."""
    model = Smoothed(linear(), Smoothing(0.5, 400, 400, 0.2, (1.0,)), 4096)
    x, y = at_distance(torch.full((800,), 0.4999))
    assert 0.05 < model.certify(x, y, balls.L2(0.5), range(800)).double().mean() < 0.2
    assert 0.05 < (model.vote(0 * x, range(800)) != 0).double().mean() < 0.2
    assert sum(level for _, level in looks(10_000, 0.2)) == pytest.approx(0.2)


def test_the_bracket_pays_for_false_certificates_and_counts_no_abstention_as_proof():
    x, y = at_distance(torch.tensor([0.0] * 20 + [-9.0] * 30 + [9.0] * 50))
    certifier = {"name": "smoothing", "alpha": 0.01}
    report = evaluate(linear(), x, y, threat=L2, attacks=[], certifiers=[certifier])
    assert report.clean_error == report.certified_error == 0.5
    assert report.bracket(0.1) == pytest.approx(
        (beta.ppf(0.05, 30, 71) - 0.01, beta.ppf(0.95, 51, 50) + 0.01)
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.block(x).mean(dim=1)[:, :3].softmax(dim=1)


def test_a_transformer_is_certified_along_a_curve_by_a_copy_of_the_certifier():
    torch.manual_seed(0)
    model, x = Transformer().eval(), torch.randn(24, 2, 4)
    file, renamed = copy_out("certifier", "smoothing")
    settings = {"threat": L2, "attacks": [{"name": "pgd", "steps": 3}], "curve": [0.1, 9]}
    certifier = {"name": renamed, "samples": 200, "votes": 100}
    report = evaluate(
        model, x, model(x).argmax(1), certifiers=[certifier], plugins=[file], **settings
    )
    small, own, large = report.curve
    assert small.certified_error < own.certified_error < large.certified_error == 1
    assert small.attacked_error < own.attacked_error <= own.certified_error


def test_an_unsound_certifier_and_dependent_votes_are_caught():
    @dataclass(frozen=True)
    class Generous(Smoothing):
        def needed_share(self, threat, x):
            return 0.5

    rows = at_distance(torch.full((20,), 0.25))
    with pytest.raises(PluginError, match="unsound"):
        evaluate(linear(), *rows, threat=L2, certifiers=[Generous()])
    mixing = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), linear())
    with pytest.raises(InputError, match="independent votes"):
        Smoothed(mixing, Smoothing(1.0, scale=(1.0,))).require_independent_votes(rows[0])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evaluation.certifiers=[smoothing, auto]", "only certifier"),
        ("evaluation.certifiers=[{name: smoothing, sigma: 0.1}]", "cannot certify any row"),
        ("evaluation.certifiers=[{name: smoothing, votes: 5}]", "at least 12"),
        ("decision.threshold=0.2", "no `decision`"),
        ("data={label_column: age, kind: regression}", "regression"),
        ("threat.eps=0", "above 0"),
    ],
)
def test_what_cannot_work_is_refused_before_training(override, message):
    with pytest.raises(InputError, match=message):
        prepare(linear_config(visits(), L2, evaluation={"certifiers": ["smoothing"]}), [override])


def test_the_smoothed_classifier_is_the_runs_model(store, no_pictures, monkeypatch):
    for module in ("running.flow", "reuse.reevaluation"):
        monkeypatch.setattr(f"robust_transfer.experiment.{module}.store_page", lambda *_: None)
    uri, new = store.partition("=")[2], visits(40, seed=1)
    evaluation = {"certifiers": [{"name": "smoothing", "samples": 1000, "votes": 60}]}
    evaluation["attacks"] = ["fgsm"]
    config = linear_config(
        visits(100), L2 | {"units": "std"}, evaluation=evaluation, bounds=["holdout", "margin"]
    )
    result = robust_transfer.run(config, [store])
    ends = tuple(result.metrics[f"guarantee/robust_error_{end}"] for end in ("lower", "upper"))
    holdout, margin = result.bounds
    assert holdout["theoretical"] == pytest.approx(ends[1])
    (record,) = select(Store(uri), [Store(uri).get(result.run_id)]).runs
    assert bracket(record, 0.05) == pytest.approx(ends)
    assert margin["theoretical"] is None and "without smoothing" in margin["reason"]

    plain = reevaluate(result.run_id, [store, "evaluation.certifiers=[auto]"])
    exact, voted = (
        robust_transfer.predict(each.run_id, new, radius=True, tracking_uri=uri)
        for each in (plain, result)
    )
    tied = voted.notes.str.contains("abstained")
    assert tied.any() and voted.label[tied].isna().all() and not voted.stable[tied].any()
    assert (voted.label == exact.label)[~tied].all() and exact.label.notna().all()
    assert (voted.radius <= 1.02 * exact.radius).all() and (voted.radius >= 0.5)[voted.stable].all()
    assert voted.stable[exact.radius > 0.7].all()
    alone = robust_transfer.predict(result.run_id, new[tied], tracking_uri=uri)
    assert alone.equals(voted[tied].drop(columns="radius"))

    smaller = reevaluate(result.run_id, [store, "threat.eps=0.25"])
    models = [robust_transfer.load(each.run_id, tracking_uri=uri) for each in (result, smaller)]
    assert models[0].certifier == models[1].certifier and models[0].certifier.sigma == 0.5
    x = torch.zeros(4, 7)
    assert evaluate(models[0], x, torch.zeros(4), threat=L2, attacks=[]).votes
    pytest.importorskip("onnxruntime")
    with pytest.raises(InputError, match="smoothed model cannot be exported"):
        export(result.run_id, Path("exported"), tracking_uri=uri)


def test_an_estimator_notes_its_abstentions():
    frame = visits(120)
    config = {"evaluation": {"certifiers": [{"name": "smoothing", "samples": 200, "votes": 24}]}}
    model = RobustTransferClassifier(L2 | {"units": "std"}, algorithm="linear", config=config)
    model = pickle.loads(pickle.dumps(model.fit(rows := frame.drop(columns="ill"), frame.ill)))
    tied, certified = ["abstained" in note for note in model.notes(rows)], model.certify(rows)
    assert any(tied) and certified.any() and not certified[tied].any()


def test_a_model_stored_in_format_4_still_loads():
    folder = Path(__file__).parent / "format4"
    assert json.loads((folder / "model.json").read_bytes())["format"] == 4
    x = torch.tensor([[9.0, 0.0], [0.0, 0.0], [-9.0, 0.0]])
    table = robust_transfer.predict(folder, x)
    assert table.label.tolist() == [1, None, 0] and table.stable.tolist() == [True, False, True]
