"""A server's side of one client's connection."""

import socket
from typing import Any

import msgspec
import numpy as np

from paramhub._core import limits
from paramhub._core.errors import Failure, OutOfMemory
from paramhub._protocol.queries import INLINE, Attach, Blob, Reply, Request, Stage, Step, Upload
from paramhub._server.fast_path import FastKernel, FastPath
from paramhub._server.inbox import Blocks, Inboxes
from paramhub._server.outbox import Outbox
from paramhub._server.running import RunningState
from paramhub._store.arrays import Bytes
from paramhub._transport.channel import Channel
from paramhub._transport.memory import ClientMemory
from paramhub._transport.sockets import limit_idle_silence, limit_silence

_attachments = msgspec.msgpack.Decoder(Attach)
_requests = msgspec.msgpack.Decoder(Request)


class Connection:
    def __init__(self, channel: Channel, running: RunningState, kernel: FastKernel) -> None:
        self._channel, self._running, self._kernel = channel, running, kernel
        self._memory: ClientMemory | None = None
        self._blocks = Blocks()
        self._inboxes = Inboxes(self._blocks)
        self._outbox = Outbox(channel, running.rings, running.fill)

    def serve(self, timeout: float) -> None:
        """Answers until the connection fails with `OSError`, as when the client's host is silent for `timeout`."""
        if self._channel.local:
            for descriptor in socket.recv_fds(self._channel.socket, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]:
                self._memory = ClientMemory(descriptor)
        attach = self._channel.receive(_attachments)
        if not self._channel.local:
            (limit_idle_silence if attach.from_worker else limit_silence)(self._channel.socket, timeout)
        fast = FastPath(self._channel, self._memory, attach, self._running, self._kernel)
        while True:
            if self._inboxes.are_empty and not self._blocks.counts_requests:
                fast.serve()
            request = self._channel.receive(_requests)
            if type(upload := request.query) is Upload:
                self._take(upload)
                fast.learn(request, succeeded=False)
            else:
                fast.learn(request, self._answer(attach, request))

    def _take(self, upload: Upload) -> None:
        room = self._inboxes.room_for(upload.address, upload.size)
        self._skip(upload.size) if room is None else self._channel.receive_into(room)

    def _answer(self, attach: Attach, request: Request) -> bool:
        """Returns whether the request has succeeded."""
        channel, count = self._channel, len(request.inputs)
        try:
            if request.key:
                self._inboxes.unseal(request.key)
            arrays = self._arrays(request.inputs + request.outputs)
        except (ValueError, MemoryError) as error:
            if isinstance(error, MemoryError) and isinstance(request.query, Stage):
                error = self._running.state.room.explain(request.query.action, error)
            channel.send(Reply(failure=Failure.of(error)))
            self._skip(sum(size for address, size in request.inputs if address == INLINE))
            return False
        finally:
            if type(request.query) is Stage and type(request.query.action) is Step:
                self._inboxes.end_step()
        for at, (address, _) in enumerate(request.inputs):
            if address == INLINE:
                channel.receive_into(arrays[at])
        outputs: list[Any] = arrays[count:]
        reply, extras = self._running.answer(attach, request, arrays[:count], outputs)
        if reply.failure and reply.failure.kind == OutOfMemory.__name__:  # A last save needs what this has taken.
            self._blocks.clear()
            if self._memory:
                self._memory.unmap()
        if reply.failure or reply.outdated:
            channel.send(reply)
            return False
        if extras:
            reply.extras = [array.nbytes for array in extras]
        skipped = set(reply.skipped) if reply.skipped else ()
        inline = [at for at, (address, _) in enumerate(request.outputs) if address == INLINE and at not in skipped]
        if not reply.streamed:
            channel.send(reply, [outputs[at] for at in inline] + extras)
            return True
        pieces, by_socket = {at: outputs[at] for at in reply.streamed}, set(inline)
        parts = [(arrays[count + at], pieces.get(at), at in by_socket) for at in sorted(by_socket | pieces.keys())]
        self._outbox.send(reply, parts + [(array, None, True) for array in extras])
        return True

    def _arrays(self, blobs: list[Blob]) -> list[Bytes]:
        inline = total = 0
        for address, size in blobs:
            total += size
            if address == INLINE:
                inline += size + -size % 64
        if total > limits.REQUEST_BYTES:
            raise ValueError(f"a request of {total:,} bytes is past the limit of {limits.REQUEST_BYTES:,}")
        self._blocks.count_request()
        arrays, room, used = [], self._blocks.take(inline), 0
        for address, size in blobs:
            if address == INLINE:
                arrays.append(room[used : used + size])
                used += size + -size % 64
            elif address % 4 == 0:
                arrays.append((self._memory or self._inboxes).view(address, size))
            else:
                raise ValueError("a request names memory that is not shared")
        return arrays

    def _skip(self, rest: int) -> None:
        bin = np.empty(1 << 16, np.uint8)
        while rest > 0:
            self._channel.receive_into(bin[:rest])
            rest -= len(bin)
