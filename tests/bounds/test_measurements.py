"""Every bound that a run logs stands beside a true measurement of what it bounds."""

import io
import itertools
import math

import numpy as np
import pytest
from rich.console import Console
from scipy import optimize

from robust_transfer.cli.verdicts import print_bounds
from robust_transfer.theory.estimate import Estimate
from robust_transfer_plugins.quantities.provenance import floor_on_all_rows
from small import small
from transfer import linear
from with_bounds import bounds_of, stored_quantities

_STEPS = "{epochs: 1, min_steps: 4}"
_MTRL = [f"algorithm.source={_STEPS}", f"algorithm.target={_STEPS}"]
_SOURCE = _MTRL[:1]
_FEW = ["data.train_size=40"]
_WINE = "data.path={}/wine_quality"
TINY = {
    "quickstart": [*_MTRL, *_FEW, "data.sources=4", "data.source_size=150", "bounds=[auto]"],
    "quickstart-independent": [*_MTRL, *_FEW, "data.sources=3", "data.source_size=450"],
    "margin": [*_MTRL, *_FEW, "data.source_size=40", "data.test_size=40"],
    "theory-mtrl": [*_MTRL, *_FEW, "data.source_size=40", "data.test_size=40"],
    "arerm": [*_SOURCE, *_FEW],
    "decoys": [*_SOURCE, *_FEW, "data.decoys=1", "algorithm.lam=0.1"],
    "psat": [*_SOURCE, *_FEW, "attack={name: pgd, steps: 1}"],
    "theory-rerm": [*_SOURCE, *_FEW],
    "theory-two-layer": [*_MTRL, *_FEW, "attack={name: pgd, steps: 1}"],
    "theory-lambda-star": [*_SOURCE, *_FEW],
    "theory-psat": [*_SOURCE, *_FEW, "evaluation.stability_refits=0"],
    "theory-psat-weak": [*_SOURCE, *_FEW],
    "wine": [*_MTRL, _WINE],
    "parkinsons": [*_MTRL, "data.path={}/parkinsons/parkinsons_updrs.data"],
}
SLOW = ("quickstart", "quickstart-independent", "psat", "decoys", "wine", "parkinsons")


@pytest.mark.parametrize(
    "config", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in TINY]
)
def test_every_number_of_a_shipped_config_has_a_measurement(config, request, no_pictures):
    overrides = [
        entry.format(request.getfixturevalue("test_data")) if "path=" in entry else entry
        for entry in TINY[config]
    ]
    cheap = ("evaluation.attacks=[fgsm]", "evaluation.certifiers=[interval]")
    records = bounds_of(config, *overrides, *cheap)
    logged = [record for record in records.values() if record["theoretical"] is not None]
    assert any(record["name"].startswith(("mtrl_", "htl_")) for record in logged)
    for record in logged:
        assert record["empirical"] is not None, (record["name"], record["reason"])
        if measurement := record["measurement"]:
            assert measurement["errs"] or measurement["origin"] == "exact", record["name"]
            assert "1/√n" not in (measurement["note"] or ""), record["name"]
        if "diversity/eps" in record["inputs"]:
            assert record["inputs"]["diversity/eps"]["value"] < record["trivial"]

    console = Console(file=io.StringIO(), width=200)
    print_bounds(console, list(records.values()))
    vacuous = [record["name"] for record in logged if record["vacuous"]]
    lines = console.file.getvalue().splitlines()
    about = [line for line in lines if "acuous" in line or any(f"({n}," in line for n in vacuous)]
    assert len(about) == bool(vacuous)


