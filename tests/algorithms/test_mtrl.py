from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch import nn

from robust_transfer.contracts import Head, Stage, Task, Training
from robust_transfer.evaluation import assess
from robust_transfer.experiment.prepare import prepare
from robust_transfer.experiment.results.measure import plan_of
from robust_transfer.nn import MultiTask, operator_norm
from robust_transfer.training.fitter import Fitter
from small import learn, small

DIGITS = {"name": "digits", "sources": 3, "source_size": 60}


def mixed_tasks():
    """Tasks of three kinds and several sizes. The first two share their inputs."""
    generator = torch.Generator().manual_seed(0)
    x = [torch.randn(rows, 6, generator=generator) for rows in (30, 7, 12, 19)]

    def labelled(inputs, classes):
        y = torch.randint(len(classes), (len(inputs),), generator=generator)
        return Task(f"{len(inputs)}-{classes}", inputs, y, tuple(classes))

    real = Task("real", x[3], 5 + x[3][:, 0], None)
    return [
        labelled(x[0], "ab"),
        labelled(x[0], "cd"),
        labelled(x[1], "abc"),
        labelled(x[2], "abcde"),
        real,
    ]


def fitter(**changes):
    job = prepare(small(**changes))
    return job, Fitter(job.setup, job.registry, 0, "pretrain")


@pytest.mark.parametrize(
    ("objective", "level"), [("standard", "clean"), ("certified", "certified")]
)
@pytest.mark.parametrize("representation", ["mlp", {"name": "linear", "features": 3}])
def test_the_objective_is_the_mean_over_tasks_of_each_ones_mean_loss(
    objective, level, representation
):
    job, fit = fitter(loss="squared", representation=representation)
    tasks = mixed_tasks()
    model = MultiTask(fit.body(tasks), tasks, Head())
    fitted = fit(
        Stage("source", model, tasks, Training(objective=objective, epochs=2, batch_size=16))
    )
    certifier = "interval" if representation == "mlp" else "exact_linear"
    plan = replace(
        plan_of(job), attacks=[], certifiers=[job.registry.find("certifier", certifier)()]
    )
    alone = [assess(model.task_model(i), task, plan).metrics() for i, task in enumerate(tasks)]
    assert fitted.objective == pytest.approx(np.mean([m[f"{level}_loss"] for m in alone]), rel=1e-5)


def test_all_tasks_share_one_pass_and_shared_inputs_pass_once():
    _, fit = fitter(loss="squared")
    tasks, seen = mixed_tasks(), []
    model = MultiTask(fit.body(tasks), tasks, Head())
    model.body.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    fit(Stage("source", model, tasks, Training(objective="standard", epochs=1)))
    assert seen == [30 + 7 + 12 + 19] * 2  # the one step, then the final objective


def test_an_attack_sees_each_tasks_own_number_of_logits():
    widths = set()

    class Spy:
        def perturb(self, problem):
            widths.add(problem.outputs(problem.x).shape[1])
            return problem.x

    _, fit = fitter(loss="squared", attack=Spy())
    tasks = mixed_tasks()
    fit(Stage("source", MultiTask(fit.body(tasks), tasks, Head()), tasks, Training(epochs=1)))
    assert widths == {1, 3, 5}


@pytest.mark.parametrize("objective", ["adversarial", "certified"])
@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_stage_two_reaches_the_convex_optimum_of_the_robust_loss(objective, solver):
    target = {"objective": objective, "epochs": 300, "lam": 0.01}
    learner, model = learn(small(algorithm={"target": target, "solver": solver}))
    train, basis = learner.job.tasks.train, next(model[0].parameters()).double().numpy()
    w, b, sign = cp.Variable(3), cp.Variable(), 2 * train.y.numpy() - 1
    margin = cp.multiply(sign, train.x.numpy() @ basis.T @ w + b) - 0.02 * cp.norm1(basis.T @ w)
    loss = cp.sum(cp.logistic(-margin)) / len(sign) + 0.01 * (cp.sum_squares(w) + b**2)
    optimum = cp.Problem(cp.Minimize(loss)).solve()
    assert learner.ledger.fits["adapt/target"].objective == pytest.approx(optimum, abs=1e-3)


def test_the_sources_reveal_the_shared_subspace():
    data = {"dimension": 12, "sources": 12, "source_size": 100, "kind": "regression"}
    source = {"objective": "standard", "epochs": 25, "learning_rate": 0.05}
    learner, model = learn(small(data=data, algorithm={"source": source}))
    basis = next(model[0].parameters())
    torch.testing.assert_close(basis @ basis.T, torch.eye(3), atol=1e-5, rtol=0)
    assert torch.linalg.svdvals(basis @ learner.job.tasks.truth.basis.T).min() > 0.99


