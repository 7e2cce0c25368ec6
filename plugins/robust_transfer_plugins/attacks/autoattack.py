"""The standard AutoAttack (Croce and Hein, 2020). It needs the `autoattack` extra."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import cast

import torch
from torch import Tensor, nn

from robust_transfer import AttackProblem
from robust_transfer.contracts import Attack, AttackSetting, WholeBall
from robust_transfer.errors import require
from robust_transfer_plugins.attacks.logits import Logits
from robust_transfer_plugins.attacks.region import norm_of
from robust_transfer_plugins.threats.features import domain_box, pairs

_NORMS = {math.inf: "Linf", 2.0: "L2", 1.0: "L1"}
_FEWEST_LOGITS = 4
"""Its targeted loss reads the four largest logits."""


@dataclass(frozen=True)
class AutoAttack:
    """APGD, targeted APGD, targeted FAB and Square, run by the authors' code at its defaults."""

    def supports(self, setting: AttackSetting) -> bool | str:
        if find_spec("pyautoattack") is None:
            return "AutoAttack is not installed: pip install 'robust-transfer[autoattack]'"
        if setting.kind == "regression":
            return "AutoAttack attacks classifiers only"
        if norm_of(setting.threat) not in _NORMS:
            return "it searches linf, l2 and l1 balls only"
        domain = pairs(cast(WholeBall, setting.threat).domain)
        if not all(math.isfinite(high - low) for low, high in domain):
            return "it needs the range of the inputs, such as threat.domain=[0,1]"
        return True

    def stages(self, setting: AttackSetting) -> list[Attack]:
        """It looks for errors only, so it takes no part in the search for a high loss."""
        return [self] if setting.seeks_errors else []

    def perturb(self, problem: AttackProblem) -> Tensor:
        import pyautoattack

        threat, x = cast(WholeBall, problem.threat), problem.x
        low, high = domain_box(threat.domain, x)
        shares = threat.ball(x).radii / (high - low)
        eps = float(shares.max())
        require(
            float(shares.min()) >= eps * (1 - 1e-5),
            "AutoAttack needs a radius that is the same share of the domain in every feature. "
            "Use the attack `auto` for this threat.",
        )
        is_image = x.ndim == 4 and min(x.shape[2:]) > 3
        require(
            is_image or threat.norm == math.inf,
            "Under l2 and l1, AutoAttack takes only images. Use the attack `auto` instead.",
        )
        if eps == 0:
            return x
        model = _OnUnitImages(problem, low, high).eval()
        seed = int(torch.randint(2**31, (), generator=problem.generator, device=x.device))
        norm = _NORMS[threat.norm]
        attack = pyautoattack.AutoAttack(model, device=x.device, eps=eps, norm=norm, seed=seed)
        for targeted in (attack.apgd_targeted, attack.fab):
            targeted.n_target_classes = min(targeted.n_target_classes, model.classes - 1)
        unit = ((x - low) / (high - low)).clamp(0, 1)
        images = unit if is_image else unit.reshape(len(x), 1, 1, -1)
        found, _ = attack.run_standard_evaluation(images, problem.y.long(), batch_size=len(x))
        return threat.project(x, x + (found.view_as(x) - unit) * (high - low))


class _OnUnitImages(nn.Module):
    """The model on inputs scaled to [0, 1]. Few classes are padded with logits that never win."""

    def __init__(self, problem: AttackProblem, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.logits, self.shape, self.low, self.high = Logits(problem), problem.x.shape, low, high
        with torch.no_grad():
            self.classes: int = self.logits(problem.x[:1]).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        x = self.low + images.reshape(-1, *self.shape[1:]) * (self.high - self.low)
        logits: Tensor = self.logits(x)
        never = logits.detach().amin(dim=1, keepdim=True) - 1e3
        return torch.cat([logits, never.expand(-1, max(_FEWEST_LOGITS - self.classes, 0))], dim=1)


OFFERS = {"autoattack": AutoAttack}
