"""Making sure that only one process writes a run.

It holds a file lock. It also writes a heartbeat, for file systems whose locks stay on one node. The
heartbeat's file exists for as long as the store may be out of date about the run.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from robust_transfer.errors import InputError
from robust_transfer.files import write_atomically

BEAT_SECONDS = 5.0
STALE_SECONDS = 60.0
HEARTBEAT = "heartbeat"


class Busy(InputError):
    """Another process is running this run."""


class RunLock:
    """The lock on a run's folder, held from construction until `release`.

    With `wait`, it watches another node's heartbeat until that beats again or goes stale. Without
    `wait`, a recent beat means that the run is alive.
    """

    def __init__(self, folder: Path, *, wait: bool = True) -> None:
        self._file = folder / HEARTBEAT
        self._lock = FileLock(folder / "lock", thread_local=False)
        try:
            self._lock.acquire(timeout=2 if wait else 0)
        except Timeout:
            raise self._busy() from None
        try:
            first = self._foreign_beat()
            while (beat := self._foreign_beat()) is not None:
                if not wait or beat != first:
                    raise self._busy()
                time.sleep(BEAT_SECONDS / 5)
            self.was_abandoned = self._file.exists()
            if not self.was_abandoned or self._holder() != socket.gethostname():
                write_atomically(self._file, socket.gethostname())
        except BaseException:
            self._lock.release()
            raise
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def release(self, *, settled: bool) -> None:
        """`settled` says that the store has everything."""
        self._released.set()
        self._thread.join()
        with suppress(OSError):
            self._file.unlink() if settled else os.utime(self._file, (0, 0))
        self._lock.release()

    def _holder(self) -> str:
        try:
            return self._file.read_text(encoding="utf-8")
        except OSError:
            return ""

    def _foreign_beat(self) -> float | None:
        """The time of the last beat, if it is recent and from another node."""
        if self._holder() in ("", socket.gethostname()):
            return None
        with suppress(OSError):
            if time.time() - (beat := self._file.stat().st_mtime) < STALE_SECONDS:
                return beat
        return None

    def _busy(self) -> Busy:
        where = self._holder() or "this machine"
        return Busy(f"The run {self._file.parent.name} is still running, on {where}.")

    def _beat(self) -> None:
        while True:
            with suppress(OSError):
                os.utime(self._file)
            if self._released.wait(BEAT_SECONDS):
                return
