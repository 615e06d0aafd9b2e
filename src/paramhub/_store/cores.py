"""Shares large passes among the cores."""

import bisect
import collections
import contextlib
import ctypes
import functools
import itertools
import math
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

from paramhub._core import memory
from paramhub._core.cpus import usable_cores

_T = TypeVar("_T")
Parts = Literal["fixed", "large"] | int
_GRAIN = 1 << 18  # A part pays off from this many consecutive values on.
_LARGE_PART, _MOST_PARTS = 8 * _GRAIN, 64
SLICES = 64  # Some passes cut each parameter into this many slices, and a part is the same range of them in all.
JUMP = 64  # A jump to a random row takes as long as this many consecutive values.
_current_core = ctypes.PyDLL(None).sched_getcpu


def in_parts(work: Callable[[int, int], _T], count: int, values_each: float = 1, parts: Parts = "fixed") -> list[_T]:
    """Calls `work(start, stop)` on parts of `range(count)` at the same time. It must release the GIL.

    Args:
        parts: "fixed" ones are the same on every machine. "large" is for items that take equally long: as handing a
            part over costs time, a thread gets more than one only if all stay large. A number sets the most.
    """
    if count < 2 or count * values_each < 2 * _GRAIN or parts == 1:
        return [work(0, count)]
    if parts == "large":
        parts = min(threads() * max(int(count * values_each) // (_LARGE_PART * threads()), 1), _MOST_PARTS)
    return Pass(work, count, values_each, _MOST_PARTS if parts == "fixed" else parts).run()


class Pass(Generic[_T]):
    """The parts of `in_parts`, for a caller that lets other threads wait for the first of them."""

    def __init__(
        self, work: Callable[[int, int], _T], count: int, values_each: float = 1, most: int = _MOST_PARTS
    ) -> None:
        number = max(min(int(count * values_each) // _GRAIN, count, most), 1)
        self._edges = [count * part // number for part in range(number + 1)]
        self._parts = [_Part(work, start, stop) for start, stop in itertools.pairwise(self._edges)]

    def run(self, in_order: bool = False) -> list[_T]:
        """Unless `in_order`, helpers take parts from the back, so that a core mostly gets the same data again."""
        waiting = collections.deque(self._parts)
        try:
            _helpers().offer(waiting.popleft if in_order else waiting.pop, min(threads(), len(waiting)) - 1)
            _work_through(waiting.popleft)
        finally:
            for part in self._parts:  # No other thread may still be writing when this returns, even after Ctrl-C.
                part.finish()
        return [part.result() for part in self._parts]

    def finish_span(self, start: int, stop: int) -> None:
        """Does the work on `range(start, stop)` in this thread, or waits for the threads that are at it."""
        for part in self._parts[max(bisect.bisect(self._edges, start) - 1, 0) : bisect.bisect_left(self._edges, stop)]:
            part.finish()
            part.result()


class _Part(Generic[_T]):
    """A part of the work, done by the first thread that comes to it. So the caller never waits for a busy core."""

    def __init__(self, work: Callable[[int, int], _T], start: int, stop: int) -> None:
        self._work: Callable[[], _T] | None = functools.partial(work, start, stop)
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def finish(self) -> None:
        with self._lock:
            work, self._work = self._work, None
            try:
                if work:
                    self._value = work()
            except Exception as error:
                self._error = error
            del work  # The work holds views of a table, which would keep that from growing in place.

    def result(self) -> _T:
        if self._error:
            raise self._error
        return self._value


def _work_through(take: Callable[[], _Part[Any]]) -> None:
    with contextlib.suppress(IndexError):  # No part is left.
        while True:
            take().finish()


class _Helpers:
    """Threads that take parts. Each is started when there is first work for it."""

    def __init__(self) -> None:
        self._offers: queue.SimpleQueue[Callable[[], _Part[Any]]] = queue.SimpleQueue()
        self._started: list[int] = []  # their ids in the system
        self._avoided = -1  # the core that the first of them may not use

    def offer(self, take: Callable[[], _Part[Any]], wanted: int) -> None:
        with contextlib.suppress(RuntimeError):  # An update must still be applied if no more threads can be started.
            while len(self._started) < wanted:
                memory.require_for_thread()
                (thread := threading.Thread(target=self._help, name="paramhub helper", daemon=True)).start()
                self._started.append(thread.native_id or 0)
        if wanted and self._started:
            self._keep_apart()
        for _ in range(min(wanted, len(self._started))):
            self._offers.put(take)

    def _keep_apart(self) -> None:
        """Keeps the first helper off the caller's core. Among many helpers, the place of one matters little.

        On a busy host, Linux often wakes a thread on its waker's core, and leaves it there while another core is idle.
        """
        if (core := _current_core()) != self._avoided:
            self._avoided = core
            with contextlib.suppress(OSError):  # A sandbox may refuse this, or no other core may be allowed any more.
                os.sched_setaffinity(self._started[0], os.sched_getaffinity(0) - {core})

    def _help(self) -> None:
        while True:
            _work_through(self._offers.get())


@functools.cache
def threads() -> int:
    """The threads that share a pass, with the caller's. Under `ulimit -v` they are few, as each maps a stack."""
    return min(usable_cores(), _MOST_PARTS if memory.addresses()[0].bytes == math.inf else 4)


_helpers = functools.cache(_Helpers)
os.register_at_fork(after_in_child=_helpers.cache_clear)
