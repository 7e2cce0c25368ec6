"""Any attack of Foolbox as a plugin. It needs the `foolbox` extra."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor

from robust_transfer import AttackProblem, InputError
from robust_transfer.contracts import AttackSetting, Threat, WholeBall
from robust_transfer.errors import choices, require
from robust_transfer_plugins.attacks.logits import Logits
from robust_transfer_plugins.attacks.region import norm_of
from robust_transfer_plugins.threats.features import domain_box

_LABELS = {math.inf: "Linf", 2.0: "L2", 1.0: "L1"}


@dataclass(frozen=True)
class Foolbox:
    """Run an attack from Foolbox, and project what it finds onto the threat's set."""

    attack: Any = None
    """A name in `foolbox.attacks`, or from Python an attack object. With null, it is Foolbox's PGD
    for the threat's norm."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the named attack's constructor."""

    def supports(self, setting: AttackSetting) -> bool | str:
        if setting.kind == "regression":
            return "Foolbox attacks classifiers only"
        if not norm_of(setting.threat):
            return "it searches linf, l2 and l1 balls only"
        try:
            self._build(setting.threat)
        except InputError as error:
            return str(error).rstrip(".")
        return True

    def perturb(self, problem: AttackProblem) -> Tensor:
        attack, threat, x = self._build(problem.threat), cast(WholeBall, problem.threat), problem.x
        import foolbox

        radius = float(threat.ball(x).radii.max())
        if radius == 0:
            return x
        # Foolbox takes one finite range for all features. The projection below sees to the rest.
        low, high = domain_box(threat.domain, x)
        low, high = low.where(low.isfinite(), x - radius), high.where(high.isfinite(), x + radius)
        bounds = float(low.minimum(x).min()), float(high.maximum(x).max())
        model = foolbox.PyTorchModel(Logits(problem).eval(), bounds, device=x.device)
        fixed = isinstance(attack, foolbox.attacks.base.FixedEpsilonAttack)
        budget = {"epsilon" if fixed else "early_stop": radius}
        try:
            found = attack.run(model, x.clone(), problem.y.long(), **budget)
        except ValueError as error:  # how Foolbox says that an attack does not suit its inputs
            raise InputError(f"Foolbox's {type(attack).__name__} failed: {error}") from error
        return threat.project(x, found.detach().to(x).where(found.isfinite(), x))

    def _build(self, threat: Threat) -> Any:
        try:
            import foolbox
        except ImportError as error:
            raise InputError(
                "Foolbox is not installed: pip install 'robust-transfer[foolbox]'"
            ) from error
        norm, base = cast(WholeBall, threat).norm, foolbox.attacks.base.Attack
        attack = f"{_LABELS[norm]}PGD" if self.attack is None else self.attack
        if isinstance(attack, str):
            known = {
                name: cls
                for name, cls in vars(foolbox.attacks).items()
                if isinstance(cls, type) and issubclass(cls, base) and cls is not base
            }
            require(attack in known, f"Foolbox has no attack {attack!r} ({choices(attack, known)})")
            settings = dict(self.settings)
            if "distance" in inspect.signature(known[attack]).parameters:
                settings.setdefault("distance", foolbox.distances.LpDistance(norm))
            try:
                attack = known[attack](**settings)
            except (TypeError, ValueError) as error:
                raise InputError(f"its settings do not suit {attack}: {error}") from error
        require(isinstance(attack, base), "attack must be a Foolbox attack, or the name of one")
        try:
            own = attack.distance.p
        except ValueError:  # an attack that works in any norm, and was given none
            own = norm
        require(
            own == norm,
            f"{type(attack).__name__} works in the l{own:g} norm, but the threat in l{norm:g}",
        )
        return attack


OFFERS = {"foolbox": Foolbox}
