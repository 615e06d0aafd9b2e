"""The lock of a server's state: readers go in together, a writer alone, and each waits until its condition holds."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np


class ReadWriteLock:
    """A writer whose condition holds goes before new readers, so that reads cannot hold the rounds up for long."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._changed = threading.Condition(self._mutex)
        self._readers = self._waiting = 0
        self._writing = self._closed = False
        # The same flag for kernels that hold the GIL. While it is 0, they may read without the lock.
        self.writing = np.zeros(1, np.int64)

    def acquire_read(self, ready: Callable[..., object], *args: Any) -> None:
        with self._mutex:
            while self._writing or not ready(*args):
                self._wait()
            self._readers += 1

    def release_read(self) -> None:
        with self._mutex:
            self._readers -= 1
            if self._writing and not self._readers:
                self._changed.notify_all()

    def acquire_write(self, ready: Callable[..., object] = lambda: True, *args: Any) -> None:
        with self._mutex:
            while self._writing or not ready(*args):
                self._wait()
            self._writing = self.writing[0] = True
            while self._readers:
                self._wait()

    def release_write(self) -> None:
        with self._mutex:
            self._writing = self.writing[0] = False
            if self._waiting:
                self._changed.notify_all()

    def notify(self) -> None:
        """Call it when a condition has come to hold without a write."""
        with self._mutex:
            self._changed.notify_all()

    def close(self) -> None:
        """Ends every wait, now or later, with `ConnectionError`."""
        with self._mutex:
            self._closed = True
            self._changed.notify_all()

    def _wait(self) -> None:
        if self._closed:
            raise ConnectionError("the server has stopped")
        self._waiting += 1
        self._changed.wait()
        self._waiting -= 1
