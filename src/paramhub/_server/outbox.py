"""Sends the streamed outputs of a connection's replies, a piece at a time."""

from collections.abc import Callable

import numpy as np

from paramhub._protocol.queries import PIECE
from paramhub._store.arrays import Floats
from paramhub._store.reading import Piece
from paramhub._transport.channel import Channel
from paramhub._transport.memory import Buffer, Memory, Region
from paramhub._transport.sockets import is_nearby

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
        self._region: Region | None = None
        self._file: int | None = None
        # For the current reply: its ring with the next place there, and the bytes that are and that may be unread.
        self._ring, self._at, self._unread, self._window = Buffer(np.empty(0, np.float32)), _LINE, 0, 0

    def begin(self, pieces: list[Piece]) -> int:
        """Makes room for a reply that sends these pieces by the socket, and returns its `receipts`.

        Raises:
            MemoryError: Nothing has been sent.
        """
        if not pieces:
            return 0
        if not self._region:
            memory = Memory(share=not self._channel.is_encrypted and is_nearby(self._channel.socket))
            self._region, self._file = memory.region(), memory.descriptor
        sizes = [piece.size for piece in pieces]
        total, largest = sum(sizes), max(sizes)
        # A receipt may come a `PIECE` late, so a smaller window would leave each side waiting for the other.
        self._at, self._unread, self._window, self._region.used = _LINE, 0, 4 * largest + 3 * PIECE, 0
        # Besides the unread pieces, the ring has a gap after each, and one at its end.
        values = largest if self._file is None else min(total, self._window // 4 + largest) + _LINE * len(pieces)
        self._ring = self._region.take(_LINE + values, self._ring.array.dtype)
        return 0 if self._file is None else len(range(self._window, 4 * total, PIECE))

    def send(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._at + piece.size > len(self._ring.array):
                self._at = _LINE
            room = self._ring.part(self._at, self._at + piece.size)
            if self._file is not None:
                self._at, self._unread = self._at + piece.size + -piece.size % _LINE, self._unread + room.array.nbytes
            while self._unread > self._window:
                self._channel.receive_into(np.empty(1, np.uint8))
                self._unread -= PIECE
            self._fill(piece, room.array)
            self._channel.send_array(room.sendable(self._file))

    def share(self, pieces: list[Piece], out: Floats) -> None:
        """Fills an output in the client's memory, and sends a byte for each piece."""
        for piece in pieces:
            self._fill(piece, out[: piece.size])
            self._channel.send_array(_READY)
            out = out[piece.size :]
