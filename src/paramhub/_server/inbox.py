"""A connection's memory for the arrays that come by its socket."""

import weakref

import numpy as np

from paramhub._core import limits
from paramhub._protocol.queries import INBOX_BITS, INBOXES
from paramhub._store.arrays import Bytes, zeros
from paramhub._transport.sealing import seal

_FRESH = 1 << 16  # up to this size, new memory is as quick as used
_KEPT = 4 + INBOXES
_KEPT_BYTES, _IDLE = 1 << 26, 8  # A block above this size is given back once this many requests have not needed it.


class Blocks:
    """Touching new pages costs more than filling them, so a block is used again once no view of it is left."""

    def __init__(self) -> None:
        self._pool: list[tuple[Bytes, weakref.ref[Bytes], int]] = []  # each block with the request that last had it
        self._requests = 0

    @property
    def counts_requests(self) -> bool:
        """Whether a large block waits to be given back."""
        return any(len(block) > _KEPT_BYTES for block, _, _ in self._pool)

    def count_request(self) -> None:
        if self._pool:
            idle = self._requests - _IDLE
            self._pool = [each for each in self._pool if len(each[0]) <= _KEPT_BYTES or each[2] > idle]
        self._requests += 1

    def take(self, size: int) -> Bytes:
        """Returns at least this many bytes."""
        if size <= _FRESH:
            return np.empty(size, np.uint8)
        free = (
            at for at, (block, lent, _) in enumerate(self._pool) if lent() is None and size <= len(block) <= 4 * size
        )
        at = next(free, None)
        block = zeros(size + size // 8, np.uint8) if at is None else self._pool.pop(at)[0]
        loan = np.frombuffer(block.data, np.uint8)
        self._pool = [*self._pool[1 - _KEPT :], (block, weakref.ref(loan), self._requests)]
        return loan

    def forget(self, loan: Bytes) -> None:
        self._pool = [each for each in self._pool if each[1]() is not loan]

    def clear(self) -> None:
        self._pool = []


class Inboxes:
    """What a client has uploaded for its next step. Its `Stage` names these bytes as if they were shared memory."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._boxes: dict[int, Bytes] = {}
        self._ends: dict[int, int] = {}  # of what has come to each box
        self._last_ends: dict[int, int] = {}  # in the last step, which the next is likely to equal

    @property
    def are_empty(self) -> bool:
        return not self._ends

    def room_for(self, address: int, size: int) -> Bytes | None:
        """Where an upload goes, or None if there is no memory. The step is then refused when it is staged."""
        number, start = divmod(address, 1 << INBOX_BITS)
        follows = not start or 0 <= start - self._ends.get(number, -64) < 64  # Arrays begin on a cache line.
        if not follows or number >= INBOXES or start + size > limits.REQUEST_BYTES:
            raise ConnectionError("an upload is out of place")
        self._ends[number] = start + size
        if (box := self._boxes.pop(number, None if start else np.empty(0, np.uint8))) is None:
            return None
        if start + size > len(box):
            self._blocks.forget(earlier := box)
            try:
                box = self._blocks.take(max(start + size, 2 * start, self._last_ends.get(number, 0)))
            except MemoryError:
                return None
            box[: min(start, len(earlier))] = earlier[:start]
        self._boxes[number] = box
        return box[start : start + size]

    def unseal(self, key: bytes) -> None:
        for number, box in self._boxes.items():
            seal(key, number << INBOX_BITS, box[: self._ends[number]], box)

    def view(self, address: int, size: int) -> Bytes:
        number, start = divmod(address, 1 << INBOX_BITS)
        if start + size > self._ends.get(number, -1):
            raise ValueError("a request names memory that is not shared")
        if number not in self._boxes:
            raise MemoryError(f"no memory for {self._ends[number]:,} bytes")
        return self._boxes[number][start : start + size]

    def end_step(self) -> None:
        """The staged step now owns the boxes. If it has travelled whole, they are freed."""
        if self._ends:
            self._boxes, self._ends, self._last_ends = {}, {}, self._ends
