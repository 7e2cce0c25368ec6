"""What the host makes of the parts that an algorithm hands over, and of a plugin's quantities."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch import nn

from robust_transfer.bounds.quantities import Quantities
from robust_transfer.bounds.records import evaluate_bounds
from robust_transfer.conformance.scaffold import scaffold
from robust_transfer.contracts import BoundValue, ModelParts, Quantity, Stage, Training
from robust_transfer.experiment.results.theory import bounds_of, evidence_of
from robust_transfer.nn import Frozen
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.parts import split_head
from robust_transfer.registry import Entry, Owner
from robust_transfer.solvers.heads import Penalty, Predictor, predictor_solver
from robust_transfer_plugins.algorithms.arerm import ARERM
from robust_transfer_plugins.algorithms.mtrl import MTRL, HeadTraining
from small import learn, small

BRIEF = {"source": Training(epochs=2), "target": HeadTraining(lam=0.01)}
ON_PARTS = ["mtrl_lipschitz_rate", "pacbayes"]


def records_for(algorithm, bounds, plugins=(), **changes):
    config = small(bounds=bounds, evaluation={"attacks": ["fgsm"]}) | {"algorithm": algorithm}
    records, warnings = bounds_of(*learn(config | changes, plugins=plugins))
    return {record["name"]: record for record in records}, warnings


class WrongWeights(MTRL):
    def model_parts(self, *arguments):
        parts = super().model_parts(*arguments)
        return replace(parts, weights=1.01 * parts.weights)


class WrongCentre(MTRL):
    def model_parts(self, *arguments):
        parts = super().model_parts(*arguments)
        return replace(parts, centre=parts.weights)


class Crashes(MTRL):
    def model_parts(self, *arguments):
        return 1 / 0


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [(WrongWeights, "do not compute"), (WrongCentre, "`centre`"), (Crashes, "ZeroDivisionError")],
)
def test_faulty_parts_withhold_the_bounds_that_read_them_and_no_other(algorithm, cause):
    records, warnings = records_for(algorithm(**BRIEF), [*ON_PARTS, "holdout"])
    assert all(records[name]["theoretical"] is None for name in ON_PARTS)
    assert all(cause in records[name]["reason"] for name in ON_PARTS)
    assert records["holdout"]["guaranteed"]
    assert len(warnings) == 1 and "model_parts" in warnings[0]


class TunesInPlace(MTRL):
    """It changes what was transferred, so afterwards the two look the same."""

    def adapt(self, transferred, target_train, fit):
        model = transferred.task_model(0)
        fit(Stage("tuning", model, [target_train], Training(epochs=2)))
        return nn.Sequential(Frozen(transferred.body), model[-1])


def test_a_representation_that_the_target_changed_gets_no_guarantee():
    assert records_for(MTRL(**BRIEF), ON_PARTS)[0]["pacbayes"]["guaranteed"]
    records, _ = records_for(TunesInPlace(**BRIEF), ON_PARTS)
    assert "stays frozen" in records["mtrl_lipschitz_rate"]["reason"]
    assert "never saw the training rows" in records["pacbayes"]["reason"]


class ScalesOnTheRows(ARERM):
    """It fits its features to the training rows, and does not say so."""

    def predictor(self, transferred, task, fit):
        predictor, facts = super().predictor(transferred, task, fit)
        scaling = nn.Linear(6, 6, bias=False).requires_grad_(False)
        scaling.weight.copy_(torch.diag(1 / task.x.std(dim=0)))
        return replace(predictor, features=nn.Sequential(predictor.features, scaling)), facts


@pytest.mark.parametrize(("algorithm", "guaranteed"), [(ARERM, True), (ScalesOnTheRows, False)])
def test_features_count_as_fixed_only_when_the_host_can_confirm_it(algorithm, guaranteed):
    threat = {"name": "linf", "eps": 0.02, "domain": [-3, 3]}
    records, _ = records_for(
        algorithm(), ["rerm_stability"], representation="identity", threat=threat
    )
    assert records["rerm_stability"]["theoretical"] > 0
    assert records["rerm_stability"]["guaranteed"] == guaranteed


class Centred(MTRL):
    """A-RERM on MTRL's features, with its penalty centred on the mean of the sources' heads."""

    claims = (*MTRL.claims, *ARERM().claims)

    def centre(self, transferred):
        return torch.stack(super().source_parts(transferred).heads).mean(dim=0)

    def adapt(self, transferred, target_train, fit):
        body = Frozen(copy.deepcopy(transferred.body))
        predictor = Predictor.centred(body, self.centre(transferred), target_train.shape)
        solver = predictor_solver(predictor, target_train, Training(), fit.setup)
        solution = solver.fit("target", Penalty(0.5, (1.0,)), fit)
        fit.record({"hypothesis": "linear", "lam": 0.5, "gap": solution.suboptimality})
        fit.record({"lam_chosen_by": "fixed", "beta_chosen_by": "fixed"})
        fit.record({"auxiliary_loss": solver.auxiliary_loss((1.0,))})
        return solution.model

    def source_parts(self, transferred):
        centre = self.centre(transferred)
        pooled = nn.Sequential(transferred.body, linear_layer(centre[:, :-1], centre[:, -1]))
        return replace(super().source_parts(transferred), auxiliary=(pooled,))

    def model_parts(self, transferred, model, facts):
        whole, centre = split_head(model), self.centre(transferred)
        weights = whole.weights - centre
        return ModelParts(whole.features, weights, (1.0,), centre, None, Training(), facts["gap"])


def test_an_algorithm_that_both_papers_are_about_gets_the_bounds_of_both():
    config = small(bounds=["auto"], threat={"domain": [-3, 3]}, evaluation={"attacks": ["fgsm"]})
    learner, model = learn(config | {"algorithm": Centred(**BRIEF)})
    found, warnings = bounds_of(learner, model)
    records = {record["name"]: record for record in found}
    assert not warnings and set(MTRL.claims) < records.keys()
    assert all(record["theoretical"] is not None for record in found)
    assert all(records[name]["guaranteed"] for name in ("rerm_stability", "htl_theorem_a1"))

    # The first paper speaks of the whole head, and the second of its distance from the centre.
    head = torch.cat([model[-1].weight[0], model[-1].bias]).detach()
    centre = learner.transferred.all_heads()[0].matrix().detach().mean(dim=0)[0]
    whole = records["mtrl_theorem_8"]["inputs"]["target/head_norm"]["value"]
    assert whole == pytest.approx(float(head.norm()))
    assert records["htl_lemma_a3"]["empirical"] == pytest.approx(float((head - centre).norm()))


def test_the_scaffolded_algorithm_is_told_the_true_reason_for_each_theorem_that_it_lacks():
    reasons = {
        "mtrl_theorem_1": "a representation that stays frozen on the target",
        "mtrl_theorem_3": "not a head for each source task",
        "pacbayes": "a representation that never saw the training rows",
        "rerm_stability": "an algorithm that claims this result",
        "psat_stability": "an algorithm that claims this result",
    }
    file, *_ = scaffold("algorithm", "mine", Path())
    algorithm = {"name": "mine", "source": {"epochs": 2}, "target": {"epochs": 2}}
    records, warnings = records_for(algorithm, list(reasons), [file])
    assert not warnings
    for name, reason in reasons.items():
        assert reason in records[name]["reason"]


def test_a_claim_that_names_no_bound_is_reported():
    class Misspelt(MTRL):
        claims = ("mtrl_theorem1",)

    (warning,) = records_for(Misspelt(**BRIEF), ["holdout"])[1]
    assert "'mtrl_theorem1'" in warning and "'mtrl_theorem_1'" in warning


@pytest.fixture(scope="module")
def evidence():
    return evidence_of(*learn(small(algorithm={"target": {"lam": 0.01}})))


def with_quantity(evidence, compute):
    provider = dataclass(type("Mine", (), {"compute": lambda self, name, run: compute(run)}))
    registry = evidence.plan.registry
    entries = [*registry.entries, Entry("quantity", "mine", provider, Owner("test", "0"))]
    plan = replace(evidence.plan, registry=replace(registry, entries=entries))
    return replace(evidence, plan=plan)


class ReadsMine:
    needs = ("mine",)

    def evaluate(self, quantities, run):
        value, independent = quantities["mine"].value, {"independent rows": "assumed"}
        return BoundValue("error", value, None, "proved", "high_probability", 1.0, independent)


def says(origin, *read):
    return Quantity(0.5, origin)


@pytest.mark.parametrize(
    ("compute", "guaranteed"),
    [
        (lambda run: says("upper_bound", run.get("heldout/certified_error")), True),
        (lambda run: says("exact", run.heldout, run.model), True),
        (lambda run: says("estimate"), False),
        (lambda run: says("upper_bound", run.get("heldout/attacked_error")), False),
        (lambda run: says("exact", run.get("heldout/certified_error")), False),
        (lambda run: says("upper_bound", run.attacked_losses(run.model, run.heldout)), False),
        (lambda run: says("exact", run.shared(lambda other: other.get("target/gap"))), False),
    ],
)
def test_a_quantity_is_no_surer_than_what_it_read(evidence, compute, guaranteed):
    (record,), warnings = evaluate_bounds({"b": ReadsMine()}, with_quantity(evidence, compute))
    assert (record["theoretical"], record["guaranteed"], warnings) == (0.5, guaranteed, [])


@pytest.mark.parametrize(
    ("read", "rows"),
    [
        (lambda run: run.heldout, ("heldout",)),
        (lambda run: (run.train, run.heldout), ("train", "heldout")),
        (lambda run: run.get("train/rows"), ("train",)),
        (lambda run: run.shared(lambda other: other.report("train")), ("train",)),
        (lambda run: (run.sources, run.stages), ("source", "train")),
    ],
)
def test_the_host_knows_which_rows_were_read_whatever_the_quantity_says(evidence, read, rows):
    own = with_quantity(evidence, lambda run: says("exact", read(run)))
    shots = replace(own, outline=replace(own.outline, sampling="shots"))
    (record,), _ = evaluate_bounds({"b": ReadsMine()}, shots)
    assert record["inputs"]["mine"]["rows_read"] == rows
    assert record["guaranteed"] == ("train" not in rows)


def test_a_quantity_cannot_change_the_model_for_the_others(evidence):
    def wrecks(run):
        modules = (run.model, run.model_parts.features, run.source_parts.representation)
        for tensor in (*(p.data for m in modules for p in m.parameters()), run.model_parts.weights):
            tensor.zero_()
        return Quantity(0.0, "exact")

    names = ("target/head_norm", "target/feature_norm", "source/training_risk", "margin/ramp_risk")
    untouched, after = Quantities(evidence), Quantities(with_quantity(evidence, wrecks))
    expected = [untouched.get(name) for name in names]
    after.get("mine")
    assert [after.get(name) for name in names] == expected
