"""A Ray or Spark session that paramhub had to start: it lasts until the last cluster on it closes."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class SharedSession:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users, self._ours = 0, False
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def acquire(
        self, active: Callable[[], bool], start: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> Iterator[bool]:
        """Enters `start()` unless a session is active, and yields whether it is ours. The user's is never ended."""
        with self._lock:
            if not active():
                self._cleanup.enter_context(_keeping_signal_handlers(start))
                self._ours = True
            self._users += 1
        try:
            yield self._ours
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._ours = False
                    self._cleanup.close()


@contextlib.contextmanager
def _keeping_signal_handlers(start: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """Ray and Spark install handlers of their own, and leave them behind."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with start():
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
        yield