@pytest.mark.parametrize("objective", ["standard", "adversarial", "certified"])
@pytest.mark.parametrize("representation", ["mlp", "cnn", "resnet"])
def test_stage_two_leaves_weights_and_batch_norm_statistics_alone(representation, objective):
    stages = {stage: {"objective": objective, "epochs": 2} for stage in ("source", "target")}
    network = {"name": representation, "batch_norm": True, "features": 8}
    config = small(data=DIGITS, representation=network, algorithm=stages)
    learner, model = learn(config, "algorithm.target.lam=0", "threat.eps=0.002")
    before, after = learner.transferred.body.state_dict(), model[0].module.state_dict()
    assert any("running_mean" in name and value.any() for name, value in before.items())
    assert all(torch.equal(after[name], value) for name, value in before.items())
    assert model[1].weight.any()


def test_norm_limits_hold_after_training():
    network = {"name": "cnn", "norm_limit": 0.5}
    config = small(data=DIGITS, representation=network, head={"norm_limit": 0.1})
    _, model = learn(config, "algorithm.solver=gradient")
    layers = [m for m in model[0].modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    assert max(map(operator_norm, layers)) == pytest.approx(0.5, rel=1e-4)
    assert torch.cat([model[1].weight[0], model[1].bias]).norm().item() == pytest.approx(
        0.1, rel=1e-4
    )


def test_regression_labels_of_any_size_are_learned():
    x = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    task = Task("prices", x, 300_000 + 50_000 * x[:, 0], None)
    _, fit = fitter(loss="squared", representation="identity")
    model = MultiTask(fit.body([task]), [task], Head())
    fitted = fit(Stage("s", model, [task], Training("standard", epochs=100, learning_rate=0.05)))
    assert fitted.objective**0.5 < 1000


def test_balanced_class_weights_move_a_constant_fit_to_even_odds():
    task = Task("rare", torch.zeros(50, 6), (torch.arange(50) < 5).long(), ("no", "yes"))
    logits = {}
    for weight in ("none", "balanced"):
        _, fit = fitter(representation="identity")
        model = MultiTask(fit.body([task]), [task], Head())
        training = Training("standard", epochs=200, learning_rate=0.1, class_weight=weight)
        fit(Stage("s", model, [task], training))
        logits[weight] = model.task_model(0)[1].bias.item()
    assert logits == pytest.approx({"none": np.log(5 / 45), "balanced": 0}, abs=0.02)


def test_scratch_gets_the_same_architecture_and_objective_and_as_many_steps():
    job = prepare("quickstart")
    ours, theirs = job.config, job.baselines["scratch"].config

    def steps(training, rows):
        return training.epochs_for(rows) * -(-rows // training.batch_size)

    assert theirs.representation == ours.representation
    assert theirs.algorithm.target.objective == ours.algorithm.target.objective == "certified"
    assert steps(theirs.algorithm.target, 40) >= steps(ours.algorithm.source, 1200)


def test_the_quickstarts_target_is_new_in_both_images_and_split():
    tasks = prepare(
        "quickstart", ["data.sources=125", "data.held_out_share=0", "bounds=[]", "seed=3"]
    ).tasks
    images = [
        {row.numpy().tobytes() for row in t.x} for t in (tasks.sources[0], tasks.train, tasks.test)
    ]
    assert len(set.union(*images)) == sum(map(len, images)) == 1797
    splits = {frozenset(task.classes) for task in (*tasks.sources, tasks.train)}
    assert len(splits) == 126


def test_a_fit_has_its_own_random_stream():
    def body(**changes):
        return next(learn(small(**changes))[1][0].parameters())

    assert torch.equal(body(), body(algorithm={"target": {"epochs": 9}}, data={"train_size": 50}))
    assert not torch.equal(body(), body(seed=1))


def test_certified_training_of_the_default_network_has_defaults_of_its_own():
    def source(*overrides):
        config = {"data": "digits", "threat": {"name": "linf", "eps": 0.1}}
        return prepare(config, overrides).config.algorithm.source

    certified = "algorithm.source.objective=certified"
    assert source(certified).clean_weight == 0.5
    assert source(certified, "algorithm.source.clean_weight=0").clean_weight == 0
    assert source(certified, "representation=linear").clean_weight == source().clean_weight == 0
