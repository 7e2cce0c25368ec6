"""Turning off the settings under which torch computes float32 with fewer digits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter

import torch

# Since torch 2.9 each backend has a setting of its own, beside the two older ones.
_BACKENDS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def full_precision() -> Iterator[None]:
    """Inside the block, autocast and TF32 are off. Every setting is put back afterwards."""
    with ExitStack() as stack:
        for device in _AUTOCAST_DEVICES:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        backends = []
        for name in _BACKENDS:
            with suppress(AttributeError):
                backend = attrgetter(name)(torch.backends)
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backends.append(backend)
        # The older settings cannot be read once the newer ones disagree with them.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield


def reduced_precision(device: torch.device) -> str | None:
    """The setting, if any, under which this device would now compute with fewer digits."""
    if device.type in _AUTOCAST_DEVICES and torch.is_autocast_enabled(device.type):
        return "autocast"
    if device.type != "cuda":
        return None
    try:
        allowed = torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32
    except RuntimeError:  # someone has used the newer settings
        allowed = "tf32" in (
            attrgetter(f"{name}.fp32_precision")(torch.backends) for name in _BACKENDS[:3]
        )
    return "TF32" if allowed else None
