"""Delaying SIGINT and SIGTERM until the current training step has finished."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from robust_transfer.errors import Interrupted


@contextmanager
def on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM inside the block. Only the main thread can."""
    main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handler) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Collect the signals, and act on them when the block ends. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise Interrupted(number)
        received.append(number)

    with on_stop_signals(note):
        yield received
    if received:
        raise Interrupted(received[0])
