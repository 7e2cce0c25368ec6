import numpy as np
import pytest
from scipy.stats import binomtest

from made_up import first, lam, record
from robust_transfer import InputError
from robust_transfer.reports import curves, wording
from robust_transfer.reports.comparison import compare
from robust_transfer.reports.page import render
from robust_transfer.reports.records import Selection
from robust_transfer.reports.settings import differing, flatten

ATTACKED, CERTIFIED = "target/test/attacked_error", "target/test/certified_error"


def eps(value):
    return {"threat": {"name": "linf", "eps": value}}


def said(comparison):
    return " ".join(wording.verdict(comparison, comparison.winners[0]))


def test_seeds_are_grouped_and_only_the_differing_setting_is_shown():
    runs = [
        record(count, seed=seed, config={**lam(value), "seed": seed, "experiment": str(count)})
        for value, counts in ((1, (60, 80)), (2, (20, 40)))
        for seed, count in enumerate(counts)
    ]
    comparison = compare(runs)
    best, other = comparison.entries
    assert comparison.keys == ["algorithm.lam"] and not comparison.warnings
    assert best.row.settings["algorithm.lam"] == 2 and best.row.seeds == [0, 1]
    figure = best.row.metrics[ATTACKED]
    assert (figure.mean, figure.std) == pytest.approx((0.15, np.std([0.1, 0.2], ddof=1)))
    gap = other.differences["attacked"]
    assert gap.mean == pytest.approx(0.2) and gap.pairs == 2 and not best.differences


@pytest.mark.parametrize(
    ("one", "other", "keys"),
    [
        ({"name": "pgd", "steps": 3}, {"name": "fgsm"}, ["k.name"]),
        ({"name": "pgd", "steps": 3}, {"name": "apgd", "steps": 9}, ["k.name", "k.steps"]),
        (
            {"name": "a", "scale": {"age": 2}},
            {"name": "a", "scale": {}},
            ["k.scale.age", "k.scale"],
        ),
        ([{"name": "a"}], [{"name": "a"}, {"name": "b", "steps": 1}], ["k.1.name"]),
        ([{"run": "a", "crop": None}], [], ["k.0.run", "k"]),
        (None, {"rows": None}, ["k"]),
        ("1", 1, ["k"]),
        ([0, 1], [0, 1], []),
    ],
)
def test_which_settings_tell_two_runs_apart(one, other, keys):
    assert differing([flatten({"k": one}), flatten({"k": other})]) == keys


def test_a_run_that_no_attack_met_has_a_bracket_and_a_page():
    runs = [record(count, config=lam(count)) for count in (20, 60)]
    for run in runs:
        run.metrics["target/test/clean_error"] = run.metrics.pop(ATTACKED)
    comparison = compare(runs)
    expected = binomtest(20, 200).proportion_ci(1 - 0.05 / 2).low
    assert comparison.winners[0].lower == pytest.approx(expected)
    assert "true robust error is between" in render("no attacks", Selection(), comparison)


def test_pairing_sees_a_gap_that_the_two_brackets_do_not():
    comparison = compare([record(60, config=lam(1)), record(72, config=lam(2))], "attacked")
    best, other = comparison.entries
    assert other.row.bracket[0] < best.row.bracket[1] and other.differences["attacked"].lower > 0
    assert "lead is clear" in said(comparison)
    elsewhere = np.roll(first(72), 90)  # as many errors, on other rows
    comparison = compare([record(60, config=lam(1)), record(elsewhere, config=lam(2))], "attacked")
    assert comparison.entries[1].differences["attacked"].lower < 0
    assert "lead over row 2 could be chance" in said(comparison)


def test_only_runs_on_the_same_test_rows_are_paired():
    runs = [record(20 + 10 * seed, seed=seed, test=f"t{seed}", config=lam(1)) for seed in (0, 1)]
    runs += [record(90, seed=seed, test=f"t{seed}", config=lam(2)) for seed in (1, 2)]
    runs += [record(95, seed=7, test="t7", config=lam(3))]
    comparison = compare(runs)
    gap = comparison.entries[1].differences["attacked"]
    assert (gap.pairs, gap.mean) == (1, pytest.approx(0.3))
    assert not comparison.entries[2].differences
    assert "could not be paired with row 3" in said(comparison)
    assert ["same seeds" in warning for warning in comparison.warnings] == [True]


