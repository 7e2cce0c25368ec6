"""Running many replicates in turns, so that their training requests can be solved in one batch.

Each call gets a thread, but only as a stack to pause on: one of them runs at a time, and always in
the same order. So the calls need no locks, and keep their own global random state.
"""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import torch

from robust_transfer.randomness import isolated

T = TypeVar("T")
Ask = Callable[[Any], Any]


class _Abandoned(BaseException):
    """Unwinds a paused call after another has failed."""


class _Call:
    def __init__(self, work: Callable[[Ask], Any]) -> None:
        self.finished = False
        self.latest: Any = None
        """Its open request, or in the end its result."""
        self._work, self._thread = work, Thread(target=self._run, daemon=True)
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._news: SimpleQueue[tuple[bool, Any, BaseException | None]] = SimpleQueue()

    def advance(self, answer: Any) -> None:
        """Let it run up to its next request, or to its end."""
        self._answers.put(answer) if self._thread.ident else self._thread.start()
        self.finished, self.latest, error = self._news.get()
        if error:
            raise error

    def abandon(self) -> None:
        if self._thread.ident:
            self._answers.put(_Abandoned)
            self._thread.join()

    def _run(self) -> None:
        try:
            self._news.put((True, self._work(self._ask), None))
        except BaseException as error:
            self._news.put((True, None, error))

    def _ask(self, request: Any) -> Any:
        with isolated(0):
            self._news.put((False, request, None))
            answer = self._answers.get()
        if answer is _Abandoned:
            raise _Abandoned
        return answer


def in_lockstep(
    works: Sequence[Callable[[Ask], T]], serve: Callable[[list[Any]], Sequence[Any]]
) -> list[T]:
    """Call each work with a function `ask`. Once all are waiting in it, `serve` answers them."""
    calls = [_Call(work) for work in works]
    waiting, threads = calls, torch.get_num_threads()
    answers: Sequence[Any] = [None] * len(calls)
    with isolated(0):
        try:
            while waiting:
                torch.set_num_threads(1)  # or every call would start a pool of its own
                for call, answer in zip(waiting, answers, strict=True):
                    call.advance(answer)
                torch.set_num_threads(threads)
                waiting = [call for call in waiting if not call.finished]
                answers = serve([call.latest for call in waiting]) if waiting else ()
        finally:
            torch.set_num_threads(threads)
            for call in calls:
                call.abandon()
    return [call.latest for call in calls]
