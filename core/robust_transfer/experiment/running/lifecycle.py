"""Setting a run's final status, whether it finishes, fails or is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from signal import SIGINT
from types import FrameType
from typing import TYPE_CHECKING

from robust_transfer.errors import Interrupted
from robust_transfer.tracebacks import in_full
from robust_transfer.tracking.location import redact
from robust_transfer.training.signals import on_stop_signals

if TYPE_CHECKING:
    from robust_transfer.tracking.run import TrackedRun


@contextmanager
def interruptible() -> Iterator[None]:
    """Unwind on SIGINT and SIGTERM, then end as Python would: KeyboardInterrupt, or exit 143."""
    stopping = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if stopping and number != SIGINT:  # launchers pass on a SIGTERM that came directly too
            return
        stopping = True
        raise Interrupted(number)

    try:
        with on_stop_signals(stop):
            yield
    except Interrupted as interruption:
        if interruption.signal_number == SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + interruption.signal_number) from None


@contextmanager
def ending(run: "TrackedRun") -> Iterator[None]:
    """End the run when the block ends."""
    try:
        yield
    except BaseException as error:
        end_after(run, error)
        raise
    end_after(run, None)


def end_after(run: "TrackedRun", error: BaseException | None) -> None:
    """End the run FINISHED, FAILED with its error, or KILLED."""
    if error is None:
        run.end("FINISHED")
    elif isinstance(error, KeyboardInterrupt | Interrupted):
        run.end("KILLED")
    else:
        run.set_tags({"error": f"{type(error).__name__}: {error}"})
        with suppress(OSError):  # a full disk may be why it failed
            text = redact(in_full(error))
            (run.artifacts / "traceback.txt").write_text(text, "utf-8", "backslashreplace")
        run.end("FAILED")
