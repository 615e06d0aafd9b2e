"""Sends a step's large pushes ahead of the step, while the worker goes on computing."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable

import numpy as np

from paramhub._core import memory
from paramhub._protocol.queries import INBOX_BITS, PARTS_INBOX, PIECE
from paramhub._transport.link import Link
from paramhub._transport.sealing import KEY_BYTES

Targets = list[list[Link]]  # for each shard, the links to its replicas that share no memory
_Piece = tuple[Link, bytes, int, np.ndarray]  # a link, and the arguments of its `upload`
WORTH_UPLOADING = PIECE // 2  # bytes at a time
# Uploads pay only if a step comes this long after its first large push, as the thread and the sealing take time.
_LEAST_LEAD, _LEAD_A_BYTE = 0.002, 1e-9
_IDLE_SECONDS = 5.0  # The thread ends after this long without work.


class Uploader:
    """Copies parts of a step buffer to the servers' inboxes, piece by piece in a thread.

    An upload stages nothing. It only spares the `Stage` the sending of those bytes, so giving it up is always right:
    the step then travels whole. Each byte that is uploaded must be part of the step, or else be given up.
    Callers hold the router's lock.
    """

    def __init__(self, find_targets: Callable[[], Targets]) -> None:
        self._find_targets = find_targets
        self._targets: Targets | None = None  # None until this step's first large push, and empty once given up
        self._ends: dict[int, int] = {}  # of what `append` has sent to each shard in this step
        self._began = 0.0  # the time of that push
        self._pays = True  # as the last step has shown
        self._rest = self._next_rest = 0  # steps without uploads
        self._changed = threading.Condition()  # guards the rest
        self._pieces: collections.deque[_Piece] = collections.deque()
        self._sending: Link | None = None
        self._thread: threading.Thread | None = None
        self._links_are_free = True  # False from a request until its reply, as a server then reads nothing

    def is_wanted(self, shards: int) -> bool:
        """Whether pushes that are laid out for this many shards should be uploaded."""
        if self._targets is None:
            self._began, self._ends = time.monotonic(), {}
            found = [] if self._rest or not self._pays else self._find_targets()
            self._targets = found if any(found) else []
            for links in self._targets:
                for link in links:
                    link.upload_key = os.urandom(KEY_BYTES)
        return len(self._targets) == shards

    def add(self, shard: int, address: int, values: np.ndarray) -> None:
        """Sends flat values to this address in a shard's inboxes. They must not change before the step's end."""
        if not (self._targets and (links := self._targets[shard])):
            return
        data = values.view(np.uint8)
        with self._changed:
            for start in range(0, len(data), PIECE):
                piece = address + start, data[start : start + PIECE]
                self._pieces.extend((link, link.upload_key, *piece) for link in links)
            self._changed.notify_all()
            with contextlib.suppress(RuntimeError):
                if not self._thread:
                    memory.require_for_thread()
                    (thread := threading.Thread(target=self._send, name="paramhub uploader", daemon=True)).start()
                    self._thread = thread
        if not self._thread:
            self.give_up()

    def append(self, shard: int, values: np.ndarray) -> int:
        """Like `add`, for an array that needs no certain place. Returns its address."""
        self.add(shard, address := self._ends.get(shard, PARTS_INBOX << INBOX_BITS), values)
        self._ends[shard] = address + values.nbytes + -values.nbytes % 64
        return address

    def finish(self, nbytes: int = 0) -> None:
        """Waits until all pieces of a step of this size have left, or their links have failed.

        No request may be unanswered.
        """
        if self._began:
            self._began, self._pays = 0.0, time.monotonic() - self._began >= _LEAST_LEAD + _LEAD_A_BYTE * nbytes
        if self._targets:
            with self._changed:
                self._changed.wait_for(lambda: not (self._pieces or self._sending))

    def pause(self) -> None:
        """Lets a request go ahead of the pieces that are left."""
        self._links_are_free = False
        if self._thread:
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
                link.upload_key = b""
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

    def _next_piece(self) -> _Piece | None:
        with self._changed:
            if self._thread is not threading.current_thread():  # Its start was interrupted.
                return None
            self._sending = None
            if not (self._pieces and self._links_are_free):
                self._changed.notify_all()
            while not (self._pieces and self._links_are_free):
                if not self._changed.wait(_IDLE_SECONDS) and not self._pieces:
                    self._thread = None
                    return None
            self._sending = (piece := self._pieces.popleft())[0]
            return piece
