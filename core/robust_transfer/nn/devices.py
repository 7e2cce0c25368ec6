"""Double precision beside a device that has none, such as Apple's MPS."""

import torch
from torch import Tensor


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def doubled(tensor: Tensor) -> Tensor:
    """The tensor in double precision: on its own device if that can hold it, or else on the CPU."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()
