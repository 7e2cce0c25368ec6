"""The second paper's bounds on whole runs."""

import math

import numpy as np
import pytest
import torch
from scipy import special

from robust_transfer.contracts import SolverStage
from robust_transfer.experiment.results.theory import bounds_in_training
from small import learn
from transfer import linear
from with_bounds import assert_logged, bounds_of, records_of, stored_quantities

GAPS = ["htl_theorem_a1", "rerm_stability", "average_stability"]
SECTION_3 = ["htl_theorem_3_1", "htl_theorem_a5"]
STRONG = ["htl_lemma_b4", "htl_lemma_4_1", "htl_lemma_4_1_squared", "htl_theorem_4_2"]
AUXILIARY = np.array([[1.5, -0.5, 0.25]])
ROWS, EPS, LAM, CONFIDENCE = 60, 0.1, 0.5, math.log(20)


def square(**changes):
    """Rows in [-1, 1]², where every constant has a closed form."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (ROWS + 200, 2)).astype(np.float32)
    y = (rng.random(len(x)) < special.expit(3 * x[:, 0])).astype(int)
    split = np.array(["train"] * ROWS + ["test"] * 200)
    return {
        "data": {"name": "arrays", "x": x, "y": y, "split": split},
        "threat": {"name": "linf", "eps": EPS, "domain": [-1, 1]},
        "auxiliary": [linear(AUXILIARY)],
        "algorithm": {"name": "arerm", "lam": LAM},
        "evaluation": {"attacks": ["exact_linear"]},
        "baselines": {},
        **changes,
    }


def robust_loss(weights, task):
    x, sign = task.x.double().numpy(), 2 * task.y.numpy() - 1
    worst = np.clip(x - EPS * sign[:, None] * np.sign(weights[:2]), -1, 1)
    return np.logaddexp(0, -sign * (worst @ weights[:2] + weights[2])).mean()


def weights_of(model):
    outputs = model(torch.tensor([[1.0, 0], [0, 1], [0, 0]])).detach().double().numpy()[:, 0]
    return outputs - [outputs[2], outputs[2], 0]


@pytest.mark.parametrize("biased", [False, True])
def test_arerm_s_inputs_values_and_measurements_against_closed_forms(biased):
    learner, model = learn(square(), f"algorithm.biased={biased}")
    records, tasks, weights = records_of(learner, model), learner.job.tasks, weights_of(model)
    assert_logged(records, [*GAPS, *SECTION_3, "htl_lemma_a3", "htl_theorem_2_1"])
    guaranteed = {name for name, record in records.items() if record["guaranteed"]}
    assert guaranteed == {"holdout", "margin", "htl_lemma_a3", *GAPS}

    reach, at_zero = np.abs(AUXILIARY).sum(), robust_loss(AUXILIARY[0], tasks.train)
    largest = np.logaddexp(0, reach + math.sqrt(3 * np.logaddexp(0, reach) / LAM))
    expected = {"kernel_bound": 3, "auxiliary_bound": reach, "auxiliary_risk": at_zero}
    expected |= {"smoothness": 1 / 4, "mixing_penalty": 1 / 2, "loss_bound": largest}
    expected |= {"regularization": LAM, "samples": ROWS, "delta": 0.05}
    assert records["htl_theorem_3_1"]["arguments"] == pytest.approx(expected, rel=1e-4)

    stability, gap = 3 / (LAM * ROWS), records["rerm_stability"]
    value = stability + (2 * ROWS * stability + largest) * math.sqrt(CONFIDENCE / (2 * ROWS))
    assert gap["theoretical"] - gap["terms"]["optimization"] == pytest.approx(value, rel=1e-4)
    measured = robust_loss(weights, tasks.test) - robust_loss(weights, tasks.train)
    assert gap["empirical"] == pytest.approx(measured, abs=1e-5)
    norm = records["htl_lemma_a3"]
    assert norm["theoretical"] == pytest.approx(math.sqrt(at_zero / LAM), rel=1e-4)
    assert norm["empirical"] == pytest.approx(np.linalg.norm(weights - AUXILIARY[0]), abs=1e-5)


def test_psat_s_inputs_against_closed_forms_and_its_distance_against_refits():
    algorithm = {"name": "psat", "lam": 2.0, "step_constant": 1.0, "with_replacement": True}
    records = bounds_of(square(algorithm=algorithm), "evaluation.stability_refits=4")
    assert_logged(records, [*STRONG, "psat_stability", "average_stability", "htl_theorem_2_1"])
    assert {name for name, r in records.items() if r["guaranteed"]} == {"holdout", "margin"}
    # The paper's penalty is ‖w‖² / 2, and its radius is Euclidean.
    expected = {"regularization": 4, "radius": EPS * 2**0.5, "lipschitz": 3**0.5, "samples": ROWS}
    slopes = 3**0.5 / 4 + np.linalg.norm(AUXILIARY[0, :2])
    expected |= {"smoothness": 3 / 4, "input_smoothness": 1 + 3**0.5 * slopes / 4}
    assert records["psat_stability"]["arguments"] == pytest.approx(expected, rel=1e-3)
    known = stored_quantities()
    for name in ("lipschitz", "smoothness", "input_smoothness"):
        assert 0 < known[f"psat/sampled_{name}"]["value"] < expected[name]
    first, second = (records[name]["empirical"] for name in STRONG[1:3])
    assert 0 < first**2 <= second < (2 * 3**0.5 / 4) ** 2
    assert records["htl_theorem_4_3"]["conditions"]["0 < regularization < smoothness"] == "violated"


@pytest.mark.parametrize(
    ("overrides", "withheld", "condition"),
    [
        (["algorithm.lam=cv"], [*GAPS, *SECTION_3], "lam fixed in advance"),
        (["algorithm.beta=learned"], [*GAPS, *SECTION_3], "beta fixed in advance"),
        (["head.free_bias=true"], [*GAPS, "htl_lemma_a3"], "a penalised bias"),
        (["representation={name: identity, normalize: true}"], GAPS, "normalisation fixed"),
        (["threat.units=std"], GAPS, "a threat fixed in advance"),
        (["algorithm.target.objective=standard"], GAPS[1:], "h minimises the robust loss"),
        (["algorithm.target.class_weight=balanced"], GAPS[1:], "h minimises the robust loss"),
        (["algorithm={name: psat, lam: 2, batch_size: 30}"], STRONG, "the paper's batch_size"),
    ],
)
def test_what_the_rows_chose_or_the_theorem_excludes_is_named(overrides, withheld, condition):
    records = bounds_of(square(bounds=withheld), *overrides)
    for record in records.values():
        assert (record["theoretical"], record["guaranteed"]) == (None, False)
        assert condition in record["reason"]


def test_constants_read_off_the_rows_guarantee_nothing():
    records = bounds_of(square(bounds=GAPS), "threat.domain=null")
    assert_logged(records, GAPS)
    assert not any(record["guaranteed"] for record in records.values())


@pytest.mark.parametrize("shared", [0, 1])
def test_a_training_row_among_the_sources_voids_the_guarantees(shared):
    config = square(auxiliary="sources", representation="identity", bounds=GAPS)
    data = config["data"]
    data["task"] = np.array(["target"] * (ROWS + 150) + ["source"] * 50)
    data["split"][-50:], data["target_task"] = "train", "target"
    data["x"][-1] = data["x"][0] if shared else data["x"][-1]
    assert {record["guaranteed"] for record in bounds_of(config).values()} == {not shared}


def test_a_solver_s_hooks_give_curves_but_no_stability_before_it_ends():
    learner, model = learn(square())
    for late in ("suboptimality", "hypothesis_norm", "auxiliary_loss"):
        del learner.ledger.facts[late]
    metrics = bounds_in_training(learner, SolverStage("target", model, [], lambda: (0, True), 1))
    assert {"bound/htl_theorem_a5/theoretical", "bound/htl_theorem_a5/empirical"} <= metrics.keys()
    assert not any("stability" in name for name in metrics)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "names"),
    [
        ("theory-rerm", [*GAPS, *SECTION_3, "htl_lemma_a3", "htl_theorem_2_1"]),
        ("theory-lambda-star", ["htl_theorem_3_2", "htl_theorem_3_2_printed", "linear_complexity"]),
        ("theory-two-layer", ["htl_theorem_a6", "htl_theorem_a7"]),
        ("theory-psat", [*STRONG, "psat_stability", "average_stability", "htl_theorem_2_1"]),
        ("theory-psat-weak", ["htl_theorem_4_3"]),
    ],
)
def test_each_theorem_has_a_shipped_config_that_meets_its_conditions(config, names):
    records = bounds_of(config)
    assert_logged(records, names)
    assert records["holdout"]["empirical"] < 0.3
