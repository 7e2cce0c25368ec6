"""Importing torch and the rest without the garbage collector, which takes a fifth of the time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """What the block imports lives as long as the process, so no collection need visit it.

    A process that has torch already is some larger program, and its collector is left alone.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
