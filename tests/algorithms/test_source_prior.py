import cvxpy as cp
import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from robust_transfer.nn.parts import linear_weights, multitask_parts
from robust_transfer_plugins.algorithms.heads.prior import prior_root
from small import learn, small


def test_the_prior_finds_a_shared_subspace_and_nothing_in_unrelated_heads():
    generator = torch.Generator().manual_seed(0)
    heads = torch.randn(40, 1, 30, generator=generator)
    assert torch.allclose(prior_root(list(heads)), torch.eye(30).double(), atol=1e-6)
    heads[..., 3:] *= 0.01
    root = prior_root(list(heads[:30]))
    variances, new = root.square().sum(dim=0), normalize(heads[30:, 0].double())
    assert variances[:3].min() > 100 * variances[3:].max()
    assert 0.5 < (new @ root.inverse()).square().sum() / new.square().sum() < 2


def test_the_head_minimises_the_robust_loss_under_the_priors_penalty():
    algorithm = {"source_prior": True, "target": {"objective": "certified", "lam": 0.01}}
    config = small(
        data={"name": "synthetic", "sources": 12},
        representation={"name": "linear", "features": 6},
        threat={"name": "linf", "eps": 0.02},
        algorithm={"name": "mtrl", "source": {"epochs": 30, "learning_rate": 0.05}, **algorithm},
    )
    learner, model = learn(config)
    train, root = learner.job.tasks.train, prior_root(multitask_parts(learner.transferred).heads)
    with torch.no_grad():
        size = train.x.shape[1]
        basis = (model[0](torch.eye(size)) - model[0](torch.zeros(1, size))).double().numpy()
        features = np.c_[model[0](train.x).numpy(), np.ones(len(train))]
    w, b, sign = cp.Variable(7), cp.Variable(), 2 * train.y.numpy() - 1
    margin = cp.multiply(sign, features @ w + b) - 0.02 * cp.norm1(basis @ w[:6])
    penalty = cp.sum_squares(np.linalg.inv(root.numpy()) @ w) + b**2
    cp.Problem(cp.Minimize(cp.sum(cp.logistic(-margin)) / len(sign) + 0.01 * penalty)).solve()
    expected = w.value + np.eye(7)[-1] * b.value
    assert linear_weights(model[-1])[0].numpy() == pytest.approx(expected, abs=5e-3)
    assert np.linalg.cond(root.numpy()) > 1.5
