"""A lock for many readers and one writer, in which no reader can wait for another for ever."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_FIRST_WAIT, _LONGEST_WAIT = 0.02, 5.0  # seconds


class SharedLock:
    """The writer holds new readers back while the present ones finish, or a busy service would starve it.

    But a present reader may be waiting for a new one, in a thread pool for example. So the writer holds readers back
    only for a short time. Then it lets them in until the slow ones are gone, and tries again for twice as long.
    Readers that were held back get in before the writer's next turn.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._changed = threading.Condition(self._mutex)
        self._readers: dict[object, int] = {}  # The thread of each reader, by a key of its own.
        self._holding_back = self._writer_waits = False
        self._held_back = 0

    def enter(self, key: object) -> None:
        thread = threading.get_ident()
        with self._mutex:
            if self._holding_back and thread not in self._readers.values():
                self._await_writer()
            self._readers[key] = thread

    def leave(self, key: object) -> None:
        with self._mutex:
            self._readers.pop(key, None)
            if self._writer_waits:
                self._changed.notify_all()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            self.enter(key := object())
            yield
        finally:
            self.leave(key)

    @contextlib.contextmanager
    def writing(self, cancelled: Callable[[], bool]) -> Iterator[bool]:
        """Gives True with no reader inside, or False once `cancelled` is true. Call `wake` when that changes."""
        try:
            yield self._await_readers(cancelled)
        finally:
            with self._mutex:
                self._holding_back = self._writer_waits = False
                self._changed.notify_all()

    def is_reading(self) -> bool:
        """Whether the calling thread is."""
        with self._mutex:
            return threading.get_ident() in self._readers.values()

    def wake(self) -> None:
        with self._mutex:
            self._changed.notify_all()

    def _await_writer(self) -> None:
        self._held_back += 1
        try:
            self._changed.wait_for(lambda: not self._holding_back)
        finally:
            self._held_back -= 1
            if not self._held_back:
                self._changed.notify_all()

    def _await_readers(self, cancelled: Callable[[], bool]) -> bool:
        wait, slow = _FIRST_WAIT, set[object]()
        with self._mutex:
            self._changed.wait_for(lambda: not self._held_back)
            self._holding_back = self._writer_waits = True
            while not self._changed.wait_for(lambda: cancelled() or not self._readers, wait):
                slow.update(self._readers)
                self._holding_back = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: cancelled() or slow.isdisjoint(self._readers))
                self._holding_back, wait = True, min(2 * wait, _LONGEST_WAIT)
            return not cancelled()
