"""Rank 0 runs the experiment. The other ranks wait for a piece of work, do their share, and wait.

The work travels with its data and closures, so followers read no data and write no files, and an
algorithm's own code runs once. Between pieces they wait on a key-value store, with no time limit.
"""

import io
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from subprocess import Popen
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from robust_transfer.errors import InputError
from robust_transfer.registry import discover

T = TypeVar("T")
FOREVER = timedelta(days=20)
_GRACE_SECONDS = 2.0
_last_group: list[object] = []
"""Kept to outlive the DDP wrapper, which a traceback may hold. As a group's last owner, the wrapper
joins gloo's threads while it holds the GIL, and they may need the GIL to drop their last work."""


class Diverged(FloatingPointError):
    """Training left the finite numbers. Every rank finds this at the same step."""


class Unshareable(Exception):
    """The work holds something that cannot be sent to another process."""


@dataclass(frozen=True)
class World:
    """A process's device and its place among the ranks."""

    gpu: bool = False
    precision: Any = "32-true"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    checkpoint_seconds: float = 60.0
    timeout_seconds: float = 1800.0
    crew: "Crew | None" = field(default=None, compare=False)
    """On rank 0 of several: the way to give the others work."""

    @property
    def device(self) -> torch.device:
        if not self.gpu:
            return torch.device("cpu")
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())


@dataclass(eq=False)
class Crew:
    """Rank 0's side."""

    store: Store
    size: int
    plugins: Sequence[str] = ()
    processes: Sequence["Popen[bytes]"] = ()
    """Ranks 1 and up, if this process started them."""
    broken: bool = False
    _calls: int = 0

    def run(
        self, world: World, work: Callable[[World], T], mine: Callable[[World], T] | None = None
    ) -> list[T]:
        """Each rank's result of `work`, which runs inside a process group. Rank 0 runs `mine`."""
        if self.broken:
            raise ChildProcessError("The other ranks were lost earlier in this run.")
        packed = _pack(work)
        self.broken = True
        try:
            self._await_ranks(world.timeout_seconds)
            settings = {"gpu": world.gpu, "precision": world.precision}
            settings["timeout_seconds"] = world.timeout_seconds
            order = {"world": settings, "plugins": list(self.plugins)}
            self._tell(json.dumps({**order, "float64": torch.get_default_dtype() == torch.float64}))
            with _process_group(self.store, self._calls, world):
                dist.broadcast_object_list([packed])
                del packed
                results: list[Any] = [None] * self.size
                own = (mine or work)(world)
                dist.gather_object(None, results)
        except Diverged:
            self.broken = False
            raise
        except RuntimeError as error:
            if cause := self._casualty(error):
                raise cause from error
            raise
        self.broken = False
        return [own, *map(_unpack, results[1:])]

    def dismiss(self, result: object = None) -> None:
        """Let the followers go, with a value for them to return."""
        with suppress(RuntimeError):
            self.store.set("result", cloudpickle.dumps(result))
            self._tell("null")
            deadline = time.monotonic() + (0 if self.broken else 30)
            while self.store.add("left", 0) < self.size - 1 and time.monotonic() < deadline:
                time.sleep(0.02)  # the store may live in this process

    def _tell(self, order: str) -> None:
        self._calls += 1
        self.store.set(f"order/{self._calls}", order)

    def _await_ranks(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (cause := self._known_failure()):
            if self.store.add("waiting", 0) >= (self.size - 1) * (self._calls + 1):
                return
            if time.monotonic() > deadline:
                raise ChildProcessError(f"Some ranks did not report within {seconds:g} seconds.")
            time.sleep(0.01)
        raise cause

    def _known_failure(self) -> Exception | None:
        if self.store.check(["failure"]):
            kind, message = json.loads(self.store.get("failure"))
            return InputError(message) if kind == "input" else ChildProcessError(message)
        for rank, process in enumerate(self.processes, 1):
            if (code := process.poll()) is not None:
                how = f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
                return ChildProcessError(f"Rank {rank} of {self.size} ended {how}.")
        return None

    def _casualty(self, error: RuntimeError) -> Exception | None:
        """Why a collective failed, or None if the error is this rank's own."""
        if not _lost_contact(error):
            return None
        deadline = time.monotonic() + _GRACE_SECONDS
        with suppress(RuntimeError):
            while time.monotonic() < deadline:
                if cause := self._known_failure():
                    return cause
                time.sleep(0.02)
        first_line = str(error).splitlines()[0][:200]
        return ChildProcessError(f"Another rank died or stopped answering: {first_line}")


def follow(store: Store, rank: int, size: int, local_rank: int) -> Any:
    """A follower's side. It returns what rank 0 dismisses it with."""
    call = 0
    loaded: list[str] = []
    try:
        while True:
            call += 1
            store.add("waiting", 1)
            store.wait([f"order/{call}"], FOREVER)
            if (order := json.loads(store.get(f"order/{call}"))) is None:
                result = cloudpickle.loads(store.get("result"))
                store.add("left", 1)
                return result
            if order["plugins"] != loaded:  # the work refers to their classes
                discover(loaded := order["plugins"])
            torch.set_default_dtype(torch.float64 if order["float64"] else torch.float32)
            world = World(rank=rank, size=size, local_rank=local_rank, **order["world"])
            with suppress(Diverged), _process_group(store, call, world):
                box = [b""]
                dist.broadcast_object_list(box)
                dist.gather_object(_pack(_unpack(box.pop())(world)))
    except Exception as error:
        if not _lost_contact(error):
            kind = "input" if isinstance(error, InputError) else "other"
            if kind == "other":
                traceback.print_exc()
            with suppress(RuntimeError):
                message = f"Rank {rank} of {size} failed: {type(error).__name__}: {error}"
                store.set("failure", json.dumps([kind, message]))
        # Only the end of the process is sure to free the ranks that wait for this one.
        os._exit(1)
    finally:
        torch.set_default_dtype(torch.float32)


def _lost_contact(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    )


@contextmanager
def _process_group(store: Store, call: int, world: World) -> Iterator[None]:
    if world.gpu:
        torch.cuda.set_device(world.device)
    hook = sys.excepthook
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if world.gpu else "gloo",
        store=PrefixStore(f"group/{call}", store),
        rank=world.rank,
        world_size=world.size,
        timeout=timedelta(seconds=world.timeout_seconds),
    )
    _last_group[:] = [dist.group.WORLD]
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook  # torch wraps it for each group


def _pack(value: object) -> bytes:
    """Through torch.save, which sends views of one tensor once."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer, pickle_module=cloudpickle)
    except Exception as error:
        raise Unshareable(str(error)) from error
    return buffer.getvalue()


def _unpack(packed: bytes) -> Any:
    """The bytes come from another rank of this run, never from a file."""
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)
