"""Splitting a model h + Σ β_j f_j into the features and penalised weights that bounds read."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.contracts import ModelParts, SourceParts
from robust_transfer.nn import Normalize, Sum, chain, is_affine
from robust_transfer.nn.affine import affine_matrix, linear_layer
from robust_transfer.nn.kernels import GaussianKernel
from robust_transfer.nn.parts import linear_weights
from robust_transfer_plugins.algorithms.transfer.kernels import inverse_root
from robust_transfer_plugins.algorithms.transfer.sources import Transferred, features_of


def auxiliary_parts(transferred: Transferred, biased: bool = False) -> SourceParts:
    """Under biased regularisation, h shares the features of a nonlinear auxiliary model."""
    if any(model.head is None for model in transferred.models):
        return SourceParts()
    functions = transferred.functions
    if biased and not all(map(is_affine, functions)):
        return SourceParts(features_of(transferred.models[0]), auxiliary=functions)
    return SourceParts(transferred.source_body, auxiliary=functions)


def hypothesis_parts(
    transferred: Transferred, model: nn.Module, facts: Mapping[str, Any]
) -> ModelParts:
    """Undo what `Predictor.model` does, or what the gradient solver does while it trains."""
    *trunk, last = chain(model)
    if facts["biased"] and not isinstance(last, Sum):
        beta = tuple(facts["beta"])
        centre = _centre(transferred.functions, beta, facts["input_shape"]).to(linear_weights(last))
        return ModelParts(nn.Sequential(*trunk), linear_weights(last) - centre, beta, centre)
    h, beta = model, ()
    if isinstance(last, Sum):
        h, beta = last.branches[0], tuple(last.weights[1:].tolist())
    first, *rest = h.children()
    features, top = nn.Sequential(*(trunk if beta else ()), first), None
    if facts["hypothesis"] == "two_layer":
        *rest, _, frozen = rest
        top = linear_weights(chain(frozen)[0])[:, :-1]
    weights = linear_weights(rest[-1])
    if isinstance(scaling := rest[0], Normalize):  # in training, for the optimiser's sake alone
        slopes = weights[:, :-1] / scaling.deviation
        weights = torch.cat([slopes, weights[:, -1:] - slopes @ scaling.mean[:, None]], dim=1)
    elif facts["hypothesis"] == "kernel":
        features, weights = _in_rkhs(features, weights, facts["kernel"])
    return ModelParts(features, weights, beta, top=top)


def _centre(functions: tuple[nn.Module, ...], beta: tuple[float, ...], shape: list[int]) -> Tensor:
    """The weights u that biased regularisation pulls towards."""
    if not all(map(is_affine, functions)):
        return beta[0] * linear_weights(chain(functions[0])[-1])
    each = [b * affine_matrix([f], shape) for b, f in zip(beta, functions, strict=True)]
    return torch.stack(each).sum(dim=0)


@torch.no_grad()
def _in_rkhs(
    values: nn.Sequential, coefficients: Tensor, kernel: Mapping[str, Any]
) -> tuple[nn.Sequential, Tensor]:
    """From kernel values and their coefficients to features in which ‖w‖ is the RKHS norm."""
    count, (*_, before, last) = coefficients.shape[1] - 1, chain(values)
    if kernel["approximation"] == "random":
        terms = count / 2 if kernel["name"] == "gaussian" else count
        mixing = torch.eye(count, dtype=torch.float64) / math.sqrt(terms)
    elif isinstance(last, GaussianKernel):
        distances = torch.cdist(last.centres.double(), last.centres.double())
        mixing = inverse_root((-distances.square() / (2 * last.bandwidth**2)).exp())
    else:
        centres = linear_weights(before)[:, :-1].double() * kernel["bandwidth"]
        mixing = inverse_root((centres @ centres.T + kernel["offset"]) ** kernel["degree"])
    # The rows of `mixing` are orthogonal, so this undoes coefficients = w @ mixing.
    slopes = coefficients[:, :-1].double() @ mixing.T / mixing.square().sum(dim=1)
    weights = torch.cat([slopes.to(coefficients), coefficients[:, -1:]], dim=1)
    return nn.Sequential(values, linear_layer(mixing).to(coefficients)), weights
