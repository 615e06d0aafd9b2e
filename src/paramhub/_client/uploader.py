"""Sends a step's large pushes ahead of the step, while the worker goes on computing."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np

from paramhub._core import memory
from paramhub._protocol.queries import INBOX_BITS, PARTS_INBOX, PIECE
from paramhub._transport.link import Link

Targets = list[list[Link]]  # for each shard, the links to its replicas that share no memory
WORTH_UPLOADING = PIECE // 2  # bytes at a time
_LEAST_LEAD = 0.002  # If the last step came sooner after its first large push, a thread would cost more than it saves.
_IDLE_SECONDS = 5.0  # The thread ends after this long without work.


class Uploader:
    """Copies parts of a step buffer to the servers' inboxes, piece by piece in a thread.

    An upload stages nothing. It only spares the `Stage` the sending of those bytes, so giving it up is always right:
    the step then travels whole. Callers hold the router's lock.
    """

    def __init__(self, find_targets: Callable[[], Targets]) -> None:
        self._find_targets = find_targets
        self._targets: Targets | None = None  # None until this step's first large push, and empty once given up
        self._ends: dict[int, int] = {}  # of what `append` has sent to each shard in this step
        self._began, self._lead = 0.0, _LEAST_LEAD  # the time of that push, and the seconds from it to the last step
        self._rest = self._next_rest = 0  # steps without uploads
        self._changed = threading.Condition()  # guards the rest
        self._pieces: collections.deque[tuple[Link, int, np.ndarray]] = collections.deque()
        self._sending: Link | None = None
        self._has_thread = False
        self._links_are_free = True  # False from a request until its reply, as a server then reads nothing

    def is_wanted(self, shards: int) -> bool:
        """Whether pushes that are laid out for this many shards should be uploaded."""
        if self._targets is None:
            self._began, self._ends = time.monotonic(), {}
            found = [] if self._rest or self._lead < _LEAST_LEAD else self._find_targets()
            self._targets = found if any(found) else []
            for links in self._targets:
                for link in links:
                    link.has_uploads = True
        return len(self._targets) == shards

    def add(self, shard: int, address: int, values: np.ndarray) -> None:
        """Sends flat values to this address in a shard's inboxes. They must not change before the step's end."""
        if not (self._targets and (links := self._targets[shard])):
            return
        data = values.view(np.uint8)
        with self._changed:
            for start in range(0, len(data), PIECE):
                self._pieces.extend((link, address + start, data[start : start + PIECE]) for link in links)
            self._changed.notify_all()
            with contextlib.suppress(RuntimeError):
                if not self._has_thread:
                    memory.require_for_thread()
                    threading.Thread(target=self._send, name="paramhub uploader", daemon=True).start()
                    self._has_thread = True
        if not self._has_thread:
            self.give_up()

    def append(self, shard: int, values: np.ndarray) -> int:
        """Like `add`, for an array that needs no certain place. Returns its address."""
        self.add(shard, address := self._ends.get(shard, PARTS_INBOX << INBOX_BITS), values)
        self._ends[shard] = address + values.nbytes + -values.nbytes % 64
        return address

    def finish(self) -> None:
        """Waits until all pieces have left, or their links have failed. No request may be unanswered."""
        if self._began:
            self._began, self._lead = 0.0, time.monotonic() - self._began
        if self._targets:
            with self._changed:
                self._changed.wait_for(lambda: not (self._pieces or self._sending))

    def pause(self) -> None:
        """Lets a request go ahead of the pieces that are left."""
        self._links_are_free = False
        if self._has_thread:
            with self._changed:
                self._changed.wait_for(lambda: not self._sending)

    def resume(self) -> None:
        self._links_are_free = True
        if self._pieces:
            with self._changed:
                self._changed.notify_all()

    def give_up(self) -> None:
        """Has this step travel whole."""
        for links in self._targets or ():
            for link in links:
                link.has_uploads = False
        self._targets = []
        with self._changed:
            self._pieces.clear()

    def abort(self) -> None:
        """Call it before the links are closed."""
        self.give_up()
        with self._changed:
            if self._sending:
                self._sending.cut()
            self._changed.wait_for(lambda: not self._sending)
        self._links_are_free = True

    def note_waste(self) -> None:
        """Gives up, as the worker has changed what had left. It rests for twice as many steps each time in a row."""
        if self._targets:
            self._rest = self._next_rest = 2 * self._next_rest + 2
        self.give_up()

    def end_step(self) -> None:
        if self._targets:
            self._next_rest = 0
            self.give_up()
        self._targets, self._rest = None, max(self._rest - 1, 0)

    def _send(self) -> None:
        while piece := self._next_piece():
            piece[0].upload(*piece[1:])

    def _next_piece(self) -> tuple[Link, int, np.ndarray] | None:
        with self._changed:
            self._sending = None
            if not (self._pieces and self._links_are_free):
                self._changed.notify_all()
            while not (self._pieces and self._links_are_free):
                if not self._changed.wait(_IDLE_SECONDS) and not self._pieces:
                    self._has_thread = False
                    return None
            self._sending = (piece := self._pieces.popleft())[0]
            return piece
