import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch

from robust_transfer.cli.preview import preview, print_preview
from robust_transfer.contracts import Task, Tasks
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.prepare.threats import fit_threat
from robust_transfer_plugins.threats.balls import L2, Linf
from robust_transfer_plugins.threats.union import Union

RANDOM = np.random.default_rng(0)
NORTH = np.arange(600) >= 300
FRAME = pd.DataFrame(
    {
        "site": np.where(NORTH, "north", "south"),
        "dose": RANDOM.normal(size=600),
        "weight": 70 + 10 * RANDOM.normal(size=600),
        "ward": RANDOM.choice(["a", "b"], 600),
        "y": RANDOM.random(600) < 0.5,
    }
)
STD = {"name": "linf", "eps": 0.1, "units": "std"}


def config(frame=FRAME, threat=STD):
    data = {"label_column": "y", "task_column": "site", "target_task": "north"}
    return {"data": {"name": "table", "path": frame, **data}, "threat": threat, "baselines": {}}


def task(seed):
    x = torch.randn(20, 3, generator=torch.Generator().manual_seed(seed))
    return Task(f"task {seed}", x, torch.arange(20) % 2, ("a", "b"))


@dataclass(frozen=True)
class Calibrated(Linf):
    reads: str = "train"

    def for_tasks(self, tasks):
        rows = tasks.sources[0] if self.reads == "sources" else getattr(tasks, self.reads)
        return replace(self, eps=1 / float(rows.x.std()), scale_origin="the target audience")


def test_the_host_knows_which_rows_sized_a_threat():
    tasks, alone = Tasks((task(0),), task(1), task(2)), Tasks((), task(1), task(2))
    assert not fit_threat(Calibrated(1, reads="sources"), tasks).saw_target
    assert fit_threat(Union((Linf(1), Calibrated(1))), tasks).saw_target
    greedy = fit_threat(Calibrated(1, reads="test"), tasks)
    assert greedy.saw_target
    assert greedy.threat.eps == 1 / float(tasks.train.x.std())  # it was not given the test rows
    assert not fit_threat(L2(1, units="std"), tasks).saw_target
    assert not fit_threat(L2(1, fixed=("0",)), alone).saw_target
    measured = fit_threat(L2(1, units="std"), alone)
    assert measured.saw_target
    assert fit_threat(measured.threat, alone).saw_target  # as when a run's config.yaml is run again


@pytest.mark.parametrize("in_source", [0, 7.3, 1e-6 * RANDOM.normal(size=600)])
@pytest.mark.parametrize("threat", [STD, {"name": "union", "threats": [STD | {"name": "l2"}]}])
def test_a_feature_without_spread_is_named(in_source, threat):
    frame = FRAME.assign(dose=np.where(NORTH, FRAME.dose, in_source))
    warning = prepare(config(frame, threat)).warnings[-1]
    assert "no budget" in warning
    assert re.findall(r"'(\w+)'", warning) == ["dose"]


def test_a_feature_that_is_fixed_on_purpose_is_not():
    assert prepare(config(FRAME.assign(dose=0.0), STD | {"fixed": ["dose", "ward"]})).warnings == ()


def test_columns_of_zeros_and_ones_come_with_a_setting_that_works():
    frame = FRAME.assign(**{"smoker, ever": RANDOM.integers(2, size=600)})
    (warning,) = prepare(config(frame)).warnings
    job = prepare(config(frame), [re.search(r"threat\.fixed=\[.*\]", warning)[0]])
    assert job.warnings == ()
    assert [bool(scale) for scale in job.config.threat.scale] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("offset", "eps", "warned", "in_doubt"),
    [
        (1.7e9, 30, True, True),
        (1e6, 1, True, False),
        (1e6, 30, False, False),
        (0, 0.01, False, False),
    ],
)
def test_rounding_to_float32_is_weighed_against_the_budget(offset, eps, warned, in_doubt):
    frame = FRAME.assign(dose=offset + 1000 * FRAME.dose)
    arrays = {"name": "arrays", "x": frame[["weight", "dose"]].to_numpy(), "y": frame.y.to_numpy()}
    table = config(frame, {"name": "linf", "eps": eps})
    for settings, name in ((table, "'dose'"), (table | {"data": arrays}, "1")):
        job = prepare(settings)
        assert (bool(job.warnings), bool(job.tasks.caveats)) == (warned, in_doubt)
        if warned:
            step = np.spacing(np.float32(offset))
            assert f"the feature {name} to steps of {step:.3g}" in job.warnings[0]
            advised = float(re.search(r"such as (\S+),", job.warnings[0])[1])
            assert not prepare(
                config(frame.assign(dose=frame.dose - advised), table["threat"])
            ).warnings


def test_a_dry_run_shows_each_budget_in_its_own_units(capsys):
    description = preview(prepare(config()))
    expected = {name: 0.1 * FRAME[name][~NORTH].std(ddof=0) for name in ("dose", "weight")}
    assert description["budgets"] == pytest.approx(expected | {"ward": 0}, rel=1e-4)
    print_preview(description)
    printed = capsys.readouterr().out
    assert f"weight ±{expected['weight']:.4g}" in printed
    assert re.search(r"Fixed: +ward\n", printed)
