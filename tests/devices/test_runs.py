"""Whole runs on a GPU log what they log on the CPU, for every algorithm and every bound."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

from robust_transfer import run
from robust_transfer.config.layers import merge
from simulated_device import built_in
from small import small

pytestmark = pytest.mark.usefixtures("no_pictures")
STEPS = {"epochs": 2}
MLP = {"name": "mlp", "hidden": [4], "features": 3}
DIGITS = {"name": "digits", "sources": 2, "source_size": 30, "train_size": 30}
PIXELS = {"name": "linf", "eps": 0.02, "domain": [0, 1]}
FROM_SOURCES = {"auxiliary": "sources", "representation": "identity"}
ONE_FEATURE = {"features": 1, "sources": 1, "source_size": 60, "train_size": 60}


def table(label, **data):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 180))
    frame = pd.DataFrame({"a": a, "b": b, "site": np.arange(180) % 3, "y": label(a + b)})
    roles = {"label_column": "y", "task_column": "site", "target_task": 0, "train_size": 30}
    threat = {"name": "linf", "eps": 0.1, "units": "std"}
    return {"data": {"name": "table", "frame": frame, **roles, **data}, "threat": threat}


def case(algorithm, needed="holdout", slow=True, label="", on_table=None, **changes):
    """`needed` names the bounds that must have a number."""
    evaluation = {"attacks": [{"name": "pgd", "steps": 2}], "source_rows": 12}
    config = small(data={"test_size": 30}, evaluation=evaluation)
    if on_table:
        config = {**on_table, "evaluation": evaluation, "baselines": {}}
    config = merge(config, {"bounds": needed.split(), **changes})
    config["algorithm"] = algorithm
    name = "-".join(filter(None, [algorithm["name"], label]))
    return pytest.param(config, needed.split(), id=name, marks=[pytest.mark.slow] * slow)


POOLED = {"name": "pooled", "steps": 10, "width": 4, "episodes": 2}
CASES = [
    case(
        {"name": "mtrl", "source": STEPS, "target": {"lam": 0}},
        " ".join(f"mtrl_theorem_{number}" for number in range(1, 9))
        + " mtrl_lipschitz_rate mtrl_smooth_rate holdout margin",
        threat={"name": "l2", "eps": 0.05},
        head={"norm_limit": 10},
    ),
    case(
        {"name": "mtrl", "source": STEPS, "target": {**STEPS, "lam": 0.01}, "solver": "gradient"},
        "holdout_loss holdout_loss_lower",
        label="estimators",
        representation=MLP,
        loss="ramp",
        bounds=[
            "mtrl_theorem_1",
            {"name": "holdout_loss", "clip": 1},
            {"name": "holdout_loss_lower", "clip": 1},
        ],
        evaluation={"best_in_class": True, "stability_refits": 2, "diversity_pool": 2},
    ),
    case(
        {"name": "mtrl", "source": STEPS, "target": {**STEPS, "lam": 0.01}},
        label="images",
        data=DIGITS,
        threat=PIXELS,
        representation={"name": "cnn", "features": 4},
        evaluation={"certifiers": ["interval"]},
    ),
    case(
        {"name": "mtrl", "source": STEPS, "target": {**STEPS, "lam": 0.01}},
        "mtrl_lipschitz_rate mtrl_theorem_6",
        label="rival head",
        on_table=table(lambda score: score > 0),
        representation=MLP,
        bounds=[
            {"name": "mtrl_lipschitz_rate", "diversity": 1, "diversity_slack": 0},
            "mtrl_theorem_6",
        ],
    ),
    case(
        {"name": "arerm", "lam": 1.0},
        "htl_theorem_a1 rerm_stability average_stability htl_theorem_3_1 htl_theorem_a5 "
        "htl_lemma_a3 htl_theorem_2_1",
        slow=False,
        data=ONE_FEATURE,
        **FROM_SOURCES,
    ),
    case(
        {"name": "arerm", "lam": "theorem"},
        "htl_theorem_3_2 htl_theorem_3_2_printed linear_complexity",
        label="theorem",
        evaluation={"stability_refits": 2},
        data=ONE_FEATURE,
        threat={"name": "l2", "eps": 0.05},
        head={"norm_limit": 3},
        **FROM_SOURCES,
    ),
    case(
        {"name": "arerm", "hypothesis": "two_layer", "width": 4, "lam": 0.01, "target": STEPS},
        "htl_theorem_a6 htl_theorem_a7",
        label="two_layer",
        data=ONE_FEATURE,
        **FROM_SOURCES,
    ),
    case(
        {"name": "arerm", "hypothesis": "kernel", "lam": 0.1, "beta": "learned", "target": STEPS},
        label="kernel",
        bounds=["auto"],
        data=ONE_FEATURE,
        **FROM_SOURCES,
    ),
    case(
        {"name": "psat", "lam": 2.5, "step_constant": 0.5, "with_replacement": True},
        "htl_lemma_b4 htl_lemma_4_1 htl_lemma_4_1_squared htl_theorem_4_2 psat_stability",
        data=ONE_FEATURE | {"train_size": 40},
        **FROM_SOURCES,
    ),
    case(
        {"name": "psat", "lam": 0.05},
        "htl_theorem_4_3",
        label="weak",
        data=ONE_FEATURE | {"train_size": 20},
        **FROM_SOURCES,
    ),
    case({"name": "auxiliary"}, **FROM_SOURCES),
    case({"name": "distill", "target": STEPS}, auxiliary=nn.Sequential(nn.Linear(6, 4), nn.ReLU())),
    case(
        {"name": "finetune", "method": "lora", "source": STEPS, "target": STEPS},
        auxiliary="sources",
        representation=MLP,
    ),
    case(
        {"name": "finetune", "method": "l2sp", "source": STEPS, "target": STEPS, "head": STEPS},
        auxiliary="sources",
        representation=MLP,
    ),
    case({"name": "pacbayes", "source": STEPS, "steps": 3, "draws": 50}, "pacbayes"),
    case(
        {"name": "pacbayes", "source": STEPS, "steps": 3, "prior_size": 8, "single_draw": True},
        "pacbayes_single",
        label="single",
    ),
    case(
        {"name": "mtrl", "source": STEPS, "target": {"lam": 0.01}},
        "new_task",
        label="new-task",
        data={"train_size": 10},
        evaluation={"delta": 0.5},
    ),
    case({"name": "prototypes", "source": STEPS}, representation=MLP),
    case(
        {"name": "scratch", "target": {**STEPS, "ema": 0.9, "keep": "best", "clip_norm": 1.0}},
        slow=False,
        data={"validation_size": 10},
        evaluation={"bounds_every": 1},
    ),
    case(POOLED, slow=False, on_table=table(lambda z: z > 0)),
    case(POOLED, "mtrl_theorem_7", label="regression", on_table=table(lambda z: z)),
    case(POOLED, label="classes", on_table=table(lambda z: np.digitize(z, [-0.5, 0.5]))),
    case({"name": "linear"}, on_table=table(lambda z: z > 0)),
]


def test_the_cases_hold_every_built_in_algorithm_and_bound():
    configs, bounds = zip(*(each.values for each in CASES), strict=True)
    assert {config["algorithm"]["name"] for config in configs} == set(built_in("algorithm"))
    assert {name for names in bounds for name in names} == set(built_in("bound"))


@pytest.mark.parametrize(("config", "bounds"), CASES)
def test_a_run_logs_the_same_figures_as_on_the_cpu(gpu, store, config, bounds):
    expected = run(config, [store, "trainer.accelerator=cpu"])
    with gpu() as device:
        found = run(config, [store, "trainer.accelerator=gpu"])
    assert {f"bound/{name}/theoretical" for name in bounds} <= expected.metrics.keys()
    if device.type == "cuda":  # it draws other random numbers
        assert figures(found).keys() == figures(expected).keys()
    else:
        assert figures(found) == pytest.approx(figures(expected), rel=0.01, abs=1e-3)


def figures(result):
    return {name: value for name, value in result.metrics.items() if not name.startswith("time/")}