def test_the_winners_bracket_shares_delta_among_all_the_runs():
    runs = [record(30 + 5 * k + s, seed=s, config=lam(k)) for k in range(4) for s in range(2)]
    (winner,) = compare(runs).winners
    assert winner.run is runs[0]
    assert winner.lower == pytest.approx(binomtest(30, 200).proportion_ci(1 - 0.05 / 8).low)
    assert winner.upper == pytest.approx(binomtest(40, 200).proportion_ci(1 - 0.05 / 8).high)


def test_the_luckiest_of_equal_models_keeps_its_guarantee_only_when_corrected():
    random, corrected, plain = np.random.default_rng(0), 0, 0
    for _ in range(40):
        runs = [record(random.random(100) < 0.3, config=lam(k)) for k in range(30)]
        (winner,) = compare(runs).winners
        truth = 0.9 * 0.3 + 0.1  # a tenth of the rows is never certified
        corrected += winner.upper < truth
        plain += winner.run.metrics["guarantee/robust_error_upper"] < truth
    assert corrected <= 2 and plain >= 8


@pytest.mark.parametrize(
    ("change", "warning", "blocks"),
    [
        ({"config": eps(0.2)}, "The threats differ (threat.eps)", 2),
        ({"config": {"data": {"name": "digits"}}, "test": "u"}, "test data differ (data.name)", 2),
        ({"config": lam(2), "test": "u"}, "test data differ (the same settings gave", 2),
        (
            {"config": {"data": {"name": "table", "train_size": 9}}},
            "training data differ (data.",
            1,
        ),
        ({"config": lam(2), "fingerprints": {"data": "u", "test": "t"}}, "training data differ", 1),
        (
            {"config": {"evaluation": {"attacks": [{"name": "auto"}], "tolerance": 1}}},
            "not defined alike (evaluation.tolerance)",
            2,
        ),
        (
            {"config": {"evaluation": {"attacks": [{"name": "fgsm"}], "tolerance": None}}},
            "evaluations differ (evaluation.attacks.0.name)",
            1,
        ),
        ({"config": lam(2), "versions": {"torch": "3"}}, "different versions of torch", 1),
        ({}, "gave other figures when run again", 1),
    ],
)
def test_each_difference_that_spoils_a_comparison_has_its_warning(change, warning, blocks):
    comparison = compare([record(20, versions={"torch": "2"}), record(50, **change)])
    assert [warning in each for each in comparison.warnings] == [True]
    assert len({entry.block for entry in comparison.entries}) == blocks
    assert bool(comparison.winners) == bool(comparison.entries[1].differences) == (blocks == 1)


def test_an_exact_repeat_is_not_another_seed():
    (entry,) = compare([record(20), record(20)]).entries
    assert entry.row.seeds == [0] and entry.row.metrics[ATTACKED].std is None


def test_what_one_seed_lacks_is_absent_and_is_never_the_best():
    runs = [record(10), record(10, seed=1, certified=False)]
    runs += [record(60, seed=seed, config=lam(2)) for seed in (0, 1)]
    usual, by_proof = compare(runs), compare(runs, "certified")
    assert usual.by == "attacked" and CERTIFIED not in usual.entries[0].row.metrics
    assert set(usual.entries[1].differences) == {"clean", "attacked"}
    assert by_proof.winners[0].run is runs[2]


def test_without_a_certifier_there_is_no_upper_end():
    runs = [record(10 * k, certified=False, config=lam(k)) for k in (1, 2)]
    assert compare(runs).winners[0].upper is None and "no upper end" in said(compare(runs))
    with pytest.raises(InputError, match="None of these runs has a certified"):
        compare(runs, "certified")


def test_a_winner_is_not_praised_beyond_its_worth():
    doubt = {"caveats": ["Rows of one patient are alike."]}
    comparison = compare([record(100 + k, config=lam(k), details=doubt) for k in (1, 2)])
    assert comparison.by == "attacked"  # no certificate beats the constant predictor
    assert "constant predictor does at least as well" in said(comparison)
    assert "one patient" in said(comparison)
    assert "one patient" in wording.run_warnings(compare([record(9, details=doubt)]))[0]


