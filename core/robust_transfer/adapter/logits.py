"""Getting back from probabilities to logits.

A probability rounds to 0 or 1 long before its logit stops growing, so inverting it loses the
gradient. Where the model itself computed the logits, they are taken from its last operation.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Link = Literal["sigmoid", "softmax", "log_sigmoid", "log_softmax"]

_LINKS: dict[str, Link] = {
    "sigmoid": "sigmoid",
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "log_sigmoid": "log_sigmoid",
    "log_sigmoid_forward": "log_sigmoid",
}
_THEN: dict[tuple[Link | None, str], Link] = {
    ("sigmoid", "log"): "log_sigmoid",
    ("softmax", "log"): "log_softmax",
    ("log_sigmoid", "exp"): "sigmoid",
    ("log_softmax", "exp"): "softmax",
}
_LINEAR = {"addmm", "mm", "linear", "convolution"}
# These keep every value in its order, as long as they keep the number of values.
_RESHAPES = {"view", "unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "select", "slice"}
_COPIES = {"clone", "contiguous", "alias", "detach", "to_copy", "to"}


@dataclass(frozen=True, eq=False)
class Origin:
    """A tensor is `link(logits)`. With no link, it is the result of a linear layer."""

    link: Link | None
    logits: Tensor
    axis: int = 1
    """The axis of a softmax."""


class LastOperation(TorchDispatchMode):
    """Watches a forward pass, in Python or TorchScript, to tell how its result was made."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._known: list[tuple[Tensor, Origin]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.lstrip("_")
        made = result[0] if name == "log_sigmoid_forward" else result
        if func._schema.is_mutable:  # it may have changed any tensor that is remembered
            self._known.clear()
        elif name in _LINKS:
            self._remember(made, Origin(_LINKS[name], *args[:2]))
        elif name in _LINEAR:
            self._remember(made, Origin(None, made))
        elif args and (origin := self._find(args[0])):
            if link := _THEN.get((origin.link, name)):
                self._remember(made, Origin(link, origin.logits, origin.axis))
            elif name in _RESHAPES | _COPIES and made.is_floating_point():
                self._remember(made, origin)
        return result

    def origin_of(self, outputs: Tensor, rows: int) -> Origin | None:
        origin = self._find(outputs)
        if origin is None or origin.logits.numel() != outputs.numel():
            return None
        if origin.link in ("softmax", "log_softmax"):
            logits, axis = origin.logits, origin.axis % origin.logits.ndim
            over_classes = logits.shape[axis] * rows == logits.numel() and (axis or rows == 1)
            return origin if over_classes and logits.shape[axis] > 1 else None
        return origin

    def _remember(self, tensor: Tensor, origin: Origin) -> None:
        self._known = [*self._known[-15:], (tensor, origin)]  # older activations may be freed

    def _find(self, tensor: object) -> Origin | None:
        return next((origin for known, origin in self._known if known is tensor), None)


def logits_of(outputs: Tensor, link: Link, origin: Origin | None, ties: bool = True) -> Tensor:
    """The logits (rows, K) behind outputs of that shape, in at least single precision.

    With `ties`, they are made equal where half-precision probabilities are.
    """
    wide = torch.promote_types(outputs.dtype, torch.float32)
    if origin is None or origin.link != link:
        return _inverse(outputs.to(wide), link)
    logits = origin.logits.reshape(outputs.shape).to(wide)
    if not ties or (outputs.dtype == wide and origin.logits.dtype.itemsize >= 4):
        return logits
    # In half precision, probabilities tie where logits do not, and the model's answer counts.
    if link.endswith("softmax"):
        tied, level = outputs == outputs.amax(dim=1, keepdim=True), logits.amax(dim=1, keepdim=True)
    else:
        tied, level = outputs == linked(torch.zeros_like(outputs), link), torch.zeros_like(logits)
    return logits.where(~tied, level.detach() + (logits - logits.detach()))


def _inverse(outputs: Tensor, link: Link) -> Tensor:
    limits = torch.finfo(outputs.dtype)
    if link == "log_softmax":
        return outputs.clamp_min(limits.min / 2)
    if link == "softmax":
        return outputs.clamp_min(limits.tiny).log()
    probability = outputs.exp() if link == "log_sigmoid" else outputs
    return probability.clamp(limits.tiny, 1 - limits.eps / 2).logit()


def linked(logits: Tensor, link: Link) -> Tensor:
    """What a model with this link returns for these logits (rows, K)."""
    if link.endswith("softmax"):
        return logits.log_softmax(dim=1) if link == "log_softmax" else logits.softmax(dim=1)
    return torch.nn.functional.logsigmoid(logits) if link == "log_sigmoid" else logits.sigmoid()
