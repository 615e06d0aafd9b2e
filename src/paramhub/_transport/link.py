"""A client's connection to one partition on one server."""

import functools
import socket
import types
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from paramhub._protocol.queries import INLINE, PIECE, Action, Attach, Query, Reply, Upload
from paramhub._protocol.shard_map import ServerAddress
from paramhub._store import moves
from paramhub._store.arrays import Bytes, Floats
from paramhub._transport.channel import Channel, FileSpan, shut_down
from paramhub._transport.membership import Membership
from paramhub._transport.memory import Buffer
from paramhub._transport.sealing import seal
from paramhub._transport.sockets import dial, dial_local, limit_silence

_replies = msgspec.msgpack.Decoder(Reply)
_RECEIPT = np.zeros(1, np.uint8)
_NOTHING: Mapping[int, Any] = types.MappingProxyType({})

Response = tuple[Reply, list[Bytes]]  # This is a reply with its extra arrays.


class ShardRequest(msgspec.Struct, frozen=True):
    """A query for one shard, with the arrays that the server reads and those that it fills."""

    shard: int
    query: Query | Action  # An action must be wrapped in a `Stage` to be sent.
    inputs: Sequence[Buffer] = ()
    outputs: Sequence[Buffer] = ()
    # The pieces of a streamed output are also copied, as they arrive, to the array under its number here.
    mirrors: Mapping[int, np.ndarray] = _NOTHING
    uploaded: Mapping[int, int] = (
        _NOTHING  # the addresses of some inputs in the inboxes of a link that has an `upload_key`
    )


def silence_limit(timeout: float) -> float:
    """The seconds after which a link to a silent host fails. Two attempts fit into the cluster's timeout."""
    return max(0.35 * timeout, 1.0)


class Link:
    """`memory` is the file descriptor of the client's memory, which a link shares if the server is on this host.

    Another server gets large arrays straight from that file. So either way, they must stay as they are until the log
    has settled their stage.
    """

    def __init__(self, member: Membership, server: ServerAddress, attach: Attach, memory: int | None) -> None:
        credentials, timeout = member.endpoint.credentials, member.config.timeout
        watch = functools.partial(member.view.watch, peer=server)
        may_share = memory is not None and member.config.transport == "auto"
        local = dial_local(server.local, credentials, timeout, watch) if may_share else None
        self._channel: Channel = local or dial(server.tcp, credentials, silence_limit(timeout), watch=watch)
        self.shares = local is not None
        self._file = None if self._channel.is_encrypted else memory  # TLS must see the bytes.
        self.upload_key = b""  # It is set while the link gets all that the current step uploads, and nothing else.
        self._failure: OSError | None = None  # of an upload
        if local and memory is not None:
            socket.send_fds(local.socket, [b"m"], [memory])
        else:
            limit_silence(self._channel.socket, silence_limit(timeout))
        self._channel.send(structs.replace(attach, from_worker=member.role == "worker"))

    def send(self, request: ShardRequest, need: int, seen: int = 0) -> None:
        if self._failure:
            raise self._failure
        key = self.upload_key if request.uploaded else b""
        uploaded = request.uploaded if key else {}
        shares, inputs, outputs = self.shares, list[tuple[int, int]](), []
        inline: list[np.ndarray | FileSpan] = []
        for buffer in request.inputs:
            address = buffer.address if shares else uploaded.get(len(inputs), INLINE)
            inputs.append((address, buffer.array.nbytes))
            if address == INLINE:
                inline.append(buffer.sendable(self._file))
        for buffer in request.outputs:
            outputs.append((buffer.address if shares else INLINE, buffer.array.nbytes))
        # The server decodes this tuple as a `Request`.
        self._channel.send((need, seen, request.query, inputs, outputs, key), inline)

    def upload(self, key: bytes, address: int, data: Bytes) -> None:
        """Its failure is raised by the next `send`."""
        try:
            if not self._failure:
                seal(key, address, data, sealed := np.empty_like(data))
                self._channel.send((0, 0, Upload(address, data.nbytes), (), ()), [sealed])
        except Exception as error:  # Whatever it was, the server now has a part of a message.
            self._failure = error if isinstance(error, OSError) else ConnectionError(repr(error))

    def cut(self) -> None:
        """Ends an upload that another thread is at."""
        shut_down(self._channel.socket)

    def receive(self, request: ShardRequest) -> Response:
        """Waits for the reply to `request`, and fills in its outputs."""
        reply = self._channel.receive(_replies)
        if reply.failure or reply.outdated:
            return reply, []
        skipped = set(reply.skipped) if reply.skipped else ()
        streamed = set(reply.streamed) if reply.streamed else ()
        stream = _Stream(self._channel, request, reply) if streamed else None
        for number, buffer in enumerate(request.outputs):
            array, inline = buffer.array, buffer.address == INLINE or not self.shares
            if stream and number in streamed:
                stream.receive(array, inline, request.mirrors.get(number))
            elif inline and number not in skipped:
                self._channel.receive_into(array)
        if reply.receipts:
            self._channel.send_array(_RECEIPT)
        if not reply.extras:
            return reply, []
        extras = [np.empty(size, np.uint8) for size in reply.extras]
        for extra in extras:
            self._channel.receive_into(extra)
        return reply, extras

    def close(self) -> None:
        self._channel.close()


class _Stream:
    """The streamed outputs of one reply."""

    def __init__(self, channel: Channel, request: ShardRequest, reply: Reply) -> None:
        self._channel, self._receipts = channel, reply.receipts
        self._read = 0  # bytes by the socket since the last receipt
        self._mirrored = sum(each.nbytes for each in request.mirrors.values())

    def receive(self, array: Floats, inline: bool, mirror: Floats | None) -> None:
        for start in range(0, len(array), step := PIECE // 4):
            piece = array[start : start + step]
            self._channel.receive_into(piece if inline else np.empty(1, np.uint8))
            self._read += piece.nbytes * inline
            if self._receipts > 1 and self._read >= PIECE:
                self._channel.send_array(_RECEIPT)
                self._receipts, self._read = self._receipts - 1, self._read - PIECE
            if mirror is not None:
                moves.copy_piece(piece, mirror[start : start + step], self._mirrored)
