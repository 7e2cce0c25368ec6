"""Coordinating the processes (ranks) of a distributed run, which all execute the same code.

Between stages they meet through torch's key-value store. Waiting there has no collective's time
limit, and a signal or the failure of another rank ends it.
"""

import io
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from robust_transfer.errors import require
from robust_transfer.training.watch import Watch

T = TypeVar("T")
_GIVING_UP, _GIVE_UP_SECONDS = "\0", 5.0
_last_group: list[object] = []
"""Kept to outlive the DDP wrapper, which a traceback may hold. As a group's last owner, the wrapper
joins gloo's threads while it holds the GIL, and they may need the GIL to drop their last work."""


class GivenUp(Exception):
    """A rank gave up the present work, and every rank knows it."""


class _LeftBehind(BaseException):
    """Raised on a rank whose algorithm has taken another path than rank 0's, to stop it."""


@dataclass(eq=False)
class Peers:
    """One rank's link to the others."""

    store: Store
    watch: Watch
    meetings: int = 0
    parted: bool = False


@dataclass(frozen=True)
class World:
    """This process's rank, and its ways to exchange values with the other ranks.

    Every rank must make the same calls in the same order. With one rank, the calls do nothing.
    """

    gpu: bool = False
    precision: Any = "32-true"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    checkpoint_seconds: float = 60.0
    timeout_seconds: float = 1800.0
    peers: Peers | None = field(default=None, compare=False)

    @property
    def device(self) -> torch.device:
        if not self.gpu:
            return torch.device("cpu")
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    def alone(self) -> "World":
        """For work that this process does by itself."""
        return replace(self, rank=0, size=1)

    def undisturbed(self) -> AbstractContextManager[object]:
        """The failure of another rank does not end this process inside the block."""
        return self.peers.watch.busy if self.peers else nullcontext()

    def meet(self, note: str = "") -> list[str]:
        """Exchange one value among all ranks. The others wait for rank 0 without a time limit."""
        if self.size == 1 or not (peers := self.peers):
            return [note]
        peers.meetings += 1
        keys = [f"meeting/{peers.meetings}/{rank}" for rank in range(self.size)]
        peers.store.set(keys[self.rank], note)
        giving_up, start = note.startswith(_GIVING_UP), time.monotonic()
        limit = _GIVE_UP_SECONDS if giving_up else None if self.rank else self.timeout_seconds
        while not peers.store.check(keys):
            if peers.watch.cause:
                raise peers.watch.cause
            waited = time.monotonic() - start
            if limit and waited > limit:
                raise TimeoutError(f"Another rank stopped answering for {limit:g} seconds.")
            time.sleep(min(0.1, 0.001 + waited / 20))
        notes = [bytes(each).decode() for each in peers.store.multi_get(keys)]
        if reasons := [each for each in notes if each.startswith(_GIVING_UP)]:
            raise GivenUp(reasons[0].removeprefix(_GIVING_UP))
        return notes

    def agree(self, note: str) -> bool:
        return len(set(self.meet(note))) == 1

    def share(self, value: T) -> T:
        """Broadcast rank 0's value to every rank."""
        if self.size == 1:
            return value
        box = [b"" if self.rank else pack(value)]
        self.meet()
        dist.broadcast_object_list(box)
        shared: T = unpack(box[0]) if self.rank else value
        return shared

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        packed: list[Any] = [] if self.rank else [None] * self.size
        mine = pack(value) if self.rank else None
        self.meet()
        dist.gather_object(mine, packed or None)
        return packed and [value, *map(unpack, packed[1:])]

    def check_in(self, place: str) -> "World":
        """The ranks that go on from this place in `together`: all of them, or rank 0 alone."""
        if self.size == 1 or not (peers := self.peers):
            return self
        peers.parted = peers.parted or not self.agree(place)
        if peers.parted and self.rank:
            raise _LeftBehind
        return self.alone() if peers.parted else self

    def together(self, work: Callable[[], T], on_parting: Callable[[], None]) -> T | None:
        """Run code that may branch on figures which ranks round differently.

        If ranks check in at different places, rank 0 finishes it alone and the others get None.
        """
        try:
            result = work()
            if self.check_in("the end").size < self.size:
                on_parting()
            return result
        except _LeftBehind:
            return None
        finally:
            if self.peers and self.size > 1:
                self.peers.parted = False

    def give_up(self, error: Exception) -> bool:
        """Have every rank leave the present work. False if one is waiting in a collective."""
        try:
            if not isinstance(error, GivenUp):
                self.meet(f"{_GIVING_UP}{error}")
        except (GivenUp, TimeoutError) as outcome:
            return isinstance(outcome, GivenUp)
        return True


@contextmanager
def process_group(world: World) -> Iterator[None]:
    """The one group of all collectives. After a failure it is left alone: under NCCL, destroying
    it would wait for the other ranks.
    """
    if world.size == 1 or not world.peers:
        yield
        return
    if world.gpu:
        torch.cuda.set_device(world.device)
        gpu = torch.cuda.get_device_properties(world.device).uuid
        require_own_gpus(world.meet(f"{gpu} of {socket.gethostname()}"))
    hook = sys.excepthook
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if world.gpu else "gloo",
        store=PrefixStore("group", world.peers.store),
        rank=world.rank,
        world_size=world.size,
        timeout=timedelta(seconds=world.timeout_seconds),
    )
    sys.excepthook = hook  # torch wraps it for each group
    _last_group[:] = [dist.group.WORLD]
    yield
    dist.destroy_process_group()


def require_own_gpus(gpus: list[str]) -> None:
    """NCCL may hang if two ranks share one."""
    for rank, gpu in enumerate(gpus):
        require(
            (first := gpus.index(gpu)) == rank,
            f"Ranks {first} and {rank} would share the GPU {gpu}. Start one process for each GPU.",
        )


def pack(value: object) -> bytes:
    """Through torch.save, which writes views of one tensor once."""
    torch.save(value, buffer := io.BytesIO(), pickle_module=cloudpickle)
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    """The bytes come from another process of this command, never from a stored file."""
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)
