"""What the A-RERM bounds read: the constants of h + Σ β_j f_j, and the complexity of its class.

A constant holds in advance where the threat has a domain. Elsewhere the largest value on the
training rows stands in for it, and is marked as an estimate.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from robust_transfer.contracts import Enclosed, ModelParts, Quantity, RunView, Scoring, Unavailable
from robust_transfer.nn import Box, enclose, is_affine, lipschitz_bound, unknown_layers
from robust_transfer.solvers.affine import exact_ball
from robust_transfer.solvers.declarations import confirmed_convexity
from robust_transfer.theory.conditions import require
from robust_transfer.theory.estimate import mean_of
from robust_transfer.theory.linear_complexity import robust_linear_complexity
from robust_transfer_plugins.quantities.anatomy import (
    BATCH_ROWS,
    HEAD_DRAWS,
    anatomy,
    heads_on,
    made_up_inputs,
    mixture,
    training_inputs,
)
from robust_transfer_plugins.quantities.estimators.geometry import (
    over_domain,
    some_rows,
)
from robust_transfer_plugins.quantities.estimators.heads import LossClass, two_layer_class
from robust_transfer_plugins.quantities.estimators.rademacher import head_complexity
from robust_transfer_plugins.quantities.loss_constants import Constant, loss_constant
from robust_transfer_plugins.quantities.provenance import (
    derived,
    estimated,
    floor_on_all_rows,
    sampled_maximum,
    upper,
)
from robust_transfer_plugins.quantities.table import Provider, Table

_ATTACKED_ROWS, _CLASS_ROWS = 512, 256
_ROUNDING = 1 + 1e-5


def hypothesis(run: RunView) -> ModelParts:
    if "hypothesis" not in run.outline.facts:
        raise Unavailable("the algorithm records no hypothesis that it adds to auxiliary models")
    if run.outline.kind == "multiclass":
        raise Unavailable("the model has more than one output")
    return run.model_parts


def fact(run: RunView, name: str) -> float:
    value = run.outline.facts.get(name)
    if not isinstance(value, int | float):
        raise Unavailable(f"the algorithm has recorded no {name}")
    return float(value)


@torch.no_grad()
def longest_on_rows(run: RunView, module: nn.Module) -> float:
    """The longest output at the training rows, and where that is cheap, anywhere in their sets."""
    threat = run.outline.setup.threat
    if not is_affine(module):
        return float(module(run.shared(training_inputs)).flatten(1).norm(dim=1).max())
    reach, longest = lipschitz_bound(module) * run.get("threat/radius").value, 0.0
    for rows in torch.arange(len(run.train)).split(BATCH_ROWS):
        x = run.tensors(run.train.select(rows))[0]
        lengths = module(x).flatten(1).norm(dim=1) + reach
        if isinstance(threat, Enclosed) and not unknown_layers(module):
            box = enclose(module, Box.around(x, threat))
            lengths = lengths.minimum((box.centre.abs() + box.radius).flatten(1).norm(dim=1))
        longest = max(longest, float(lengths.max()))
    return longest


def _longest(run: RunView, module: nn.Module) -> Quantity:
    sizes = over_domain(module, run.outline.setup.threat, made_up_inputs(run))
    if sizes is not None:
        return upper(_ROUNDING * float(sizes.double().norm()), "over the threat's whole domain")
    note = "the largest on the training rows; threat.domain would fix it in advance"
    return sampled_maximum(longest_on_rows(run, module), "train", note)


def _kernel_bound(run: RunView) -> Quantity:
    """κ bounds ‖(φ(x), 1)‖², as the bias is a weight on a constant feature."""
    if "kernel_bound" in run.outline.facts:
        return upper(fact(run, "kernel_bound"), "the kernel's own bound, and 1 for the bias")
    longest = _longest(run, run.shared(hypothesis).features)
    return derived(longest.value**2 + 1, longest, note=longest.note)


def _feature_norm(run: RunView) -> Quantity:
    kappa = run.get("hypothesis/kernel_bound")
    return derived(math.sqrt(kappa.value), kappa)


def _largest_auxiliary(run: RunView) -> Quantity:
    functions = run.source_parts.auxiliary if run.shared(hypothesis).beta else ()
    sizes = [_longest(run, function) for function in functions]
    return max(sizes, key=lambda size: size.value, default=Quantity(0.0, "exact"))


def _auxiliary_reach(run: RunView) -> Quantity:
    auxiliary = run.shared(mixture)
    return Quantity(0.0, "exact") if auxiliary is None else _longest(run, auxiliary)


def _auxiliary_risk(run: RunView) -> Quantity:
    auxiliary = run.shared(mixture)
    rows = some_rows(run.train, _ATTACKED_ROWS, run.generator("auxiliary rows"))
    if auxiliary is None:
        scoring = Scoring(rows.kind, run.outline.setup.loss)
        losses = scoring.losses(torch.zeros(len(rows), 1), rows.y)
    else:
        losses = run.attacked_losses(auxiliary, rows)
    note = "the attacked loss at h = 0 on training rows, which a fixed β has not seen"
    return estimated(mean_of(losses).at_least(0.0), "train", note)


def _suboptimality(run: RunView) -> Quantity:
    if (gap := run.model_parts.suboptimality) is None:
        return Quantity(0.0, "assumed", optimistic=True, note="gradient steps prove no optimum")
    return Quantity(max(gap, 0.0), "upper_bound", rows="train", note="the solver's duality gap")


def _objective_at_zero(run: RunView) -> Quantity:
    gap, loss = run.get("hypothesis/suboptimality"), fact(run, "auxiliary_loss")
    note = "the training loss at h = 0, plus the solver's duality gap"
    return derived(loss + gap.value, Quantity(loss, "exact", rows="train"), gap, note=note)


def _lam(run: RunView) -> Quantity:
    """The λ for which the penalty is as strongly convex as λ ‖h‖²."""
    modulus = confirmed_convexity(run.outline.setup.regularizer)
    return Quantity(fact(run, "lam") * modulus / 2, "exact")


def _radius(run: RunView) -> Quantity:
    """A norm that h stays within on every sample: the limit, or Lemma A.3 at the worst loss."""
    outline, options = run.outline, []
    if outline.setup.head.norm_limit is not None:
        options.append(upper(_ROUNDING * outline.setup.head.norm_limit, "head.norm_limit"))
    lam = run.get("hypothesis/lam").value
    if lam > 0 and (outline.facts.get("lam_chosen_by") == "fixed" or not options):
        worst = loss_constant(run, "bound", lambda: run.get("auxiliary/reach"))
        note = "√(the largest loss at h = 0 / lam)"
        options.append(derived(math.sqrt(worst.value / lam), worst, note=note))
    require(bool(options), "a penalty or a limit on the norm of h")
    radius = min(options, key=lambda option: (option.optimistic, option.value))
    require(run.get("hypothesis/norm").value <= radius.value, "h within the radius of its class")
    return radius


def _loss_constant(name: Constant, run: RunView) -> Quantity:
    def outputs() -> Quantity:
        names = ("hypothesis/radius", "hypothesis/feature_norm", "auxiliary/reach")
        (radius, features, auxiliary), top = map(run.get, names), run.shared(hypothesis).top
        gain = 1.0 if top is None else float(top.norm())
        value = gain * radius.value * features.value + auxiliary.value
        return derived(value, radius, features, auxiliary)

    return loss_constant(run, name, outputs)


def _weight_lipschitz(run: RunView) -> Quantity:
    slope, features = run.get("hypothesis/loss_lipschitz"), run.get("hypothesis/feature_norm")
    return derived(slope.value * features.value, slope, features, note="of the loss in the weights")


def _class_complexity(run: RunView) -> Quantity:
    """The expected complexity of the robust losses of all h within the radius.

    Each robust loss is L-Lipschitz in the k weights, whatever the threat and the auxiliary models
    are, so Maurer's vector contraction gives √2 L W √(k / n). Under a whole ball an affine model's
    attack costs every row the same, and the closed form for linear models applies.
    """
    parts = run.shared(anatomy)
    lipschitz, radius = run.get("hypothesis/weight_lipschitz"), run.get("hypothesis/radius")
    rows = len(run.train)
    value = lipschitz.value * radius.value * math.sqrt(2 * len(parts.head) / rows)
    if parts.affine and exact_ball(run.outline.setup.threat, made_up_inputs(run)):
        margins = robust_linear_complexity(
            weight_radius=radius.value,
            input_rms_norm=run.get("hypothesis/feature_norm").value,
            samples=rows,
            dimension=1,
            radius=lipschitz_bound(parts.body) * run.get("threat/radius").value,
            order=2,
            centre_dual_norm=radius.value,
        )
        value = min(value, run.get("hypothesis/loss_lipschitz").value * margins.total)
    return derived(value, lipschitz, radius, note="of the whole ball of hypotheses")


def _fitted_complexity(local: bool, run: RunView) -> Quantity:
    """Of the h with ‖h‖² at most La / λ, as in Theorems A.5 and A.6, with β held fixed.

    The `local` class, from the proof of Theorem 3.1, also keeps the training risk at most La.
    """
    parts = run.shared(hypothesis)
    generator, start = run.generator("hypothesis signs"), parts.weights.flatten()
    members: LossClass
    if parts.top is None:
        members, draws = heads_on(run, run.shared(anatomy), run.train), HEAD_DRAWS
    else:
        members, draws = (
            two_layer_class(
                body=parts.features,
                top=parts.top[0],
                task=some_rows(run.train, _CLASS_ROWS, generator),
                threat=run.outline.setup.threat,
                loss=run.outline.setup.loss,
                generator=generator,
                auxiliary=run.shared(mixture),
                aim=parts.weights,
            ),
            1,
        )
    risks: Tensor = members.losses(torch.stack([0 * start, start])).mean(dim=1).detach()
    limit = math.sqrt(float(risks[0]) / run.get("hypothesis/lam").value)
    inside = local and risks[1] <= risks[0] and start.norm() <= limit
    found = head_complexity(
        members,
        norm_limit=limit,
        generator=generator,
        risk_level=_ROUNDING * float(risks[0]) if local else math.inf,
        start=start if inside else 0 * start,
        draws=draws * run.effort.sign_draws,
        steps=60 if parts.top is None else 20,
    )
    return floor_on_all_rows(found, len(members.y), len(run.train), "train")


def _comparator_penalty(run: RunView) -> Quantity:
    limit = run.outline.setup.head.norm_limit
    return Quantity((limit or 1.0) ** 2, "exact", note="τ: head.norm_limit², or else 1")


def _norm(run: RunView) -> Quantity:
    norm, facts = float(run.shared(hypothesis).weights.norm()), run.outline.facts
    counted = run.outline.setup.head.free_bias or "hypothesis_norm" not in facts
    if not counted and not math.isclose(norm, facts["hypothesis_norm"], rel_tol=0.01, abs_tol=1e-3):
        raise Unavailable("the penalty is not on the weights of the model's own features")
    return Quantity(norm, "exact", rows="train")


def _convex_distance(power: int, run: RunView) -> Quantity:
    lipschitz, lam = run.get("hypothesis/weight_lipschitz"), run.get("hypothesis/lam").value
    distance = lipschitz.value / (lam * len(run.train)) if lam else math.inf
    return derived(distance**power, lipschitz, note="from L / (lam n), between exact minimisers")


def _optimization(run: RunView) -> Quantity:
    gap, lam = run.get("hypothesis/suboptimality"), run.get("hypothesis/lam").value
    distance = math.sqrt(gap.value / lam) if lam else math.inf
    return derived(distance, gap, note="how far the weights can be from the exact minimiser")


_CONSTANTS: tuple[Constant, ...] = ("bound", "lipschitz", "smoothness")
_PROVIDERS: dict[str, Provider] = {
    "auxiliary/risk": _auxiliary_risk,
    "auxiliary/reach": _auxiliary_reach,
    "auxiliary/largest": _largest_auxiliary,
    "auxiliary/mixing_penalty": lambda run: Quantity(
        sum(b * b for b in run.shared(hypothesis).beta) / 2, "exact", note="‖β‖² / 2"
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
    "hypothesis/robust_complexity": partial(_fitted_complexity, False),
    "hypothesis/local_complexity": partial(_fitted_complexity, True),
    "hypothesis/comparator_penalty": _comparator_penalty,
    "stability/convex_distance": lambda run: _convex_distance(1, run),
    "stability/convex_squared_distance": lambda run: _convex_distance(2, run),
    "stability/optimization": _optimization,
    **{f"hypothesis/loss_{name}": partial(_loss_constant, name) for name in _CONSTANTS},
}


class HypothesisConstants(Table):
    """The second paper's constants for h + Σ β_j f_j, and the complexity of its class."""

    providers = _PROVIDERS


QUANTITIES = dict.fromkeys(_PROVIDERS, HypothesisConstants)
