"""A model of hypothesis transfer taken apart: h + Σ β_j f_j, in the penalty's coordinates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robust_transfer.bounds.evidence import Evidence
from robust_transfer.contracts import Unavailable
from robust_transfer.nn import Normalize, Sum, chain, is_affine
from robust_transfer.nn.affine import affine_matrix, linear_layer
from robust_transfer.nn.kernels import GaussianKernel

# The kernel matrix's directions that A-RERM and PSAT keep.
_CUTOFF = 1e-6


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """h(x) = weights @ (features(x), 1), or top @ relu of that."""

    features: nn.Module
    weights: Tensor
    """(1 or width, k + 1). The penalty is on their norm."""
    top: Tensor | None
    functions: tuple[nn.Module, ...]
    beta: tuple[float, ...]
    auxiliary: nn.Module | None
    """Σ β_j f_j."""


def hypothesis_of(model: nn.Module, evidence: Evidence) -> Hypothesis:
    facts = evidence.outline.facts
    if "hypothesis" not in facts or not hasattr(evidence.transferred, "functions"):
        raise Unavailable("the algorithm does not add a hypothesis to auxiliary models")
    if evidence.train.outputs != 1:
        raise Unavailable("the model has more than one output")
    like, (*trunk, last) = next(model.parameters()), chain(model)
    functions = tuple(function.to(like).eval() for function in evidence.transferred.functions)
    beta = tuple(last.weights[1:].tolist() if isinstance(last, Sum) else facts.get("beta", ()))
    auxiliary = _mixed(functions, beta).to(like) if functions else None
    if facts.get("biased") and not isinstance(last, Sum):
        assert auxiliary is not None
        weights = _matrix(last) - _centre(functions, beta, evidence.train.shape).to(like)
        return Hypothesis(nn.Sequential(*trunk), weights, None, functions, beta, auxiliary)
    h, trunk = (last.branches[0], trunk) if isinstance(last, Sum) else (model, [])
    first, *rest = h.children()
    features: nn.Module = nn.Sequential(*trunk, first)
    top = None
    if facts["hypothesis"] == "two_layer":
        *rest, _, frozen = rest
        top = _matrix(chain(frozen)[0])[0, :-1]
    weights = _matrix(rest[-1])
    if isinstance(scaling := rest[0], Normalize):  # in training, for the optimiser's sake alone
        slopes = weights[:, :-1] / scaling.deviation
        weights = torch.cat([slopes, weights[:, -1:] - slopes @ scaling.mean[:, None]], dim=1)
    elif facts["hypothesis"] == "kernel":
        features, weights = _in_rkhs(nn.Sequential(*trunk, first), weights, facts)
    return Hypothesis(features, weights, top, functions, beta, auxiliary)


def _mixed(functions: tuple[nn.Module, ...], beta: tuple[float, ...]) -> nn.Module:
    total = Sum(*functions)
    total.weights.data = torch.tensor(beta)
    return total.eval()


def _matrix(layer: nn.Module) -> Tensor:
    if type(layer) is not nn.Linear:
        raise Unavailable("the hypothesis does not end in a linear layer")
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return torch.cat([layer.weight, bias[:, None]], dim=1).detach()


def _centre(
    functions: tuple[nn.Module, ...], beta: tuple[float, ...], shape: tuple[int, ...]
) -> Tensor:
    """The weights u that biased regularisation pulls towards."""
    if all(map(is_affine, functions)):
        return affine_matrix([_mixed(functions, beta).cpu()], shape)
    return beta[0] * _matrix(chain(functions[0])[-1])


@torch.no_grad()
def _in_rkhs(
    values: nn.Sequential, coefficients: Tensor, facts: Mapping[str, Any]
) -> tuple[nn.Module, Tensor]:
    """From kernel values and their coefficients to features in which ‖w‖ is the RKHS norm."""
    if "kernel" not in facts:
        raise Unavailable("the kernel's settings are recorded only when training ends")
    kernel, count = facts["kernel"], coefficients.shape[1] - 1
    if kernel["approximation"] == "random":
        terms = count / 2 if kernel["name"] == "gaussian" else count
        mixing = torch.eye(count, dtype=torch.float64) / math.sqrt(terms)
    else:
        *_, before, last = chain(values)
        if isinstance(last, GaussianKernel):
            centres = last.centres.double()
            gram = (-torch.cdist(centres, centres).square() / (2 * last.bandwidth**2)).exp()
        else:
            centres = _matrix(before)[:, :-1].double() * kernel["bandwidth"]
            gram = (centres @ centres.T + kernel["offset"]) ** kernel["degree"]
        sizes, vectors = torch.linalg.eigh(gram.cpu())
        kept = sizes > _CUTOFF * sizes[-1]
        mixing = (vectors[:, kept] / sizes[kept].sqrt()).T
    # The rows of `mixing` are orthogonal, so this undoes coefficients = w @ mixing.
    slopes = coefficients[:, :-1].double().cpu() @ mixing.T / mixing.square().sum(dim=1)
    weights = torch.cat([slopes.to(coefficients), coefficients[:, -1:]], dim=1)
    return nn.Sequential(values, linear_layer(mixing).to(coefficients)), weights
