from contextlib import contextmanager
from functools import partial

import pytest
import torch

from simulated_device import DEVICE, simulated


@contextmanager
def on_simulated_gpu(float64=True):
    with simulated(float64) as device:
        yield DEVICE
    assert device.products, "Nothing was computed on the device."


@contextmanager
def on_real_gpu():
    yield torch.device("cuda", 0)


GPUS = [
    pytest.param(on_simulated_gpu, id="simulated"),
    pytest.param(on_real_gpu, id="cuda", marks=pytest.mark.cuda),
]
NO_FLOAT64 = pytest.param(partial(on_simulated_gpu, False), id="no_float64", marks=pytest.mark.slow)


@pytest.fixture(params=GPUS)
def gpu(request):
    """`with gpu() as device`: a simulated GPU, and then a real one if there is any."""
    return request.param


@pytest.fixture(params=[*GPUS, NO_FLOAT64])
def any_gpu(request):
    """Also a simulated one without float64, like Apple's. Only `evaluate` works there."""
    return request.param