@pytest.mark.parametrize("table", [b"", b"wrong,broken\n0,1\n", b"wrong,broken\n0\n", b"\xff"])
def test_a_damaged_table_of_rows_gives_no_interval(table):
    comparison = compare([record(10), record(50, config=lam(2), read={"rows.csv": table}.get)])
    assert not comparison.entries[1].differences


def test_printed_intervals_are_rounded_outwards():
    assert wording.bracket((0.12399, 0.12401)) == "12.3 to 12.5"
    assert wording.bracket((0.0, 0.07)) == "0.0 to 7.0"
    assert wording.percent(-0.00001, up=True) == "0.0"


def test_a_curve_is_a_mean_over_seeds_with_gaps_left_open():
    def curve(*points):
        keys = ("eps", "attacked_error", "certified_error")
        return {"curve": [dict(zip(keys, point, strict=True)) for point in points]}

    runs = [
        record(10, details=curve((0, 0.25, 0.25), (0.1, 0.5, None))),
        record(12, seed=1, details=curve((0, 0.75, 0.75), (0.1, 1.0, 1.0))),
    ]
    (line,) = curves.model_lines(compare(runs))
    assert line.points == {"attacked": [(0, 0.5), (0.1, 0.75)], "certified": [(0, 0.5)]}


def test_rows_that_differ_only_in_eps_make_a_line():
    runs = [record(20, config=eps(0.2)), record(10), record(90, config=eps(0.3) | lam(5))]
    (line,) = curves.row_lines(compare(runs))
    assert line.points["attacked"] == [(0.1, 0.05), (0.2, 0.1)]


def attack(name):
    return {"evaluation": {"attacks": [{"name": name}], "tolerance": None}}


def test_evaluations_of_one_model_are_one_row_at_their_worst_case():
    trained = record(40, certified=False)
    of_it = {"details": {"evaluation_of": trained.run_id}, "certified": False}
    weak = record(5, config=attack("random"), **of_it)
    better = record(20, config=lam(2), certified=False)
    comparison = compare([trained, weak, better])
    assert [entry.row.metrics[ATTACKED].mean for entry in comparison.entries] == [0.1, 0.2]
    assert comparison.winners[0].run.run_id == better.run_id

    elsewhere = record(np.roll(first(30), 100), config=attack("square"), **of_it)
    (entry,) = compare([trained, weak, elsewhere]).entries
    assert entry.row.metrics[ATTACKED].mean == 0.35
    assert entry.row.bracket[0] == pytest.approx(binomtest(70, 200).proportion_ci().low)
    faced = {value for key, value in entry.row.settings.items() if "attacks" in key}
    assert faced == {"auto", "random", "square"}


def test_models_that_faced_different_attacks_are_ranked_only_by_certificates():
    runs = [record(40), record(5, config={**lam(2), **attack("random")})]
    by_attack, by_proof = compare(runs, "attacked"), compare(runs, "certified")
    assert not by_attack.winners and "no winner among rows 1, 2" in wording.legend(by_attack)
    assert {wording.difference(by_attack, entry) for entry in by_attack.entries} == {"–"}
    assert by_proof.winners and "attacked" not in by_proof.entries[1].differences


def test_a_table_hides_the_settings_that_follow_from_a_method():
    def baseline(value):
        config = {"algorithm": {"name": "scratch", "lam": value, "epochs": value}, "attack": "a"}
        return record(60, method="scratch", config=config, is_baseline=True)

    mine = [record(20 + value, config=lam(value), given=("algorithm.lam",)) for value in (1, 2)]
    comparison = compare([mine[0], baseline(5)])
    assert comparison.keys and not comparison.shown
    assert compare([*mine, baseline(5), baseline(6)]).shown == ["algorithm.lam"]


def test_a_solver_that_differs_unasked_is_pointed_out():
    def warnings(**other):
        facts = {"solver": "bank", "objective": "adversarial"}
        runs = [
            record(20 + index, config=lam(index), details={"facts": each})
            for index, each in enumerate([facts, facts | other])
        ]
        return " ".join(compare(runs).warnings)

    assert "different head solvers (bank, gradient)" in warnings(solver="gradient")
    assert not warnings() and not warnings(solver="convex", objective="certified")
