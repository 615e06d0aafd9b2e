"""Splits a worker's time into its own computing and paramhub's calls, for the statistics."""

import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter

from paramhub._stats import Recorder
from paramhub._stats.record import Key


class PhaseTimer:
    """All time between `end` and the next `begin` is `worker.compute`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._since, self._ignored = recorder, perf_counter(), 0

    def begin(self) -> None:
        self.end("worker.compute")

    def end(self, key: Key) -> float:
        """Records the time since the last `begin` or `end` under `key`, and returns it."""
        if self._ignored and self._ignored == threading.get_ident():
            return 0.0
        start, self._since = self._since, perf_counter()
        self._recorder.span(key, start, self._since)
        return self._since - start

    @contextlib.contextmanager
    def outside_compute(self, key: Key | None = None) -> Iterator[None]:
        """Keeps a stretch of time out of `worker.compute`, and records it under `key`."""
        self.begin()
        start = self._since
        try:
            yield
        finally:
            self._since = perf_counter()
            if key:
                self._recorder.span(key, start, self._since)

    @contextlib.contextmanager
    def ignoring_this_thread(self) -> Iterator[None]:
        """For a step in the background, during which the worker goes on computing."""
        self._ignored = threading.get_ident()
        try:
            yield
        finally:
            self._ignored = 0
