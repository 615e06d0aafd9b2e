"""Sends the streamed outputs of a connection's replies, a piece at a time."""

from collections.abc import Callable

import numpy as np

from paramhub._protocol.queries import PIECE
from paramhub._store.arrays import Floats
from paramhub._store.reading import Piece
from paramhub._transport.channel import Channel
from paramhub._transport.memory import Buffer, Memory
from paramhub._transport.sockets import is_nearby

# At most a window of bytes is on its way unread. The ring has room for those, and for the gaps between the pieces.
_WINDOW, _RING = 4 * PIECE, 6 * PIECE
# Pieces start on a cache line. The first line stays empty: NumPy's large arrays start 16 bytes into a page, and AMD's
# processors copy three times as slowly to a place that is just past the source's place in its page.
_LINE = 16  # values
_READY = np.zeros(1, np.uint8)


class Outbox:
    """Pieces for a socket are made in a ring in a file, from which the system sends them without a copy.

    A place in the ring is free again only once the client has read it, which its receipts or its next request show.
    There is no file for TLS, which must see the bytes, or for a long path, where receipts would take too long. Each
    piece is then copied out of the same place.
    """

    def __init__(self, channel: Channel, fill: Callable[[Piece, Floats], None]) -> None:
        self._channel, self._fill = channel, fill
        self._memory = Memory(share=False)
        self._region, self._ring = self._memory.region(), Buffer(np.empty(0, np.float32))
        self._at = self._unread = 0  # the next place in the ring, and the bytes that no receipt has covered

    def reserve(self, nbytes: int) -> None:
        """Makes room for a reply that may stream this many bytes by the socket, or raises `MemoryError`."""
        if not len(self._ring.array):
            self._memory = Memory(share=not self._channel.is_encrypted and is_nearby(self._channel.socket))
            self._region = self._memory.region()
        values = _LINE + min(nbytes + nbytes // 64, _RING - 4 * _LINE if self._has_file else PIECE) // 4
        if values > len(self._ring.array):
            self._region.used = 0
            self._ring = self._region.take(values, self._ring.array.dtype)

    def begin(self, nbytes: int) -> int:
        """Starts a reply that streams this many bytes by the socket. Returns its `receipts`."""
        self._at, self._unread = _LINE, 0
        return len(range(_WINDOW, nbytes, PIECE)) if self._has_file else 0

    def send(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._at + piece.size > len(self._ring.array):
                self._at = _LINE
            room = self._ring.part(self._at, self._at + piece.size)
            if self._has_file:
                self._at, self._unread = self._at + piece.size + -piece.size % _LINE, self._unread + room.array.nbytes
            while self._unread > _WINDOW:
                self._channel.receive_into(np.empty(1, np.uint8))
                self._unread -= PIECE
            self._fill(piece, room.array)
            self._channel.send_array(room.sendable(self._memory.descriptor))

    def share(self, pieces: list[Piece], out: Floats) -> None:
        """Fills an output in the client's memory, and sends a byte for each piece."""
        for piece in pieces:
            self._fill(piece, out[: piece.size])
            self._channel.send_array(_READY)
            out = out[piece.size :]

    @property
    def _has_file(self) -> bool:
        return self._memory.descriptor is not None
