"""A simulated GPU, `cpu:1`, with CUDA's rules about mixing devices. The CPU does all the work.

A tensor is on the device when its storage carries a tag. Faults are collected and not raised,
since bounds turn exceptions into warnings. CUDA's kernels, NCCL and backward passes are not
modelled.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from robust_transfer.experiment.running import ranks
from robust_transfer.registry import discover
from robust_transfer.training.distributed import World

DEVICE, CPU = torch.device("cpu", 1), torch.device("cpu")

# Operations whose result lies with their first tensor, wherever the others are.
FOLLOW_FIRST = {"copy_", "expand_as", "view_as", "reshape_as"}
# Operations that take tensors from any devices, and put none on another.
INDIFFERENT = {"__set__", "_has_compatible_shallow_copy_type", "backward", "broadcast_tensors"}
INDIFFERENT |= {"is_same_size", "is_set_to", "result_type"}
# Operations that make the host wait for the device.
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}
READS |= {"nonzero", "unique", "unique_consecutive", "bincount", "masked_select"}
PRODUCTS = {"linear", "conv2d", "matmul", "__matmul__", "einsum", "bmm"}


class SimulatedDevice(TorchFunctionMode):
    """With `float64=False` it refuses double precision, as Apple's MPS does."""

    def __init__(self, float64=True):
        super().__init__()
        self.float64 = float64
        self.faults = set()
        self.waits = Counter()
        """How often each line of the product made the host wait for the device."""
        self.products = 0
        """The matrix products and convolutions that the device computed."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._attribute(func, args[0])
        given = list(_tensors((args, kwargs)))
        flags = [is_there(tensor) for tensor in given]
        if name == "_parse_to":  # Module.to(tensor)
            device, *rest = func(*args, **kwargs)
            return (DEVICE if any(flags) else device, *rest)
        if name in ("to", "cpu", "type_as"):
            return self._move(func, args, kwargs, flags)
        if name in INDIFFERENT:
            return func(*args, **kwargs)
        if name == "grad":
            gradients = func(*args, **kwargs)
            self._place(
                [g for g, x in zip(gradients, _tensors(args[1]), strict=True) if is_there(x)]
            )
            return gradients

        there = any(flags)
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]) == DEVICE
            kwargs = {**kwargs, "device": CPU} if there else kwargs
            if name in ("tensor", "as_tensor", "asarray"):
                return self._arrive(func(*args, **kwargs), there, was_there=any(flags))
        elif name in ("__getitem__", "__setitem__"):
            there = flags[0]
            self._check_indexing(there, *args[1:])
        elif name in FOLLOW_FIRST or name.startswith("new_"):
            there = flags[0]
            if (name == "new_tensor" and there) or (name == "copy_" and flags[1] != there):
                self._wait()
        elif there and not all(flags):
            others = [tensor for tensor, flag in zip(given, flags, strict=True) if not flag]
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            if any(t.ndim for t in others) or name in ("cat", "stack") or in_place > flags[0]:
                self._fault(f"{name} of tensors on two devices")
        generator = kwargs.get("generator")
        if generator is not None and (generator.device == DEVICE) != there:
            self._fault(f"{name} with a generator on another device")
        result = func(*args, **kwargs)
        if there:
            self._check_on_device(name, given)
            left = [_storage(tensor) for tensor, flag in zip(given, flags, strict=True) if not flag]
            self._place([t for t in _tensors(result) if all(_storage(t) is not s for s in left)])
        return result

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cpu", "grad") or not is_there(tensor):
            return value
        self._place(value)
        return {"device": DEVICE, "is_cpu": False}.get(name, value)

    def _move(self, func, args, kwargs, flags):
        there = flags[-1] and func.__name__ != "cpu"
        for argument in (*args[1:], kwargs.get("device")):
            if isinstance(argument, str | torch.device):
                there = torch.device(argument) == DEVICE

        def real(argument):
            return CPU if isinstance(argument, torch.device) and argument == DEVICE else argument

        moved = func(*map(real, args), **{key: real(value) for key, value in kwargs.items()})
        blocking = not (kwargs.get("non_blocking") or args[-1] is True)
        return self._arrive(moved, there, flags[0], blocking)

    def _arrive(self, tensor, there, was_there, blocking=True):
        """A copy in either direction waits for the device, unless it is told not to."""
        if there != was_there:
            tensor = tensor.clone()
            if blocking:
                self._wait()
        return self._place(tensor) if there else tensor

    def _check_indexing(self, there, index, value=None):
        indices = list(_tensors(index))
        by_rows = any(each.ndim for each in indices) or isinstance(index, list)
        if not there and any(is_there(i) and (i.ndim or i.dtype == torch.bool) for i in indices):
            self._fault("a CPU tensor indexed by a tensor on the device")
        if by_rows and isinstance(value, Tensor) and value.ndim and is_there(value) != there:
            self._fault("rows assigned from another device")
        uploads = isinstance(index, list) or any(i.ndim and not is_there(i) for i in indices)
        if there and (uploads or any(each.dtype == torch.bool for each in indices)):
            self._wait()

    def _check_on_device(self, name, given):
        if name in ("numpy", "__array__"):
            self._fault("numpy() of a tensor on the device")
        if name in READS:
            self._wait()
        if name in PRODUCTS:
            self.products += 1
            if not given[0].is_floating_point():
                self._fault(f"{name} of integers, which CUDA lacks")

    def _place(self, result):
        for tensor in _tensors(result):
            if tensor.dtype == torch.float64 and not self.float64:
                raise TypeError("Cannot convert a tensor to float64: the device lacks that type.")
            if (storage := _storage(tensor)) is not None:
                storage.on_simulated_device = True
        return result

    def _fault(self, what):
        self.faults.add(f"{what}, at {' < '.join(_callers()[:3])}")

    def _wait(self):
        self.waits[next(iter(_callers()), "outside the product")] += 1


def is_there(tensor):
    return getattr(_storage(tensor), "on_simulated_device", False)


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):  # sparse and batched tensors have none
        return None


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _callers():
    """The product's lines on the stack, innermost first."""
    return [
        f"{frame.f_globals['__name__'].partition('.')[2]}:{line}"
        for frame, line in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").startswith("robust_transfer")
    ]


_RealGenerator = torch.Generator


class _AnyGenerator(type(_RealGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _RealGenerator)


class _Generator(_RealGenerator, metaclass=_AnyGenerator):
    """Draws the CPU's numbers, so a run on the device can be compared with one on the CPU."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


@contextmanager
def simulated(float64=True):
    """Runs inside the block believe that they have one GPU. The block fails on any fault."""
    real_trainer = pl.Trainer

    def trainer(**settings):
        if settings["accelerator"] == "cuda":
            settings.update(accelerator="cpu", devices=1, strategy=SingleDeviceStrategy(DEVICE))
        return real_trainer(**settings)

    cuda = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 1, get_device_name=lambda _: "simulated"
    )
    with (
        patch.object(pl, "Trainer", trainer),
        patch.object(torch, "Generator", _Generator),
        patch.object(World, "device", property(lambda world: DEVICE if world.gpu else CPU)),
        patch.object(ranks, "torch", SimpleNamespace(**{**vars(torch), "cuda": cuda})),
        SimulatedDevice(float64) as device,
    ):
        yield device
    assert not device.faults, "\n".join(sorted(device.faults))


def built_in(kind):
    """The names of the built-in plugins of one kind."""
    entries = (entry for entry in discover().entries if entry.kind == kind)
    return sorted(entry.name for entry in entries if entry.owner.name == "robust-transfer")
