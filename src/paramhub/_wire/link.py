"""A client's connection to one shard on one server."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from paramhub._messages.control import ServerAddress
from paramhub._messages.queries import INLINE, Action, Attach, Query, Reply
from paramhub._store.arrays import Bytes
from paramhub._wire.channel import Channel
from paramhub._wire.credentials import Credentials
from paramhub._wire.memory import Buffer
from paramhub._wire.sockets import Watch, dial, dial_local

_replies = msgspec.msgpack.Decoder(Reply)


class Ask(NamedTuple):
    shard: int
    query: Query | Action  # an action must be wrapped in a `Stage` to be sent
    inputs: Sequence[Buffer] = ()
    outputs: Sequence[Buffer] = ()


class Link:
    """With `memory`, the descriptor of the client's shared file, it shares that if the server is on this host."""

    def __init__(
        self,
        server: ServerAddress,
        attach: Attach,
        credentials: Credentials,
        timeout: float,
        memory: int | None,
        watch: Watch,
    ) -> None:
        local = None if memory is None else dial_local(server.local, credentials, timeout, watch)
        self._channel: Channel = local or dial(server.tcp, credentials, timeout, watch=watch)
        self._shares = local is not None
        self.owed = 0  # replies
        if local and memory is not None:
            socket.send_fds(local.socket, [b"m"], [memory])
        self._channel.send(attach)

    def send(self, ask: Ask, need: int) -> None:
        shares, inputs, outputs, inline = self._shares, [], [], []
        for array, address in ask.inputs:
            inputs.append((address if shares else INLINE, array.nbytes))
            if address == INLINE or not shares:
                inline.append(array)
        for array, address in ask.outputs:
            outputs.append((address if shares else INLINE, array.nbytes))
        self._channel.send((need, ask.query, inputs, outputs), inline)  # a `Request`
        self.owed += 1

    def receive(self, ask: Ask) -> tuple[Reply, list[Bytes]]:
        """The reply and its extra arrays. The outputs are filled in."""
        reply = self._channel.receive(_replies)
        self.owed -= 1
        if reply.failure:
            return reply, []
        skipped = set(reply.skipped) if reply.skipped else ()
        for number, (array, address) in enumerate(ask.outputs):
            if (address == INLINE or not self._shares) and number not in skipped:
                self._channel.receive_into(array)
        if not reply.extras:
            return reply, []
        extras = [np.empty(size, np.uint8) for size in reply.extras]
        for extra in extras:
            self._channel.receive_into(extra)
        return reply, extras

    def close(self) -> None:
        self._channel.close()
