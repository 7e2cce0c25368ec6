import json
import math
import subprocess
import sys

import pytest

from robust_transfer.registry import discover
from robust_transfer.theory.formulas import FORMULAS
from small import command

THEOREM_1 = (
    "mtrl_theorem_1 source_complexity=0 target_complexity=0 loss_bound=1 source_tasks=10 "
    "diversity=1 diversity_slack=0"
)


def answer(capsys, line):
    code, out, _ = command(capsys, "bound", *line.split(), "--json")
    assert code == 0
    return json.loads(out)


def test_every_built_in_bound_is_in_the_calculator_with_a_manual(capsys):
    assert set(discover().names("bound")) <= set(FORMULAS)
    assert all(name in command(capsys, "bound")[1] for name in ("holdout", "htl_theorem_4_2"))
    for name in FORMULAS:
        code, out, _ = command(capsys, "bound", name)
        assert code == 0 and "Keys:" in out


def test_no_errors_in_a_hundred_rows(capsys):
    found = answer(capsys, "holdout error=0 samples=100 delta=1/10")
    assert found["value"] == pytest.approx(1 - 0.05 ** (1 / 100))


def test_solving_finds_the_least_size(capsys):
    found = answer(capsys, "holdout error=0 --reach 0.01")
    assert found["sample_size"] == math.ceil(math.log(0.025) / math.log(0.99))
    found = answer(capsys, f"{THEOREM_1} source_samples=1e30 --reach 1 --vary target_samples")
    assert found["sample_size"] == math.ceil(64 * math.log(80))


def test_a_complexity_falls_with_the_size_that_is_solved_for(capsys):
    line = "margin ramp_risk=0 complexity=1 margin_scale=1 samples=100 --reach 0.1"
    scale = 2 * 10 + 3 * math.sqrt(math.log(40) / 2)
    assert answer(capsys, line)["sample_size"] == math.ceil((scale / 0.1) ** 2)


def test_a_floor_is_reported_as_out_of_reach(capsys):
    line = (
        "psat_stability lipschitz=1 smoothness=0.25 input_smoothness=1 radius=0.1 regularization=1"
    )
    code, out, _ = command(capsys, "bound", *line.split(), "--reach", 0.01)
    assert code == 0 and out.startswith("No size") and "0.266667" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("holdot error=0", "Did you mean 'holdout'"),
        ("holdout eror=0", "Did you mean 'error'"),
        ("holdout error=0", "also needs samples"),
        ("holdout error", "key=value"),
        ("holdout error=nan samples=5", "error must be a number"),
        ("holdout error=8/0 samples=5", "error must be a number"),
        ("holdout error=2 samples=5", "0 <= error <= 1"),
        ("holdout error=0 samples=5 delta=1.5", "0 < delta < 1"),
        ("holdout error=0 samples=0 --reach 0.1", "whole number"),
        ("holdout error=0 samples=inf", "whole number"),
        ("holdout error=0 --reach 0.1 --vary delta", "not a sample size"),
        ("htl_lemma_a3 regularization=1 empirical_auxiliary_risk=1 --reach 1", "does not depend"),
    ],
)
def test_a_mistake_exits_2_and_is_named(capsys, line, message):
    code, out, err = command(capsys, "bound", *line.split())
    assert (code, out) == (2, "") and message in err


def test_the_calculator_loads_neither_torch_nor_mlflow():
    script = (
        "import atexit, sys; from robust_transfer.cli import main\n"
        "atexit.register(lambda: print({'torch', 'mlflow'} & sys.modules.keys()))\n"
        "main(['bound', 'holdout', 'error=0', 'samples=9'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "set()"
