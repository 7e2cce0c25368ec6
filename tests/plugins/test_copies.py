"""A built-in that is copied out of the package and renamed loses nothing."""

from pathlib import Path

import pytest
import torch

from attacks.toys import inputs, network, predictions
from copied import copy_out
from robust_transfer import evaluate
from robust_transfer.experiment.results.theory import bounds_of
from robust_transfer.registry import discover
from small import command, learn, plugin_file, small, small_file

BRIEF = {"epochs": 2}
ON_MODELS = {"auxiliary": "sources", "representation": "identity"}
# For each algorithm: its settings, the run's other settings, and a bound that must have a number.
ALGORITHMS = {
    "arerm": ({"source": BRIEF}, ON_MODELS, "rerm_stability"),
    "auxiliary": ({"source": BRIEF}, ON_MODELS, "margin"),
    "distill": ({"teacher": "linear", "target": BRIEF}, {}, "margin"),
    "finetune": ({"source": BRIEF, "target": BRIEF}, ON_MODELS, "margin"),
    "linear": ({}, {"representation": "identity"}, "margin"),
    "mtrl": ({"source": BRIEF, "target": {"lam": 0.01}}, {}, "mtrl_theorem_1"),
    "pacbayes": ({"source": BRIEF, "steps": 3, "draws": 100}, {}, "pacbayes"),
    "pooled": ({"steps": 5, "width": 4}, {"representation": "identity"}, "mtrl_theorem_3"),
    "prototypes": ({"source": BRIEF, "target": {"lam": 0.01}}, {}, "margin"),
    "psat": ({"source": BRIEF, "lam": 10, "step_constant": 0.1}, ON_MODELS, "psat_stability"),
    "scratch": ({"target": BRIEF}, {}, "margin"),
}


def outcome(name, settings, others, plugins=()):
    """The model's weights, and every record of its bounds."""
    config = small(bounds=["auto"], evaluation={"attacks": ["fgsm"]}, data={"train_size": 20})
    config |= {"algorithm": {"name": name, **settings}, **others}
    learner, model = learn(config, plugins=plugins)
    records, warnings = bounds_of(learner, model)
    assert not warnings
    weights = [tensor.tolist() for tensor in model.state_dict().values()]
    return weights, {record["name"]: record for record in records}


@pytest.mark.parametrize("name", discover().names("algorithm"))
def test_a_copy_of_an_algorithm_gets_the_same_model_and_bounds(name):
    settings, others, expected = ALGORITHMS[name]
    file, renamed = copy_out("algorithm", name)
    original = outcome(name, settings, others)
    assert outcome(renamed, settings, others, [file]) == original
    assert original[1][expected]["theoretical"] is not None


@pytest.mark.parametrize("name", discover().names("objective"))
def test_a_copy_of_an_objective_gets_the_same_model_and_bounds(name):
    def trained_with(objective, plugins=()):
        stage = {"objective": objective, **BRIEF}
        settings = {"source": stage, "target": {**stage, "lam": 0.01}}
        return outcome("mtrl", settings, {"bounds": ["margin", "mtrl_lipschitz_rate"]}, plugins)

    file, renamed = copy_out("objective", name)
    original = trained_with(name)
    assert trained_with(renamed, [file]) == original
    robust = original[1]["mtrl_lipschitz_rate"]["theoretical"] is not None
    assert robust == (name in ("adversarial", "certified"))


def test_an_empty_subclass_of_mtrl_gets_all_of_its_bounds():
    file = Path(plugin_file("pass", "register_algorithms"))
    subclass = file.read_text().replace("class Mine:", "class Mine(MTRL):")
    file.write_text("from robust_transfer_plugins.algorithms.mtrl import MTRL\n" + subclass)
    records = outcome("mine", *ALGORITHMS["mtrl"][:2], [file])[1]
    assert sum(record["theoretical"] is not None for record in records.values()) == 12


def test_a_copy_of_a_linear_representation_keeps_the_margin_bound():
    file, renamed = copy_out("representation", "linear")
    records = outcome("scratch", {"target": BRIEF}, {"representation": renamed}, [file])[1]
    assert records["margin"]["guaranteed"]


@pytest.mark.parametrize("name", ["linf", "l2", "l1"])
def test_a_copy_of_a_ball_gets_the_same_attacks(name):
    file, renamed = copy_out("threat", name)
    x = inputs(20)
    y = predictions(model := network(), x)
    reports = [
        evaluate(model, x, y, threat=kind(0.1, domain=(0, 1)), certifiers=[])
        for kind in (discover().find("threat", name), discover([file]).find("threat", renamed))
    ]
    assert torch.equal(reports[0].adversarial, reports[1].adversarial)
    assert not torch.equal(reports[0].adversarial, x)


def test_a_copy_of_an_objective_gets_the_same_advice(capsys, store, no_pictures):
    file, renamed = copy_out("objective", "adversarial")
    stage = {"objective": renamed, **BRIEF}
    config = small_file(
        data={"test_size": 8},
        algorithm={"source": stage, "target": {**stage, "lam": 0.01}},
    )
    assert "To narrow it" in command(capsys, "run", config, store, "--plugin", file)[1]
