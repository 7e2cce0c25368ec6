"""Reading ahead in worker processes, with torch's `DataLoader`."""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from robust_transfer.errors import InputError

T = TypeVar("T")
_MOST_DEFAULT_WORKERS = 8
_SECONDS_TO_SAVE = 60


def default_workers(ranks: int = 1) -> int:
    """Each rank's share of the cores. Only Linux can fork safely, so other systems get none."""
    if sys.platform != "linux":
        return 0
    return min(_MOST_DEFAULT_WORKERS, len(os.sched_getaffinity(0)) // ranks)


class ReadAhead(DataLoader[T]):
    """Yields `read(number)` for each of the numbers, in their order.

    An `InputError` in a worker, such as a damaged file, is raised with its own short message.
    """

    def __init__(
        self, read: Callable[[int], T], numbers: Iterable[int], workers: int, again: bool = False
    ) -> None:
        """`again` keeps the workers between passes."""
        workers = 0 if multiprocessing.current_process().daemon else workers  # it may not fork
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            super().__init__(
                _Calls(read),
                batch_size=None,
                sampler=numbers,
                num_workers=workers,
                collate_fn=_unchanged,
                worker_init_fn=_outlast_signals,
                multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
                generator=torch.Generator(),  # or it would draw from the global one
                persistent_workers=again and workers > 0,
            )

    def __iter__(self) -> Iterator[T]:  # type: ignore[override]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return _raising(super().__iter__())


class _Calls(Dataset[Any]):
    def __init__(self, read: Callable[[int], Any]) -> None:
        self.read = read

    def __getitem__(self, number: int) -> Any:
        try:
            return self.read(number)
        except InputError as error:  # torch would put a traceback into its message
            return InputError(str(error))


def _raising(items: Iterator[Any]) -> Iterator[Any]:
    try:
        for item in items:
            if isinstance(item, InputError):
                raise item
            yield item
    finally:
        del items  # a traceback would keep the workers alive


def _unchanged(item: Any) -> Any:
    return item


def _outlast_signals(_: int) -> None:
    """Terminals and schedulers signal every process. Workers must live until the run has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: signal.alarm(_SECONDS_TO_SAVE))
