"""Sends the streamed outputs of replies, a piece at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paramhub._core import memory
from paramhub._protocol.queries import PIECE, Reply
from paramhub._store.arrays import Bytes, Floats
from paramhub._store.reading import Piece
from paramhub._transport.channel import Channel
from paramhub._transport.memory import Buffer, Memory
from paramhub._transport.sockets import is_nearby

_RINGS = 4  # of a server, each with up to 12 MB
# Pieces start on a cache line. The first line stays empty: NumPy's large arrays start 16 bytes into a page, and AMD's
# processors copy three times as slowly to a place that is just past the source's place in its page.
_LINE = 16  # values
_READY = np.zeros(1, np.uint8)
_NO_ROOM = Buffer(np.empty(0, np.float32))


class Rings:
    """A server's few buffers in a file, from which the system sends pieces without a copy."""

    def __init__(self) -> None:
        file = Memory(share=True)
        self.descriptor = file.descriptor
        self._free = [(file.region(), _NO_ROOM) for _ in range(0 if file.descriptor is None else _RINGS)]

    @contextlib.contextmanager
    def lend(self, values: int) -> Iterator[Buffer | None]:
        """Gives None if all are in use, or if memory is short. The client must have read all before the block ends."""
        try:
            region, ring = self._free.pop()
        except IndexError:
            yield None
            return
        try:
            if len(ring.array) < values and memory.is_plentiful():
                with contextlib.suppress(MemoryError):
                    region.used = 0
                    ring = region.take(values, ring.array.dtype)
            yield ring.part(0, values) if len(ring.array) >= values else None
        except BaseException:  # The system may yet send from these pages, so the next reply gets new ones.
            region.release()
            ring = _NO_ROOM
            raise
        finally:
            self._free.append((region, ring))


class Outbox:
    """One connection's streamed replies.

    With a ring, each piece is made in its next place, which is free again once the client's receipts have covered it.
    Without one, each piece is copied to the socket from the same place. That is so for TLS, which must see the bytes,
    and for a long path, where receipts would take too long.
    """

    def __init__(self, channel: Channel, rings: Rings, fill: Callable[[Piece, Floats], None]) -> None:
        self._channel, self._rings, self._fill = channel, rings, fill

    def send(self, reply: Reply, parts: Sequence[tuple[Bytes, list[Piece] | None, bool]]) -> None:
        """Sends a reply, and then its parts.

        Args:
            parts: Each has an array, the pieces that are yet to fill it, and whether it goes by the socket.
        """
        streamed = [(array, pieces) for array, pieces, inline in parts if pieces and inline]
        sizes = [piece.size for _, pieces in streamed for piece in pieces]
        total, largest = sum(sizes), max(sizes, default=0)
        window = 4 * largest + 3 * PIECE  # bytes that may be unread; a receipt can come a `PIECE` late
        # Besides the unread pieces, a ring has a gap after each, and one at its end.
        values = min(total, window // 4 + largest) + _LINE * (len(sizes) + 1)
        with self._rings.lend(values) if sizes and self._may_use_ring else contextlib.nullcontext() as ring:
            reply.receipts = len(range(window, 4 * total, PIECE)) + 1 if ring else 0
            self._channel.announce(reply)
            if ring:
                places = self._places_in(ring, sizes, window)
            else:
                spare = max((array for array, _ in streamed), key=len, default=_READY[:0]).view(np.float32)
                places = (Buffer(spare[:size]) for size in sizes)
            for array, pieces, inline in parts:
                if not pieces:
                    self._channel.send_array(array)
                elif inline:
                    for piece in pieces:
                        self._fill(piece, (place := next(places)).array)
                        self._channel.send_array(place.sendable(self._rings.descriptor))
                else:
                    self._share(pieces, array.view(np.float32))
            if ring:
                self._await_receipt()

    @functools.cached_property
    def _may_use_ring(self) -> bool:
        return not self._channel.is_encrypted and is_nearby(self._channel.socket)

    def _places_in(self, ring: Buffer, sizes: list[int], window: int) -> Iterator[Buffer]:
        at, unread = _LINE, 0
        for size in sizes:
            at, unread = at if at + size <= len(ring.array) else _LINE, unread + 4 * size
            while unread > window:
                self._await_receipt()
                unread -= PIECE
            yield ring.part(at, at + size)
            at += size + -size % _LINE

    def _share(self, pieces: list[Piece], out: Floats) -> None:
        """Fills an output in the client's memory, and sends a byte for each piece."""
        for piece in pieces:
            self._fill(piece, out[: piece.size])
            self._channel.send_array(_READY)
            out = out[piece.size :]

    def _await_receipt(self) -> None:
        self._channel.receive_into(np.empty(1, np.uint8))
