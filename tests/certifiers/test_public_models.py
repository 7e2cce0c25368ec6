"""No sound certificate exceeds the accuracy under the best published attack."""

import runpy
from pathlib import Path

import pytest

from robust_transfer import evaluate

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "certifiers.py"))


def report(test_data, name, rows, attacks):
    model, x, y = BENCHMARK["load"](test_data, name)
    threat = {"name": "linf", "eps": BENCHMARK["MODELS"][name][0], "domain": [0, 1]}
    return evaluate(model, x[:rows], y[:rows], threat=threat, attacks=attacks)


def test_most_of_the_wong_kolter_network_is_certified(test_data):
    assert report(test_data, "wong_kolter", 40, ["pgd"]).certified_error <= 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "clean", "least"), [("mnist_cnn_a_adv", 0.975, 0.03), ("cifar_cnn_a_adv", 0.7, 0.35)]
)
def test_certificates_stay_below_the_published_attacks(test_data, name, clean, least):
    # A named attack also runs on certified rows, so the evaluation would stop at a false one.
    found = report(test_data, name, 200, [{"name": "pgd", "steps": 30, "restarts": 2}])
    assert 1 - found.clean_error == pytest.approx(clean)
    assert least <= 1 - found.certified_error <= BENCHMARK["MODELS"][name][2]
