"""A penalty on the target's head that favours the directions in which the source heads lie.

The plain penalty ‖w‖² is a Gaussian prior with the identity as its covariance. This one is
wᵀ Σ⁻¹ w, where Σ mixes the source heads' second moment with the identity. It is the plain penalty
on a head over the features Σ^½ · (h(x), 1), so every solver applies as it is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robust_transfer.nn import Frozen
from robust_transfer.nn.affine import linear_layer
from robust_transfer.nn.parts import linear_weights

_FOLDS = 5
_IDENTITY_SHARES = (1.0, 0.7, 0.3, 0.1, 0.03, 0.01, 0.003)


def prior_root(heads: Sequence[Tensor]) -> Tensor:
    """Σ^½, for two or more heads of shape (outputs, features + 1).

    The mix is the one under which held-out source heads are likeliest, so few or unrelated sources
    give the identity. Σ is scaled so that such a head costs what it does under the plain penalty.
    """
    # A shift common to all of a task's classes changes nothing. Every task counts the same.
    centred = [head - head.mean(dim=0) if len(head) > 1 else head for head in heads]
    units = [head.double() / head.norm().clamp_min(1e-12) for head in centred]
    identity = units[0].new_tensor(_IDENTITY_SHARES)[:, None]
    costs, volumes = identity.new_zeros(2, len(identity))
    folds = min(_FOLDS, len(units))
    for fold in range(folds):
        values, vectors = _spectrum([u for task, u in enumerate(units) if task % folds != fold])
        variances = identity + (1 - identity) * values
        energy = (torch.cat(units[fold::folds]) @ vectors).square().sum(dim=0)
        costs += (energy / variances).sum(dim=1) / len(units)
        volumes += variances.log().mean(dim=1) / folds
    best = int((costs.log() + volumes).argmin())
    values, vectors = _spectrum(units)
    variances = costs[best] * (identity[best] + (1 - identity[best]) * values)
    root: Tensor = vectors * variances.sqrt() @ vectors.T
    return root


def _spectrum(units: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The eigenvalues, with a mean of 1, and the eigenvectors of the heads' second moment."""
    rows = torch.cat(list(units))
    values, vectors = torch.linalg.eigh(rows.T @ rows * rows.shape[1] / len(units))
    return values.clamp_min(0), vectors


def with_prior(body: nn.Module, root: Tensor) -> nn.Module:
    return nn.Sequential(body, linear_layer(root[:, :-1], root[:, -1]))


def without_prior(body: nn.Module, root: Tensor, head: nn.Module) -> nn.Module:
    """The function `head ∘ with_prior(body, root)`, as one linear layer on the body."""
    weights = linear_weights(head).to(root)
    merged = weights[:, :-1] @ root
    layer = linear_layer(merged[:, :-1], merged[:, -1] + weights[:, -1])
    return nn.Sequential(Frozen(body), layer.requires_grad_())
