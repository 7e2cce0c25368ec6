"""On a GPU, each value that Python reads from a tensor makes the host wait for the device."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from attacks.toys import L1, L2, LINF, hosted, inputs

READS = {
    "item",
    "tolist",
    "nonzero",
    "equal",
    "allclose",
    "unique",
    "masked_select",
    "numpy",
    "cpu",
}
READS |= {"__bool__", "__float__", "__int__", "__index__"}


class Synchronisations(TorchFunctionMode):
    """Counts those reads, and makes tensors deny that they are on the CPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if name == "__get__" and func.__self__.__name__ == "is_cpu":
            return False
        index = args[1] if name in ("__getitem__", "__setitem__") else None
        self.count += name in READS or (torch.is_tensor(index) and index.dtype == torch.bool)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("threat", [LINF, L2, L1])
@pytest.mark.parametrize("attack", ["pgd", "fgsm"])
def test_a_guarded_attack_waits_once_however_many_weights_there_are(attack, threat):
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(8))
    model, x = nn.Sequential(nn.Flatten(), *blocks, nn.Linear(16, 3)), inputs(6)
    with Synchronisations() as seen:
        hosted(attack, model, x, torch.arange(6) % 3, threat)
    assert seen.count == 1
