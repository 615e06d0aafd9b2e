"""Framing: a message is four bytes of length and then MessagePack. Arrays follow as their own bytes."""

import contextlib
import os
import socket
import ssl
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from paramhub._core import limits

_T = TypeVar("_T")
_SMALL = 1 << 14  # Up to this many bytes are cheaper to copy than to send or receive in a call of their own.
_encode = msgspec.msgpack.Encoder().encode
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def frame(message: object) -> bytes:
    body = _encode(message)
    if len(body) > limits.HEADER_BYTES:
        raise ValueError(f"a message of {len(body):,} bytes is past the limit of {limits.HEADER_BYTES:,}")
    return len(body).to_bytes(4, "little") + body


def frame_end(data: bytes | bytearray | memoryview) -> int:
    """Where the first frame ends, as far as its first four bytes tell."""
    if len(data) < 4:
        return 4
    size = int.from_bytes(data[:4], "little")
    if size > limits.HEADER_BYTES:
        raise ConnectionError(f"a message of {size:,} bytes is past the limit of {limits.HEADER_BYTES:,}")
    return 4 + size


def parse(decoder: "msgspec.msgpack.Decoder[_T]", body: bytes | bytearray | memoryview) -> _T:
    try:
        return decoder.decode(body)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ConnectionError(f"a malformed message: {error}") from error


def close_in_forks(sock: socket.socket) -> socket.socket:
    """Has forked children close the socket. Otherwise a `DataLoader` would hide its worker's death."""
    _sockets.add(sock)
    return sock


def shut_down(sock: socket.socket) -> None:
    """Ends every wait on the socket, from any thread."""
    with contextlib.suppress(OSError):
        # This bypasses TLS, whose state only the waiting thread may touch.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _close_all() -> None:
    for sock in list(_sockets):
        if (descriptor := sock.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_all)


class FileSpan(NamedTuple):
    """Bytes that the system sends straight from a file's pages. They must not change until the other side has them."""

    descriptor: int
    offset: int
    nbytes: int


class Channel:
    """A blocking connection. One thread may send while another waits for a message. Every failure is an `OSError`."""

    def __init__(self, sock: socket.socket, privileged: bool = False) -> None:
        self.socket, self.privileged = sock, privileged
        self._buffer = memoryview(bytearray(_SMALL))
        self._unread: bytes | bytearray | memoryview = b""

    def __del__(self) -> None:
        self.socket.close()

    @property
    def local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    @property
    def is_encrypted(self) -> bool:
        return isinstance(self.socket, ssl.SSLSocket)

    def send(self, message: object, arrays: Sequence[np.ndarray | FileSpan] = ()) -> None:
        """Sends a message and then the bytes of the arrays, which must be contiguous."""
        if not arrays:
            self.socket.sendall(frame(message))
            return
        gathered: list[Any] = [frame(message)]
        for array in arrays:
            if array.nbytes <= _SMALL and not isinstance(array, FileSpan):
                gathered.append(array)
                continue
            self.socket.sendall(b"".join(gathered), socket.MSG_MORE)
            self.send_array(array)
            gathered.clear()
        if gathered:
            self.socket.sendall(b"".join(gathered))

    def announce(self, message: object) -> None:
        """Like `send`, but the message may wait for the `send_array` that must follow."""
        self.socket.sendall(frame(message), socket.MSG_MORE)

    def send_array(self, array: np.ndarray | FileSpan) -> None:
        if isinstance(array, FileSpan):
            at, end = array.offset, array.offset + array.nbytes
            while at < end:
                at += os.sendfile(self.socket.fileno(), array.descriptor, at, end - at)
        elif array.nbytes:
            self.socket.sendall(array.data)

    def receive(self, decoder: "msgspec.msgpack.Decoder[_T]") -> _T:
        """Returns the next message. If the socket times out, what has arrived is kept for the next call."""
        data = self._unread or self._read(self._buffer)
        if len(data) < (end := frame_end(data)):
            self._unread = data = bytearray(data)  # The next read overwrites the buffer. This copy grows in place.
            room = self._buffer if end - len(data) <= _SMALL else memoryview(bytearray(end - len(data)))
            while len(data) < (end := frame_end(data)):
                data += self._read(room[: max(end - len(data), _SMALL)])
        self._unread = data[end:]
        return parse(decoder, data[4:end])

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def put_back(self, data: memoryview) -> None:
        """Takes bytes that the caller has read from the socket while there were no others unread."""
        self._unread = data

    def receive_into(self, array: np.ndarray) -> None:
        if not array.nbytes:
            return
        rest = array.data.cast("B")
        if (count := len(rest)) <= len(self._unread):
            rest[:], self._unread = self._unread[:count], self._unread[count:]
            return
        while rest:
            if self._unread or len(rest) < _SMALL:
                data = self._unread or self._read(self._buffer)
                count = min(len(data), len(rest))
                rest[:count], self._unread = data[:count], data[count:]
            else:
                count = len(self._read(rest))
            rest = rest[count:]

    def close(self) -> None:
        self.socket.close()

    def _read(self, room: memoryview) -> memoryview:
        if count := self.socket.recv_into(room):
            return room[:count]
        raise ConnectionError("the connection was closed")
