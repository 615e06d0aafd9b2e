"""Works on several files at once, so that the disk or the network and the processor are busy at the same time."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from paramhub._core import memory
from paramhub._core.errors import CheckpointError

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_BY_THREAD = 96 << 20  # the addresses that a thread takes: its stack, its heap in glibc, and a file


def overlapped(work: Callable[[_In], _Out], jobs: Iterable[_In], at_once: int = 3, nice: int = 0) -> Iterator[_Out]:
    """Like `map` in threads, but only a few jobs ahead of the reader, which bounds the memory."""
    if memory.addresses()[0].bytes < (at_once + 1) * _BY_THREAD:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(at_once, "paramhub files", _lower_priority, (nice,)) as threads:
        running: collections.deque[Future[_Out]] = collections.deque()
        for job in jobs:
            try:
                running.append(threads.submit(work, job))
            except RuntimeError as error:
                raise CheckpointError(f"cannot start a thread to read or write files: {error}") from None
            if len(running) == at_once:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _lower_priority(nice: int) -> None:
    """On Linux this holds for the calling thread alone."""
    with contextlib.suppress(OSError):
        os.nice(nice)
