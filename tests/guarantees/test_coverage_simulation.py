"""Whole runs, which check the inputs that reach the formulas of `test_exact_coverage.py`."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from robust_transfer.contracts import Scoring
from robust_transfer_plugins.datasets.synthetic import Synthetic

coverage = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "coverage.py"))
)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
@torch.no_grad()
def test_the_true_risk_matches_many_rows_moved_to_every_corner(kind):
    generator = torch.Generator().manual_seed(0)
    truth = Synthetic(kind, dimension=3, features=2).load(generator).truth
    task = truth.draw("target", truth.target_head, 100_000, generator)
    model = nn.Linear(3, task.outputs)
    model.weight.copy_(1.5 * truth.target_head @ truth.basis + 0.2)
    model.bias.copy_(torch.linspace(0.2, 0, task.outputs))
    corners = torch.cartesian_prod(*[torch.tensor([-0.1, 0.1])] * 3)
    scores = torch.cat([Scoring(kind).scores(model(task.x + c), task.y) for c in corners], dim=1)
    worst = scores.square().amax(1).clamp(max=coverage.CLIP)
    expected = worst if kind == "regression" else (scores <= 0).any(1).float()
    assert coverage.true_risk(model, truth, 0.1) == pytest.approx(float(expected.mean()), abs=0.006)


@pytest.mark.parametrize("scenario", coverage.SCENARIOS)
def test_guarantees_hold_and_broken_variants_are_caught(scenario):
    tallies = coverage.simulate(scenario, draws=8, blind_draws=6)
    for name, tally in tallies.items():
        if "broken" not in name:
            assert not tally.refuted, name
            assert tally.vacuous == 0, name
    assert any(tally.refuted for name, tally in tallies.items() if "broken" in name)
