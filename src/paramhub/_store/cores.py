"""Passes over large tensors are bound by what one core can draw from memory, so they are shared among a few."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_GRAIN = 1 << 21  # values that are worth a thread
_MOST_THREADS = 4


def in_parts(work: Callable[[int, int], _T], count: int, values_each: int = 1) -> list[_T]:
    """Calls `work(start, stop)` on parts of `range(count)` at the same time. It must release the GIL."""
    if count * values_each < 2 * _GRAIN:
        return [work(0, count)]
    parts = min(count * values_each // _GRAIN, len(os.sched_getaffinity(0)), _MOST_THREADS)
    edges = [count * part // parts for part in range(parts + 1)]
    with ThreadPoolExecutor(parts) as threads:
        others = threads.map(work, edges[1:-1], edges[2:])
        return [work(0, edges[1]), *others]
