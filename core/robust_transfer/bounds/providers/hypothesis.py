"""The second paper's inputs for h + Σ β_j f_j: its constants, and the complexity of its class.

A constant holds in advance where the threat has a domain. Elsewhere the largest value on the
training rows stands in for it, and is marked as an estimate.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from robust_transfer.bounds.anatomy import anatomy, hypothesis, training_heads, training_inputs
from robust_transfer.bounds.estimators.estimate import mean_of
from robust_transfer.bounds.estimators.geometry import (
    exact_ball,
    over_domain,
    some_rows,
    tensors_for,
)
from robust_transfer.bounds.estimators.heads import LossClass, two_layer_class
from robust_transfer.bounds.estimators.rademacher import head_complexity
from robust_transfer.bounds.loss_constants import Constant, loss_constant
from robust_transfer.bounds.provenance import derived, estimated, sampled_maximum, upper
from robust_transfer.bounds.providers.complexity import HEAD_DRAWS, at_all_rows
from robust_transfer.bounds.providers.risk import robust_losses
from robust_transfer.bounds.quantities import Provider, Quantities
from robust_transfer.contracts import Enclosed, Quantity, Scoring, Unavailable
from robust_transfer.evaluation import assess
from robust_transfer.nn import Box, enclose, is_affine, lipschitz_bound, unknown_layers
from robust_transfer.theory.conditions import require
from robust_transfer.theory.linear_complexity import robust_linear_complexity

_ATTACKED_ROWS, _CLASS_ROWS = 512, 128
_ROUNDING = 1 + 1e-5


def fact(known: Quantities, name: str) -> float:
    value = known.evidence.outline.facts.get(name)
    if not isinstance(value, int | float):
        raise Unavailable(f"the algorithm has recorded no {name}")
    return float(value)


@torch.no_grad()
def longest_on_rows(known: Quantities, module: nn.Module) -> float:
    """The longest output at the training rows, and where that is cheap, anywhere in their sets."""
    evidence, threat = known.evidence, known.evidence.outline.setup.threat
    if not is_affine(module):
        return float(module(known.shared(training_inputs)).flatten(1).norm(dim=1).max())
    reach, longest = lipschitz_bound(module) * known.get("threat/radius").value, 0.0
    for rows in torch.arange(len(evidence.train)).split(evidence.plan.batch_size):
        x = tensors_for(evidence.model, evidence.train.select(rows))[0]
        lengths = module(x).flatten(1).norm(dim=1) + reach
        if isinstance(threat, Enclosed) and not unknown_layers(module):
            box = enclose(module, Box.around(x, threat))
            lengths = lengths.minimum((box.centre.abs() + box.radius).flatten(1).norm(dim=1))
        longest = max(longest, float(lengths.max()))
    return longest


def _longest(known: Quantities, module: nn.Module) -> Quantity:
    sizes = over_domain(module, known.evidence.outline.setup.threat, known.shared(training_inputs))
    if sizes is not None:
        return upper(_ROUNDING * float(sizes.double().norm()), "over the threat's whole domain")
    note = "the largest on the training rows; threat.domain would fix it in advance"
    return sampled_maximum(longest_on_rows(known, module), "train", note)


def _kernel_bound(known: Quantities) -> Quantity:
    """κ bounds ‖(φ(x), 1)‖², as the bias is a weight on a constant feature."""
    if "kernel_bound" in known.evidence.outline.facts:
        return upper(fact(known, "kernel_bound"), "the kernel's own bound, and 1 for the bias")
    longest = _longest(known, known.shared(hypothesis).features)
    return derived(longest.value**2 + 1, longest, note=longest.note)


def _feature_norm(known: Quantities) -> Quantity:
    kappa = known.get("hypothesis/kernel_bound")
    return derived(math.sqrt(kappa.value), kappa)


def _largest_auxiliary(known: Quantities) -> Quantity:
    sizes = [_longest(known, function) for function in known.shared(hypothesis).functions]
    return max(sizes, key=lambda size: size.value, default=Quantity(0.0, "exact"))


def _auxiliary_reach(known: Quantities) -> Quantity:
    auxiliary = known.shared(hypothesis).auxiliary
    return Quantity(0.0, "exact") if auxiliary is None else _longest(known, auxiliary)


def _auxiliary_risk(known: Quantities) -> Quantity:
    evidence, auxiliary = known.evidence, known.shared(hypothesis).auxiliary
    rows = some_rows(evidence.train, _ATTACKED_ROWS, evidence.generator("auxiliary rows"))
    if auxiliary is None:
        scoring = Scoring(rows.kind, evidence.outline.setup.loss)
        losses = scoring.losses(torch.zeros(len(rows), 1), rows.y)
    else:
        plan = replace(evidence.plan, certifiers=(), seek_errors=False)
        losses = robust_losses(assess(auxiliary, rows, plan))
    note = "the attacked loss at h = 0 on training rows, which a fixed β has not seen"
    return estimated(mean_of(losses).at_least(0.0), "train", note)


def _suboptimality(known: Quantities) -> Quantity:
    if known.evidence.outline.facts.get("suboptimality") is None:
        return Quantity(0.0, "assumed", optimistic=True, note="gradient steps prove no optimum")
    gap = max(fact(known, "suboptimality"), 0.0)
    return Quantity(gap, "upper_bound", rows="train", note="the solver's duality gap")


def _objective_at_zero(known: Quantities) -> Quantity:
    gap, loss = known.get("hypothesis/suboptimality"), fact(known, "auxiliary_loss")
    note = "the training loss at h = 0, plus the solver's duality gap"
    return derived(loss + gap.value, Quantity(loss, "exact", rows="train"), gap, note=note)


def _lam(known: Quantities) -> Quantity:
    """The λ for which the penalty is as strongly convex as λ ‖h‖²."""
    modulus = known.evidence.outline.setup.regularizer.strong_convexity
    return Quantity(fact(known, "lam") * modulus / 2, "exact")


def _radius(known: Quantities) -> Quantity:
    """A norm that h stays within on every sample: the limit, or Lemma A.3 at the worst loss."""
    outline, options = known.evidence.outline, []
    if outline.setup.head.norm_limit is not None:
        options.append(upper(_ROUNDING * outline.setup.head.norm_limit, "head.norm_limit"))
    lam = known.get("hypothesis/lam").value
    if lam > 0 and (outline.facts.get("lam_chosen_by") == "fixed" or not options):
        worst = loss_constant(known, "bound", lambda: known.get("auxiliary/reach"))
        note = "√(the largest loss at h = 0 / lam)"
        options.append(derived(math.sqrt(worst.value / lam), worst, note=note))
    require(bool(options), "a penalty or a limit on the norm of h")
    radius = min(options, key=lambda option: (option.optimistic, option.value))
    require(known.get("hypothesis/norm").value <= radius.value, "h within the radius of its class")
    return radius


def _loss_constant(name: Constant, known: Quantities) -> Quantity:
    def outputs() -> Quantity:
        names = ("hypothesis/radius", "hypothesis/feature_norm", "auxiliary/reach")
        (radius, features, auxiliary), top = map(known.get, names), known.shared(hypothesis).top
        gain = 1.0 if top is None else float(top.norm())
        value = gain * radius.value * features.value + auxiliary.value
        return derived(value, radius, features, auxiliary)

    return loss_constant(known, name, outputs)


def _weight_lipschitz(known: Quantities) -> Quantity:
    slope, features = known.get("hypothesis/loss_lipschitz"), known.get("hypothesis/feature_norm")
    return derived(slope.value * features.value, slope, features, note="of the loss in the weights")


def _class_complexity(known: Quantities) -> Quantity:
    """The expected complexity of the robust losses of all h within the radius.

    Each robust loss is L-Lipschitz in the k weights, whatever the threat and the auxiliary models
    are, so Maurer's vector contraction gives √2 L W √(k / n). Under a whole ball an affine model's
    attack costs every row the same, and the closed form for linear models applies.
    """
    evidence, parts = known.evidence, known.shared(anatomy)
    lipschitz, radius = known.get("hypothesis/weight_lipschitz"), known.get("hypothesis/radius")
    rows = len(evidence.train)
    value = lipschitz.value * radius.value * math.sqrt(2 * len(parts.head) / rows)
    if parts.affine and exact_ball(evidence.outline.setup.threat, known.shared(training_inputs)):
        margins = robust_linear_complexity(
            weight_radius=radius.value,
            input_rms_norm=known.get("hypothesis/feature_norm").value,
            samples=rows,
            dimension=1,
            radius=lipschitz_bound(parts.body) * known.get("threat/radius").value,
            order=2,
            centre_dual_norm=radius.value,
        )
        value = min(value, known.get("hypothesis/loss_lipschitz").value * margins.total)
    return derived(value, lipschitz, radius, note="of the whole ball of hypotheses")


def _local_complexity(known: Quantities) -> Quantity:
    """Of the class in Theorems A.5 and A.6: risk at most La, and ‖h‖² at most La / λ."""
    evidence, parts = known.evidence, known.shared(hypothesis)
    generator, start = evidence.generator("hypothesis signs"), parts.weights.flatten()
    members: LossClass
    if parts.top is None:
        members, draws = known.shared(training_heads), HEAD_DRAWS
    else:
        members, draws = (
            two_layer_class(
                body=parts.features,
                top=parts.top,
                task=some_rows(evidence.train, _CLASS_ROWS, generator),
                threat=evidence.outline.setup.threat,
                loss=evidence.outline.setup.loss,
                generator=generator,
                auxiliary=parts.auxiliary,
                aim=parts.weights,
            ),
            1,
        )
    risks: Tensor = members.losses(torch.stack([0 * start, start])).mean(dim=1).detach()
    limit = math.sqrt(float(risks[0]) / known.get("hypothesis/lam").value)
    found = head_complexity(
        members,
        norm_limit=limit,
        generator=generator,
        risk_level=_ROUNDING * float(risks[0]),
        start=start if risks[1] <= risks[0] and start.norm() <= limit else 0 * start,
        draws=draws * evidence.effort.sign_draws,
        steps=60 if parts.top is None else 20,
    )
    return at_all_rows(found, len(members.y), len(evidence.train), "target")


def _comparator_penalty(known: Quantities) -> Quantity:
    limit = known.evidence.outline.setup.head.norm_limit
    return Quantity((limit or 1.0) ** 2, "exact", note="τ: head.norm_limit², or else 1")


def _norm(known: Quantities) -> Quantity:
    norm, facts = float(known.shared(hypothesis).weights.norm()), known.evidence.outline.facts
    counted = known.evidence.outline.setup.head.free_bias or "hypothesis_norm" not in facts
    if not counted and not math.isclose(norm, facts["hypothesis_norm"], rel_tol=0.01, abs_tol=1e-3):
        raise Unavailable("the penalty is not on the weights of the model's own features")
    return Quantity(norm, "exact", rows="train")


_CONSTANTS: tuple[Constant, ...] = ("bound", "lipschitz", "smoothness")
PROVIDERS: dict[str, Provider] = {
    "auxiliary/risk": _auxiliary_risk,
    "auxiliary/reach": _auxiliary_reach,
    "auxiliary/largest": _largest_auxiliary,
    "auxiliary/mixing_penalty": lambda known: Quantity(
        sum(b * b for b in known.shared(hypothesis).beta) / 2, "exact", note="‖β‖² / 2"
    ),
    "hypothesis/kernel_bound": _kernel_bound,
    "hypothesis/feature_norm": _feature_norm,
    "hypothesis/lam": _lam,
    "hypothesis/norm": _norm,
    "hypothesis/radius": _radius,
    "hypothesis/suboptimality": _suboptimality,
    "hypothesis/objective_at_zero": _objective_at_zero,
    "hypothesis/weight_lipschitz": _weight_lipschitz,
    "hypothesis/class_complexity": _class_complexity,
    "hypothesis/local_complexity": _local_complexity,
    "hypothesis/comparator_penalty": _comparator_penalty,
    **{f"hypothesis/loss_{name}": partial(_loss_constant, name) for name in _CONSTANTS},
}
