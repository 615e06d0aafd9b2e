"""A server's process: it listens, joins the cluster and follows the log."""

import contextlib
import logging
import threading
import time
import traceback

import msgspec

from paramhub._checkpoint import folder
from paramhub._core import memory
from paramhub._core.errors import ClusterLost, Failure
from paramhub._core.settings import MemorySettings
from paramhub._protocol import control, entries, queries
from paramhub._protocol.shard_map import ServerAddress
from paramhub._server.connection import Connection
from paramhub._server.fast_path import FastKernel
from paramhub._server.running import RunningState
from paramhub._transport.channel import Channel, shut_down
from paramhub._transport.endpoint import Endpoint
from paramhub._transport.membership import Membership
from paramhub._transport.sockets import (
    Acceptor,
    advertised,
    bind,
    bind_local,
    host_towards,
    join_address,
    split_address,
)
from paramhub._transport.view import Notice

_log = logging.getLogger("paramhub.server")
_entries = msgspec.msgpack.Decoder(entries.Entry | Failure)
_ACKNOWLEDGED = 256  # entries at a time, which the coordinator may then forget
_SIZE_SECONDS = 2.0


class Server:
    """Joins at once, and serves in threads.

    By default it listens on a free port of the interface that leads to the coordinator. `advertise` is the host, or
    host and port, that others reach it by. What is set in `own` takes the place of the cluster's settings.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        index: int | None = None,
        listen: str | None = None,
        advertise: str | None = None,
        incarnation: int = 0,
        own: MemorySettings = MemorySettings(),  # noqa: B008
    ) -> None:
        memory.share_one_heap()
        listen = listen or join_address(host_towards(endpoint.address), 0)
        listener, (local_listener, local_name) = bind(listen), bind_local()
        self._listeners = listener, local_listener
        self.address = advertised(advertise or split_address(listen)[0], listener.getsockname()[1])
        acceptor = Acceptor(endpoint.credentials, self._serve)
        self.membership = Membership(endpoint, "server", index, incarnation, ServerAddress(self.address, local_name))
        shared = self.membership.config.memory
        settings = MemorySettings(own.limit or shared.limit, own.spill_dir or shared.spill_dir)
        try:
            self._running = RunningState(self.membership, self._report, settings)
        except ValueError as error:
            self.membership.close(str(error))
            raise
        self._kernel = FastKernel()
        self._sending = threading.Lock()  # guards the next two
        self._log_channel: Channel | None = None
        self._answers: dict[int, entries.Done] = {}  # until the coordinator has surely journalled them
        self.membership.view.listen(self._on_event)
        for each in self._listeners:
            acceptor.open(each)
        threading.Thread(target=self._follow, name="paramhub applier", daemon=True).start()
        threading.Thread(target=self._watch_for_stuck_work, name="paramhub watchdog", daemon=True).start()
        _log.info("server %d listens on %s", self.membership.joined.rank, self.address)

    def wait(self) -> None:
        """Raises `ClusterLost` when the membership ends, which is the only way that a server stops."""
        try:
            self.membership.view.wait_for(lambda: False)
        finally:
            self.membership.close("the server was stopped")
            for listener in self._listeners:
                shut_down(listener)

    def _on_event(self, event: Notice) -> None:
        if isinstance(event, control.Write):
            self._running.write(event)
        elif isinstance(event, control.Lost):
            self._running.lock.close()

    def _serve(self, channel: Channel) -> None:
        self.membership.view.watch(channel.socket)
        try:
            Connection(channel, self._running, self._kernel).serve(self.membership.config.timeout)
        except OSError as error:
            _log.debug("a connection ended: %s", error)
        finally:
            channel.close()

    def _report(self, done: entries.Done) -> None:
        with self._sending:
            oldest = self.membership.view.oldest_pending
            self._answers = {at: each for at, each in self._answers.items() if at >= oldest} | {done.position: done}
            self._send(done)

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The next coordinator is told again.
            if self._log_channel:
                self._log_channel.send(message)

    def _follow(self) -> None:
        member = self.membership
        try:
            while True:
                self._apply_from(member.calls.dial())
                member.calls.pause()
        except BaseException as error:  # A server that has skipped an entry must not go on.
            if not isinstance(error, ClusterLost) and member.view.lost is None:
                _log.error("server %d cannot apply the log:\n%s", member.joined.rank, traceback.format_exc())
            member.close(
                str(error) if isinstance(error, ClusterLost) else f"the server could not apply the log: {error!r}"
            )

    def _apply_from(self, log: Channel) -> None:
        """Returns when the connection ends."""
        state, noted = self._running.state, time.monotonic()
        with self._sending:
            self._log_channel = log
            for message in (control.Follow(self.membership.number, state.position), *self._answers.values()):
                self._send(message)
        while True:
            try:
                entry = log.receive(_entries)
            except OSError:
                return
            if isinstance(entry, Failure):
                raise entry.exception()
            if type(entry) in (entries.Confirm, entries.Switch) or time.monotonic() > noted + _SIZE_SECONDS:
                self._running.note_sizes()
                noted = time.monotonic()
            self._running.apply(entry)
            if not state.position % _ACKNOWLEDGED:
                with self._sending:
                    self._send(control.Follow(self.membership.number, state.position))

    def _watch_for_stuck_work(self) -> None:
        member, seen = self.membership, dict[int, tuple[object, int]]()
        with contextlib.suppress(ClusterLost):
            while not member.view.wait_for(lambda: False, member.config.tick):
                earlier, seen = seen, {}
                for thread, work in self._running.busy.copy().items():
                    ticks = earlier[thread][1] + 1 if thread in earlier and earlier[thread][0] is work else 0
                    seen[thread] = work, ticks
                    if ticks == member.config.timeout_ticks + 2:
                        seconds, what = member.config.timeout, _describe(work)
                        _log.warning("server %d has been busy for over %g s with %s", member.joined.rank, seconds, what)


def _describe(work: object) -> str:
    match work:
        case entries.Round():
            return f"the rules of {', '.join(map(repr, work.names[:10]))}"
        case queries.Stage():
            return _describe(work.action)
        case queries.Compute():
            return f"the function {work.code.partition('#')[0]} on {work.name!r}"
        case entries.Perform():
            return "an assignment or a writing function"
        case entries.Load():
            return f"reading {folder.shown(work.source.path)}"
        case control.Write():
            return f"writing {folder.shown(work.folder)}"
    return f"a request of the kind {type(work).__name__}"
