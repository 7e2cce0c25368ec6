"""Ending every rank when one of them fails.

A rank that waits in an NCCL collective never learns that its partner has gone. So each rank keeps
an idle connection to rank 0, and a thread listens on it. A rank that fails says why on it. The
operating system closes it when a rank dies, and gives up on it when a node is lost.
"""

import json
import os
import secrets
import selectors
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from robust_transfer.errors import InputError, Interrupted
from robust_transfer.tracebacks import plugin_fault

GRACE_SECONDS = 2.0
"""How long the main thread has to notice a failure before the process is ended without it."""
_RANK_ZERO_SECONDS = 60.0
"""How long the other ranks wait for rank 0 to save its work and record the run's status."""
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}
"""A node is lost after 20 seconds of silence. Its kernel answers, so a busy rank is safe."""


class RankDied(ChildProcessError):
    """A rank ended without saying why."""


class Watch:
    """`exit_with` ends the process. It is called if the main thread is stuck after a failure."""

    def __init__(self, rank: int, size: int, exit_with: Callable[[BaseException], None]) -> None:
        self.rank, self.size, self.exit_with = rank, size, exit_with
        self.cause: BaseException | None = None
        """What ended another rank."""
        self.busy = threading.RLock()
        """The process is not ended while this is held."""
        self._lines: dict[int, socket.socket] = {}
        self._endings: list[Callable[[BaseException | None], None]] = []
        self._heard, self._left = threading.Event(), threading.Event()

    def start(self, address: str, meet: Callable[[str], list[str]]) -> None:
        """Connect the ranks. `address` is rank 0's, and `meet` exchanges a note among them."""
        if self.rank:
            port, token = meet("")[0].split()
            self._lines[0] = socket.create_connection((address, int(port)))
            self._lines[0].sendall(f"{token}{self.rank:8}".encode())
            meet("")
        else:
            with _server(address, self.size) as server:
                token = secrets.token_hex(8)
                meet(f"{server.getsockname()[1]} {token}")
                meet("")  # every rank has connected, so accepting does not block
                while len(self._lines) < self.size - 1:
                    line = server.accept()[0]
                    line.settimeout(GRACE_SECONDS)
                    with suppress(OSError):
                        if (hello := line.recv(24, socket.MSG_WAITALL))[:16] == token.encode():
                            self._lines[int(hello[16:])] = line
        for line in self._lines.values():
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option in filter(lambda name: hasattr(socket, name), _KEEPALIVE):
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
            os.register_at_fork(after_in_child=line.close)  # a data worker would keep it open
        threading.Thread(target=self._listen, daemon=True).start()

    @contextmanager
    def guarding(self, end: Callable[[BaseException | None], None]) -> Iterator[None]:
        """Call `end` with what ended the block, or None, even if the main thread is stuck."""
        self._endings.append(end)
        cause = None
        try:
            yield
        except BaseException as error:
            raise (cause := self.explain(error))  # noqa: B904 (it may be the error itself)
        finally:
            with self.busy:
                if end in self._endings:
                    self._endings.pop()(cause)

    def explain(self, error: BaseException) -> BaseException:
        """This rank's error, unless that only follows from the end of another rank."""
        if isinstance(error, dist.DistError) or (
            isinstance(error, RuntimeError) and "/gloo/" in str(error)
        ):
            self._heard.wait(GRACE_SECONDS)
            detail = str(error).partition("\n")[0][:200]
            return self.cause or ChildProcessError(f"Another rank stopped answering: {detail}")
        return (isinstance(error, Interrupted) and self.cause) or error

    def leave(self, error: BaseException | None) -> None:
        """Tell the others how this rank ends. Rank 0 goes first, since a launcher may kill every
        rank as soon as one exits.
        """
        with self.busy:
            self._left.set()
        if error or not self.rank:
            for line in self._lines.values():
                with suppress(OSError):
                    line.sendall(json.dumps(self._words(error)).encode() + b"\n")
        if self.rank:
            self._heard.wait(_RANK_ZERO_SECONDS)

    def _words(self, error: BaseException | None) -> object:
        if error is None or isinstance(error, Interrupted):
            return error and error.signal_number
        what = plugin_fault(error) or f"{type(error).__name__}: {error}"
        prefix = f"Rank {self.rank} of {self.size} failed: "
        message = str(error) if error is self.cause else prefix + what
        return [isinstance(error, InputError), message]

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            for rank, line in self._lines.items():
                selector.register(line, selectors.EVENT_READ, rank)
            rank = selector.select()[0][0].data
        try:
            with self._lines[rank].makefile() as file:
                words = json.loads(file.readline())
        except (OSError, ValueError):
            self.cause = RankDied(f"Rank {rank} of {self.size} died, or its node was lost.")
        else:
            if isinstance(words, list):
                self.cause = (InputError if words[0] else ChildProcessError)(words[1])
            elif words:
                self.cause = Interrupted(words)
        self._heard.set()
        if self.cause:
            self._end_if_stuck(self.cause)

    def _end_if_stuck(self, cause: BaseException) -> None:
        while not self._left.wait(GRACE_SECONDS):
            if self.busy.acquire(blocking=False):  # else the main thread is saving or recording
                if not self._left.is_set():
                    while self._endings:
                        with suppress(Exception):
                            self._endings.pop()(cause)
                    self.exit_with(cause)
                self.busy.release()


def _server(address: str, size: int) -> socket.socket:
    """On loopback if the ranks meet there. Else on every interface, as torch's own store is."""
    if address == "localhost" or address.startswith("127."):
        return socket.create_server((address, 0), backlog=size)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=both)
