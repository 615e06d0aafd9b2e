"""A process's membership of a cluster: its calls to the coordinator, and the news that end its waits."""

import collections
import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from paramhub import _limits
from paramhub._errors import ClusterLost, Failure
from paramhub._messages import control
from paramhub._stats import Record, Recorder
from paramhub._wire.channel import Channel, shut_down
from paramhub._wire.credentials import Credentials
from paramhub._wire.sockets import dial

_A = TypeVar("_A", bound=control.Answer)
_answers = msgspec.msgpack.Decoder(control.Answer)
_events = msgspec.msgpack.Decoder(control.Event)
_COORDINATOR = -1
_members: "weakref.WeakSet[Membership]" = weakref.WeakSet()


@dataclass(frozen=True)
class Endpoint:
    """How to reach a cluster. `timeout` bounds the first connection; then the cluster's own holds."""

    address: str
    credentials: Credentials
    timeout: float = _limits.HANDSHAKE_SECONDS

    @classmethod
    def given(
        cls, address: str | None, token: str | None, tls_ca: "str | os.PathLike[str] | None", timeout: float
    ) -> "Endpoint":
        """From a user's arguments or, for those that are None, from the environment."""
        address = os.environ.get("PARAMHUB_ADDRESS") if address is None else address
        token = os.environ.get("PARAMHUB_TOKEN") if token is None else token
        if not isinstance(address, str | None) or not isinstance(token, str | None):
            raise TypeError("the address and the token must be strings")
        if not address or token is None:
            missing = "token" if address else "address"
            raise ValueError(f"the cluster's {missing} is needed: pass it, or set PARAMHUB_{missing.upper()}")
        authority = os.fspath(tls_ca) if tls_ca else os.environ.get("PARAMHUB_TLS_CA") or None
        return cls(address, Credentials(token.strip(), tls_ca=authority), _limits.real("timeout", timeout, 0.001))


def this_process() -> control.Process:
    return control.Process(socket.gethostname(), os.getpid())


def call_once(endpoint: Endpoint, command: control.Command, kind: type[_A]) -> _A:
    """One call, by a process that is no member."""
    return _first_answer(endpoint, control.Call(0, command), kind, False)[1]


def _first_answer(endpoint: Endpoint, message: object, kind: type[_A], privileged: bool) -> tuple[Channel, _A]:
    try:
        channel = dial(endpoint.address, endpoint.credentials, endpoint.timeout, privileged)
        channel.socket.settimeout(endpoint.timeout)
        channel.send(message)
        return channel, _expect(channel.receive(_answers), kind)
    except OSError as error:
        hint = "; check whether it uses TLS" if "SSL" in str(error) or isinstance(error, ConnectionResetError) else ""
        raise ClusterLost(
            f"cannot reach a coordinator at {endpoint.address}: {error.strerror or error}{hint}"
        ) from None


def _expect(answer: control.Answer, kind: type[_A]) -> _A:
    if isinstance(answer, kind):
        return answer
    if isinstance(answer, Failure):
        raise answer.exception()
    raise ConnectionError(f"expected {kind.__name__}, not {type(answer).__name__}")