def test_sources_that_cannot_span_the_target_withhold_what_rests_on_diversity(no_pictures):
    config = small(data={"sources": 1, "features": 5}, loss="ramp")
    told = {"name": "mtrl_theorem_2", "diversity": 1, "diversity_slack": 0}
    half_told = {"name": "mtrl_lipschitz_rate", "diversity_slack": 0}
    records = bounds_of(config | {"bounds": ["mtrl_theorem_1", half_told, told]})
    assert stored_quantities()["diversity/eps"]["value"] > 1  # the ramp loss lies in [0, 1]
    for name in ("mtrl_theorem_1", "mtrl_lipschitz_rate"):
        assert records[name]["theoretical"] is None
        assert "exceeds the loss's range (1)" in records[name]["reason"]
    assert records["mtrl_theorem_2"]["theoretical"] > 0


def test_a_complexity_on_fewer_rows_is_scaled_to_a_floor_and_not_by_a_rate():
    losses = np.random.default_rng(0).random((30, 10))

    def exact(rows):
        signs = np.array(list(itertools.product([-1, 1], repeat=rows)))
        return (signs @ losses[:, :rows].T).max(axis=1).mean() / rows

    for used in (1, 4, 9):
        fitted = Estimate(exact(used), (0, 1), "down")
        assert floor_on_all_rows(fitted, used, 10, "train").value <= exact(10)
    losses[:, 4:] = 0  # the floor is reached when the other rows cannot be fitted
    floor = floor_on_all_rows(Estimate(exact(4), (0, 1), "down"), 4, 10, "train")
    assert floor.value == pytest.approx(exact(10))


EPS, LAM, AUXILIARY = 0.1, 0.5, np.array([-3.0, 0.0])


@pytest.fixture
def line():
    """A-RERM on one input. Four training labels are wrong, so the gap is negative."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2012, 1)).astype(np.float32)
    y = (x[:, 0] < 0).astype(int) ^ (np.arange(len(x)) < 4)
    config = {
        "data": {
            "name": "arrays",
            "x": x,
            "y": y,
            "split": np.array(["train"] * 12 + ["test"] * 2000),
        },
        "threat": {"name": "linf", "eps": EPS},
        "auxiliary": [linear(AUXILIARY[None])],
        "algorithm": {"name": "arerm", "lam": LAM},
        "evaluation": {"attacks": ["exact_linear"], "sign_draws": 32},
        "bounds": ["htl_theorem_3_1", "htl_theorem_3_2", "htl_theorem_a5", "htl_theorem_a1"],
        "baselines": {},
    }

    def losses(h, rows):
        w = np.atleast_2d(h) + AUXILIARY
        margins = (2 * y[rows] - 1) * (w[:, :1] * x[rows, 0] + w[:, 1:]) - EPS * np.abs(w[:, :1])
        return np.logaddexp(0, -margins)

    return config, losses


def test_the_second_paper_s_measurements_against_brute_force(line, no_pictures):
    config, losses = line
    train, test, records = slice(12), slice(12, None), bounds_of(config)
    angles, lengths = np.meshgrid(np.linspace(0, 2 * math.pi, 200), np.linspace(0, 1, 11))
    disc = (lengths * np.stack([np.cos(angles), np.sin(angles)])).reshape(2, -1).T

    gap, size = (records[f"htl_theorem_{name}"]["empirical"] for name in ("a1", "3_1"))
    assert gap < -0.05 and size == -gap

    at_zero = losses(np.zeros(2), train).mean()
    members = losses(disc * math.sqrt(at_zero / LAM), train)
    fits = np.array(list(itertools.product([-1, 1], repeat=12))) @ members.T / 12
    whole, local = fits.max(1).mean(), fits[:, members.mean(1) <= at_zero].max(1).mean()
    assert records["htl_theorem_a5"]["empirical"] == pytest.approx(whole, rel=0.08)
    assert local < 0.7 * whole

    fitted = optimize.minimize(lambda h: losses(h, train).mean() + LAM * h @ h, [0, 0]).x
    excess = losses(fitted, test).mean() - losses(disc, test).mean(1).min()
    measured = records["htl_theorem_3_2"]["measurement"]
    assert measured["interval"][0] < excess < measured["interval"][1] < 1.2 * excess
