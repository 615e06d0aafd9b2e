"""Reads the cold rows that workers have hinted at, beside the rounds and under no lock."""

import contextlib
import threading
from collections.abc import Callable

from paramhub._core import memory
from paramhub._store.pager import Pager
from paramhub._store.paging import ColdRows


class ReadAhead:
    def __init__(self, pager: Pager, alone: Callable[[Callable[[], None]], None]) -> None:
        """`alone` calls a function while no request or round runs."""
        self._pager, self._alone = pager, alone
        self._members: list[int] = []  # one for each read that is under way
        self._ended = threading.Condition()

    def start(self, member: int, all_cold: list[ColdRows]) -> None:
        with self._ended, contextlib.suppress(RuntimeError):  # Without a thread, the pull itself reads the rows.
            memory.require_for_thread()
            threading.Thread(target=self._read, args=(member, all_cold), name="paramhub reader", daemon=True).start()
            self._members.append(member)

    def wait(self, member: int) -> None:
        """Call it before the read that was hinted at, which would otherwise fetch the same rows again."""
        with self._ended:
            self._ended.wait_for(lambda: member not in self._members)

    def _read(self, member: int, all_cold: list[ColdRows]) -> None:
        try:
            with contextlib.suppress(ConnectionError, MemoryError):  # A fault of the disk will show in the pull.
                for cold in all_cold:
                    self._pager.fetch(cold, needed=False)
                self._alone(self._pager.settle)
        finally:
            with self._ended:
                self._members.remove(member)
                self._ended.notify_all()
