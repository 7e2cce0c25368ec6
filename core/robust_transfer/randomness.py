"""Random streams named by a path, so that no step's draws depend on another's."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, *path: object) -> int:
    """A 63-bit seed that depends on the seed and on every part of the path."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *path))).encode(), digest_size=8)
    return int.from_bytes(digest.digest()) >> 1


def stream(seed: int, *path: object, device: torch.device | str = "cpu") -> torch.Generator:
    """The generator for one path."""
    return torch.Generator(device).manual_seed(derive(seed, *path))


def reseed(seed: int, *path: object) -> None:
    """Seed the global generators. Call it inside `isolated`, which puts them back."""
    derived = derive(seed, *path)
    torch.default_generator.manual_seed(derived)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derived)
    random.seed(derived)
    np.random.seed(derived % 2**32)


@contextmanager
def isolated(seed: int, *path: object) -> Iterator[None]:
    """Seed the global generators for code that uses them, and put them back afterwards."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=devices):
        reseed(seed, *path)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
