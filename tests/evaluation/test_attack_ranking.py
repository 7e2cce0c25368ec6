import csv
import json

import pytest
import torch

import robust_transfer
from attacks.toys import LINF, inputs, network, predictions
from robust_transfer.experiment.results.attack_ranking import rank_attacks
from robust_transfer.tracking.store import Store
from small import command, small

X, WEAK = inputs(60), {"name": "random", "draws": 2}
LINEAR = small(
    representation="identity",
    algorithm={"name": "scratch", "target": {"epochs": 10, "learning_rate": 0.1, "ramp": 0}},
)


def report(attacks, outputs=3, **settings):
    model = network(outputs)
    y = model(X).detach()[:, 0] if outputs == 1 else predictions(model, X)
    threat = {**LINF, "eps": 0.03}
    return robust_transfer.evaluate(model, X, y, threat=threat, attacks=attacks, **settings)


def test_each_attack_gets_what_it_would_get_alone(tmp_path):
    attacks = ["auto", WEAK, "none"]
    alone = [report([attack]) for attack in attacks]
    for order in (attacks, attacks[::-1]):
        joint = report(order)
        ranking = rank_attacks(tmp_path, joint)["attack_ranking"]
        assert [entry["name"] for entry in ranking] == ["auto", "random", "none"]
        assert [entry["error"] for entry in ranking] == [each.attacked_error for each in alone]
        assert torch.equal(joint.broken, alone[0].broken | alone[1].broken)
    only = int((alone[0].broken & ~alone[1].broken).sum())
    assert [entry["rows_only_it_broke"] for entry in ranking] == [only, 0, 0] and only
    assert ranking[1]["gap_to_best"] == pytest.approx(only / 60)
    assert ranking[2]["gap_to_certificate"] == joint.certified_error
    assert ranking[0]["total_passes"] == sum(record.forward_passes for record in alone[0].attacks)


def test_a_certifiers_counterexamples_count_towards_the_best_known(tmp_path):
    found = report(["none"], certifiers=[{"name": "branch_and_bound", "budget": 1e8}])
    (entry,) = rank_attacks(tmp_path, found)["attack_ranking"]
    assert entry["gap_to_best"] == pytest.approx(found.attacked_error - found.clean_error)
    assert entry["gap_to_best"] > 0


def test_a_curve_does_not_credit_an_attack_with_what_another_found_at_a_smaller_eps():
    model, threat = network(), {**LINF, "eps": 0.03}
    settings = {"threat": threat, "attacks": ["none", "pgd"], "curve": [0.029]}
    joint = robust_transfer.evaluate(model, X, predictions(model, X), **settings)
    assert joint.curve[0].attacked_error > 0 and not joint.standings[0].damage.any()
    assert joint.attacked_error >= joint.curve[0].attacked_error


def test_a_repeated_attack_draws_other_points_under_another_name():
    first, second = report([WEAK, WEAK], 1, loss="squared").standings
    assert (first.name, second.name) == ("random", "random.2")
    assert not torch.equal(first.damage, second.damage)


def test_regression_is_ranked_by_loss(tmp_path):
    ranking = rank_attacks(tmp_path, report([WEAK, "pgd"], 1, loss="squared"))["attack_ranking"]
    assert ranking[0]["name"] == "pgd" and ranking[0]["rows_only_it_broke"] > 50
    assert ranking[0]["loss"] == pytest.approx(report(["pgd"], 1, loss="squared").attacked_loss)


def test_one_command_ranks_over_stored_models_against_the_best_known(capsys, store):
    uri = store.removeprefix("tracking.uri=")
    runs = [robust_transfer.run(LINEAR, [store, f"seed={seed}"]) for seed in (0, 1)]
    arguments = ["evaluate", *(run.run_id for run in runs), "--tracking-uri", uri]
    assert command(capsys, *arguments[:2], *arguments[3:], "threat.eps=2")[0] == 0
    code, out, _ = command(capsys, *arguments, "evaluation.attacks=[none,random]", "--json")
    assert code == 0
    for run, result in zip(runs, json.loads(out), strict=True):
        gap = run.metrics["target/test/attacked_error"] - run.metrics["target/test/clean_error"]
        logged = Store(uri).get(result["run_id"]).data.metrics
        assert logged["attacks/none/gap_to_best"] == pytest.approx(gap) and gap > 0
        with Store(uri).artifact(result["run_id"], "attacks.csv") as file:
            rows = {row["name"]: row for row in csv.DictReader(file.open())}
        assert float(rows["random"]["error"]) == logged["attacks/random/error"]

    out = command(capsys, *arguments, "evaluation.attacks=[none]")[1]
    mean = sum(run.metrics["target/test/clean_error"] for run in runs) / 2
    assert any(line.split()[:2] == ["none", f"{mean:.1%}"] for line in out.splitlines())
    assert all(run.run_id[:8] in out for run in runs)

    before = len(Store(uri).tagged({}))
    code, _, err = command(capsys, *arguments, "abcd1234")
    assert (code, len(Store(uri).tagged({}))) == (2, before) and "no run 'abcd1234'" in err
