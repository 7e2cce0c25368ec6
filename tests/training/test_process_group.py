"""Ending a process group while an error still holds its DDP wrapper."""

import os
import subprocess
import sys

import pytest

REPEATED_DIVERGENCE = """
import faulthandler
from contextlib import suppress

import torch
from robust_transfer.training.distributed import Diverged, World, _process_group

def diverge():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(1, 2)).sum().backward()
    raise Diverged

store = torch.distributed.HashStore()
for call in range(1000):
    faulthandler.dump_traceback_later(60, exit=True)
    with suppress(Diverged), _process_group(store, call, World()):
        diverge()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_dropping_the_error_does_not_deadlock_with_gloo():
    """The race is lost about once in 200 tries when the wrapper is the group's last owner."""
    done = subprocess.run(
        [sys.executable, "-c", REPEATED_DIVERGENCE],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
