"""Keeping a run's status true, however the run ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from robust_transfer.errors import Interrupted

if TYPE_CHECKING:
    from robust_transfer.tracking.run import TrackedRun


@contextmanager
def interruptible() -> Iterator[None]:
    """Unwind on SIGINT and SIGTERM, then end as Python would: KeyboardInterrupt, or exit 143."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Interrupted(number)

    wanted = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {number: signal.signal(number, stop) for number in wanted}
    try:
        yield
    except Interrupted as interruption:
        if interruption.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + interruption.signal_number) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def ending(run: "TrackedRun") -> Iterator[None]:
    """End the run FINISHED, FAILED with its error, or KILLED."""
    try:
        yield
    except (KeyboardInterrupt, Interrupted):
        run.end("KILLED")
        raise
    except BaseException as error:
        run.set_tags({"error": f"{type(error).__name__}: {error}"})
        run.end("FAILED")
        raise
    run.end("FINISHED")
