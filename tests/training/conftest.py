import pytest
import torch

from two_ranks import Pair

TWO_GPUS = [
    pytest.mark.cuda,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs"),
]


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=TWO_GPUS)])
def pair(request):
    """Two ranks: this process, and one that all the tests share."""
    ranks = Pair(request.param)
    yield ranks
    ranks.close()