class Membership:
    """A thread watches the coordinator. When that or a server is lost, it cuts the sockets that wait for them."""

    def __init__(self, endpoint: Endpoint, hello: control.JoinWorker | control.JoinServer | control.JoinDriver) -> None:
        self.endpoint = endpoint
        self._privileged = isinstance(hello, control.JoinDriver)
        if not self._privileged:
            from paramhub._wire import heartbeat  # the driver needs no pulse, and so no Numba

            heartbeat.prepare()
        events, self.joined = _first_answer(endpoint, hello, control.Joined, self._privileged)
        self.config = self.joined.config
        role = type(hello).__name__.removeprefix("Join").lower()
        self.recorder = Recorder(role if self._privileged else f"{role} {self.joined.rank}")
        self.lost: str | None = None
        self.servers: list[control.ServerAddress | None] = []
        self.on_event: Callable[[control.Evicted | control.Lost], None] = lambda _: None
        self._pid = os.getpid()
        self._news = threading.Condition()
        self._sockets: dict[int, weakref.WeakSet[socket.socket]] = collections.defaultdict(weakref.WeakSet)
        self._idle: list[Channel] = []
        self._events = events
        self.watch(events.socket)
        _members.add(self)
        threading.Thread(target=self._watch_events, name="paramhub watcher", daemon=True).start()
        if not self._privileged:
            beats = self.dial()
            self._exchange(beats, control.Heartbeat(self.joined.member), control.Reached)
            heartbeat.start(beats, self.config.tick)

    @property
    def forked(self) -> bool:
        return self._pid != os.getpid()

    def call(self, command: control.Command, kind: type[_A]) -> _A:
        """Any thread may call. An interrupted call leaves its connection behind, so no answer goes astray."""
        self.check()
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self.dial()
        return self._exchange(channel, control.Call(self.joined.member, command), kind, reuse=True)

    def dial(self) -> Channel:
        try:
            return dial(
                self.endpoint.address, self.endpoint.credentials, self.config.timeout, self._privileged, self.watch
            )
        except OSError as error:
            raise self.broken(error) from None

    def check(self) -> None:
        """Raises `ClusterLost` if the membership has ended."""
        if self.lost is not None:
            raise ClusterLost(self.lost)

    def watch(self, sock: socket.socket, server: int = _COORDINATOR) -> None:
        """Has the socket cut when the cluster, or this server, is lost."""
        with self._news:
            self._sockets[server].add(sock)
            if self.lost is not None or (server != _COORDINATOR and self.servers[server] is None):
                shut_down(sock)

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Waits for news that make the condition true."""
        with self._news:
            happened = self._news.wait_for(lambda: self.lost is not None or condition(), timeout)
        self.check()
        return bool(happened)

    def wait_for_servers(self) -> None:
        patience = max(self.config.timeout, _limits.STARTUP_SECONDS)
        if not self.wait_for(lambda: self.servers, patience):
            joined = sum(server.alive for server in self.call(control.GetStatus(), control.Status).servers)
            raise ClusterLost(f"only {joined} of {self.config.servers} servers have joined after {patience:g} s")

    def broken(self, error: OSError) -> ClusterLost:
        """The error for a failed connection to the coordinator. The watcher usually knows the cause."""
        with self._news:
            self._news.wait_for(lambda: self.lost, 1.0)
        self.close(f"the connection to the coordinator at {self.endpoint.address} failed: {error}")
        return ClusterLost(self.lost)

    def close(self, cause: str) -> None:
        """Ends the membership. Every wait, now or later, raises `ClusterLost` with the first cause."""
        with self._news:
            if self.lost is not None:
                return
            self.lost = cause
            for sockets in self._sockets.values():
                for sock in list(sockets):
                    shut_down(sock)
            self._idle = []
            self._news.notify_all()
        self.on_event(control.Lost(cause))

    def _exchange(self, channel: Channel, message: object, kind: type[_A], reuse: bool = False) -> _A:
        try:
            channel.send(message)
            answer = channel.receive(_answers)
            if reuse:
                self._idle.append(channel)
        except OSError as error:
            raise self.broken(error) from None
        except BaseException:
            channel.close()
            raise
        return _expect(answer, kind)

    def _watch_events(self) -> None:
        events, silent = self._events, 0
        del self._events
        events.socket.settimeout(self.config.tick)
        while self.lost is None:
            try:
                event, silent = events.receive(_events), 0
                self._handle(event, events)
            except TimeoutError:
                silent += 1
                if silent > self.config.patience:
                    self.close(f"the coordinator at {self.endpoint.address} was silent for {self.config.timeout:g} s")
            except OSError:
                self.close(f"the coordinator at {self.endpoint.address} is gone")

    def _handle(self, event: control.Event, events: Channel) -> None:
        if isinstance(event, control.Ping):
            if (record := self.recorder.drain()) != Record() or event.serial:
                events.socket.settimeout(self.config.timeout)
                with contextlib.suppress(OSError):  # the coordinator's last words are still to be read
                    events.send(control.Recorded(event.serial, record))
                events.socket.settimeout(self.config.tick)
        elif isinstance(event, control.Servers):
            with self._news:
                self.servers = event.addresses
                for server, address in enumerate(event.addresses):
                    for sock in list(self._sockets.pop(server, ())) if address is None else ():
                        shut_down(sock)
                self._news.notify_all()
        elif isinstance(event, control.Lost):
            self.close(event.cause)
        else:
            self.on_event(event)


def _disown() -> None:
    for member in _members:
        member.lost = "a connection to a cluster does not work in a forked process; connect again there"
        member._news = threading.Condition()  # a thread that the child lacks may have held it


os.register_at_fork(after_in_child=_disown)
