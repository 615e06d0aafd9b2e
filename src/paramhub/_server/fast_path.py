"""Answers a connection's small reads and steps in one kernel call each, as Python costs far more than their work."""

import contextlib
import itertools
import sys
from time import perf_counter

import numpy as np

from paramhub._core import memory
from paramhub._core.jit import is_compiled
from paramhub._protocol.queries import Attach, Read, Reply, Request, Stage, Step
from paramhub._server import prepared
from paramhub._server.prepared import CONTEXT, DECLINED, EARLY, FORM, INCOMPLETE, READ, UNKNOWN
from paramhub._server.running import RunningState
from paramhub._server.scanning import BLOB, MOST_BYTES, MOST_HEADER
from paramhub._transport.channel import Channel, frame
from paramhub._transport.memory import ClientMemory

# Compiling stalls the job for seconds. That pays only for a long job whose requests are mostly small ones.
_WORTH_COMPILING = 1000  # small requests to one server
_LARGE_REQUEST = 2  # Each large one cancels this many of them.
_FIRST_READ = 1 << 16  # bytes; what is read of a large request is copied once more
_MOST_FORMS = 1024
_ACCEPTED = frame(Reply())
_FIELD = {name: number for number, name in enumerate(CONTEXT.names or ())}
_OUTCOME, _SIZE, _NEED, _AFTER, _NUMBER, _BYTES, _START, _STOP = (
    _FIELD[name] for name in ("outcome", "size", "need", "after", "number", "bytes", "reply_start", "reply_stop")
)
# The bytes of each part of a connection's memory, in their order. Only the pages that are used take any.
_ROOM = {
    "request_at": MOST_HEADER + MOST_BYTES,
    "form_at": 3 * MOST_HEADER,
    "numbers_at": 8 * MOST_HEADER,
    "blobs_at": BLOB.itemsize * MOST_HEADER,
    "reply": 8 * MOST_HEADER,
    "values_at": MOST_BYTES,
}
_STARTS = dict(zip(_ROOM, itertools.accumulate(_ROOM.values(), initial=0), strict=False))


class FastKernel:
    """Whether a server has the kernel. It takes that from the disk at once, but compiles it only when that pays."""

    def __init__(self) -> None:
        self.ready = self._is_tried = False
        self._missing = 0 if is_compiled(prepared.serve) else _WORTH_COMPILING  # small requests

    def count_request(self, is_small: bool) -> None:
        if self._missing > 0:
            self._missing = self._missing - 1 if is_small else min(self._missing + _LARGE_REQUEST, _WORTH_COMPILING)
        if self._is_tried or self._missing > 0 or not is_small:
            return
        self._is_tried, has_gil = True, getattr(sys, "_is_gil_enabled", lambda: True)()
        if has_gil and memory.is_plentiful():
            prepared.rehearse()
            self.ready = True


class FastPath:
    """The general path answers the first request of each form, and so checks it. `learn` then prepares that form."""

    def __init__(
        self, channel: Channel, client: ClientMemory | None, attach: Attach, running: RunningState, kernel: FastKernel
    ) -> None:
        self._channel, self._client, self._attach, self._kernel = channel, client, attach, kernel
        self._state, self._lock = running.state, running.lock
        context = np.zeros(len(_FIELD), np.int64)
        self._address, self._fields = context.ctypes.data, context.data
        self._room: memoryview | None = None
        self._mapped: np.ndarray | None = None
        self._forms, self._arrays = np.empty(0, FORM), list[np.ndarray]()  # The forms point into the arrays.
        self._forget_forms()

    def serve(self) -> None:
        """Answers requests until one needs the general path, and leaves that in the channel."""
        if not (room := self._room) or self._channel.has_unread:
            return
        mappings, sock, state, recorder = self._follow_client(), self._channel.socket, self._state, self._state.recorder
        serve, address, fields, first = prepared.serve, self._address, self._fields, room[:_FIRST_READ]
        with contextlib.suppress(MemoryError):
            while have := sock.recv_into(first):
                start, step = perf_counter(), serve(address, have, False)
                while fields[_OUTCOME] == INCOMPLETE and (more := sock.recv_into(room[have : fields[_SIZE]])):
                    start, step = perf_counter(), serve(address, have := have + more, False)
                if fields[_OUTCOME] == EARLY:
                    self._lock.acquire_read(state.can_read, self._attach, fields[_NEED], fields[_AFTER])
                    try:
                        start, step = perf_counter(), serve(address, have, True)
                    finally:
                        self._lock.release_read()
                if fields[_OUTCOME] == READ:
                    recorder.count("bytes_out", fields[_BYTES])
                    recorder.span("server.pull", start, perf_counter())
                    sock.sendall(room[fields[_START] : fields[_STOP]])
                elif step is not None and state.take_step(
                    self._attach, fields[_NUMBER], fields[_BYTES], step, mappings
                ):
                    sock.sendall(_ACCEPTED)
                else:
                    break
        self._channel.put_back(room[:have])

    def learn(self, request: Request, succeeded: bool) -> None:
        """Call it after each request that the general path has taken."""
        is_new, self._fields[_OUTCOME] = self._fields[_OUTCOME] == UNKNOWN, DECLINED
        if not succeeded or (self._room and not is_new) or self._state.pager.folder:
            return
        query = request.query.action if type(request.query) is Stage else request.query
        if not isinstance(query, Read | Step):
            return
        with contextlib.suppress(MemoryError):
            if self._room:
                self._prepare(request, query, self._room)
            else:
                self._kernel.count_request(is_small := prepared.is_small(request, query))
                if is_small and self._kernel.ready:
                    self._take_room()

    def _take_room(self) -> None:
        room = np.empty(sum(_ROOM.values()), np.uint8)
        addresses = {name: room.ctypes.data + start for name, start in _STARTS.items() if name in _FIELD}
        self._set(**addresses, gate_at=self._state.gate.ctypes.data, writing_at=self._lock.writing.ctypes.data)
        self._room = room.data
        self._forget_forms()

    def _follow_client(self) -> object:
        """Tells the kernel where the client's memory is mapped, and returns what keeps it so."""
        if self._client and self._mapped is not self._client.mapped:
            self._mapped = self._client.mapped
            self._set(mapped_at=self._mapped.ctypes.data, mapped=len(self._mapped))
        return self._client and self._client.regions

    def _prepare(self, request: Request, query: Read | Step, room: memoryview) -> None:
        fields = dict(zip(_FIELD, self._fields, strict=True))
        self._lock.acquire_read(bool, True)
        try:
            # A parameter may have changed since the general path checked this request, so only the next is prepared.
            if fields["generation"] != self._state.generation or len(self._forms) >= _MOST_FORMS:
                self._forget_forms()
            elif parameters := self._state.parameters_to_prepare(self._attach, request):
                form = np.array(room[_STARTS["form_at"] :][: fields["form"]])
                record, arrays = prepared.prepare(parameters, query, form, fields["hash"])
                self._arrays += arrays
                self._forms = np.concatenate([self._forms, record])
                self._set(forms_at=self._forms.ctypes.data, forms=len(self._forms))
        finally:
            self._lock.release_read()

    def _forget_forms(self) -> None:
        self._set(forms=0, generation=self._state.generation)
        self._forms, self._arrays = self._forms[:0], []

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._fields[_FIELD[name]] = value
