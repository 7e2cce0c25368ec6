"""Noticing that a plugin has changed a model, and undoing the change."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robust_transfer.errors import PluginError

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


class Snapshot:
    """A copy of a model's weights and buffers, which is compared without waiting for the device."""

    def __init__(self, model: nn.Module, culprit: str) -> None:
        self.model, self.culprit = model, culprit
        self.kinds = {name: (t.shape, t.dtype, t.device) for name, t in self._tensors().items()}
        self.joined = self._join()

    def _tensors(self) -> dict[str, Tensor]:
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        return {name: t for name, t in named if t.layout == torch.strided}

    def _join(self) -> dict[tuple[torch.dtype, torch.device], Tensor]:
        """One flat tensor for each type and device."""
        now, groups = self._tensors(), defaultdict(list)
        for name, kind in self.kinds.items():
            groups[kind[1:]].append(now[name].detach().reshape(-1))
        return {key: torch.cat(parts) for key, parts in groups.items()}

    def differs(self, device: torch.device) -> Tensor:
        """A boolean on the device. Bits are compared, so a weight that was NaN is unchanged."""
        now = {name: (t.shape, t.dtype, t.device) for name, t in self._tensors().items()}
        reshaped = any(now.get(name) != kind for name, kind in self.kinds.items())
        flags = [torch.full((), reshaped, device=device)]
        for key, joined in {} if reshaped else self._join().items():
            flags.append((_bits(joined) != _bits(self.joined[key])).any().to(device))
        return torch.stack(flags).any()

    def restore(self) -> PluginError:
        """Put back what changed. Returns the error that names it."""
        now, changed = self._tensors(), []
        starts: dict[object, int] = defaultdict(int)
        for name, (shape, dtype, device) in self.kinds.items():
            start, key = starts[dtype, device], (dtype, device)
            starts[key] += shape.numel()
            before, tensor = self.joined[key][start : starts[key]], now.get(name)
            if tensor is None:
                changed.append(name)
            elif (tensor.shape, tensor.dtype, tensor.device) != self.kinds[name] or not torch.equal(
                _bits(before), _bits(tensor.detach().reshape(-1).clone())
            ):
                tensor.data = before.view(shape).clone()
                changed.append(name)
        return PluginError(f"{self.culprit} changed the model ({', '.join(changed[:1])}).")


def _bits(flat: Tensor) -> Tensor:
    return flat.view(_BITS[flat.dtype.itemsize])


@contextmanager
def unchanged(model: nn.Module, culprit: str) -> Iterator[None]:
    """Undo any change to the model's weights or buffers, and refuse the plugin that made it."""
    snapshot = Snapshot(model, culprit)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise
    if snapshot.differs(next((device for _, device in snapshot.joined), torch.device("cpu"))):
        raise snapshot.restore()
