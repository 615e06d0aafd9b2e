"""Calling and listening. A connection is handed on only once both sides have proved the token."""

import contextlib
import errno
import ipaddress
import logging
import os
import resource
import socket
import ssl
import struct
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable

from paramhub._core import limits, memory
from paramhub._core.errors import AuthenticationError
from paramhub._transport import tls
from paramhub._transport.channel import Channel, close_in_forks, shut_down
from paramhub._transport.credentials import Credentials, Relayed, demand_proof, prove, stays_on_host

_log = logging.getLogger("paramhub.wire")
_ROUND_TRIP = struct.Struct("148xI")  # in microseconds: `tcpi_min_rtt` within Linux's `tcp_info`
_NEARBY = 1000  # microseconds

# A `Watch` is given each socket before any wait on it, so that it can cut that wait short.
Watch = Callable[[socket.socket], None]


def split_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.port is not None and not parts.path:
            return parts.hostname, parts.port
    raise ValueError(f"an address must be HOST:PORT, such as 10.0.0.5:7400, not {address!r}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def advertised(name: str, port: int) -> str:
    """The address that others should call. `name` may have a port of its own, as behind a port mapping."""
    try:
        return join_address(*split_address(name))
    except ValueError:
        return join_address(name.strip("[]"), port)


def is_wildcard(host: str) -> bool:
    """Whether the host stands for every interface, so that others cannot use it as an address."""
    return host in ("0.0.0.0", "::")


def host_towards(address: str) -> str:
    """This machine's address on the route to another. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(*split_address(address), type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as sock:
        sock.connect(target)
        return str(sock.getsockname()[0])


def dial(
    address: str, credentials: Credentials, timeout: float, privileged: bool = False, watch: Watch | None = None
) -> Channel:
    """A connection that has proved the token. See `Credentials` for when it is encrypted."""
    host, port = split_address(address)
    context = tls.calling_context(credentials.tls_ca)

    def connect(always_tls: bool) -> Channel:
        channel = Channel(close_in_forks(socket.create_connection((host, port), timeout)))
        _tune(channel.socket)
        if always_tls or (credentials.encrypt and not stays_on_host(channel.socket)):
            channel.socket = close_in_forks(tls.wrap(channel.socket, context, credentials.tls_names.get(address, host)))
        return _open(channel, credentials, address, privileged, watch)

    with contextlib.suppress(Relayed):
        return connect(always_tls=bool(credentials.tls_ca))
    return connect(always_tls=True)


def dial_local(name: str, credentials: Credentials, timeout: float, watch: Watch | None = None) -> Channel | None:
    """A connection that can share memory, or None if no process of this user listens under that name on this host."""
    sock = close_in_forks(socket.socket(socket.AF_UNIX))
    sock.settimeout(timeout)
    if sock.connect_ex(f"\0{name}") or not _same_user(sock):
        sock.close()
        return None
    return _open(Channel(sock), credentials, "a server on this host", False, watch)


def _open(channel: Channel, credentials: Credentials, peer: str, privileged: bool, watch: Watch | None) -> Channel:
    sock = channel.socket
    if watch:
        watch(sock)
    try:
        if isinstance(sock, ssl.SSLSocket):
            sock.do_handshake()
        prove(sock, credentials, peer, privileged)
    except ssl.SSLCertVerificationError as error:
        raise AuthenticationError(f"the certificate of {peer} is not trusted: {error.verify_message}") from None
    sock.settimeout(None)
    return channel


def _same_user(sock: socket.socket) -> bool:
    _, user, _ = struct.unpack("iIi", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # This finds a broken path between two live machines.
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    _stop_pacing_nearby(sock)


def _stop_pacing_nearby(sock: socket.socket) -> None:
    """Replaces BBR on a short path, where its pacing slows the bursts of a step. Reno needs no privileges."""
    with contextlib.suppress(OSError):  # A sandbox may lack this option.
        if is_nearby(sock) and sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def is_nearby(sock: socket.socket) -> bool:
    """Whether the quickest round trip of a TCP connection has taken under a millisecond."""
    with contextlib.suppress(OSError, struct.error):  # A sandbox may lack this option.
        (round_trip,) = _ROUND_TRIP.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP.size))
        return bool(round_trip < _NEARBY)
    return False


def limit_idle_silence(sock: socket.socket, seconds: float) -> None:
    """Has the system probe an idle connection, and end it when the other host answers nothing for about this long."""
    probe = min(max(int(seconds / 4), 1), 30)
    count = min(max(round(seconds / probe) - 1, 1), 127)
    for option, value in ((socket.TCP_KEEPIDLE, probe), (socket.TCP_KEEPINTVL, probe), (socket.TCP_KEEPCNT, count)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def limit_silence(sock: socket.socket, seconds: float) -> None:
    """Has the system end the connection when the other side acknowledges nothing, or reads nothing, for this long."""
    limit_idle_silence(sock, seconds)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(1000 * seconds), 2**31 - 1))


def bind(address: str) -> socket.socket:
    """A listening socket. Port 0 is any free one, and `[::]` takes IPv4 callers too."""
    host, port = split_address(address)
    try:
        # A name with both kinds of address is bound as IPv4, which is the lower family.
        family, _, _, _, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0])
        listener = socket.create_server(target, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::")
        return close_in_forks(listener)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise OSError(error.errno, f"cannot listen on {address}: {cause}") from None


def bind_local() -> tuple[socket.socket, str]:
    """A listening Unix socket and its name. It is abstract, so it leaves no file behind."""
    name, sock = f"paramhub-{os.urandom(16).hex()}", close_in_forks(socket.socket(socket.AF_UNIX))
    sock.bind(f"\0{name}")
    sock.listen(socket.SOMAXCONN)
    return sock, name


class Acceptor:
    """Accepts connections, and calls `serve` in a new thread with each that proves the token."""

    def __init__(self, credentials: Credentials, serve: Callable[[Channel], None]) -> None:
        self._credentials, self._serve = credentials, serve
        self._unproven: dict[Channel, None] = {}  # The oldest comes first.
        self._proven: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._lock = threading.Lock()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._most_unproven = min(limits.UNPROVEN_CONNECTIONS, most_files // 4)

    def open(self, listener: socket.socket) -> None:
        """Accepts connections in a new thread, until the listener is shut down."""
        if listener.family != socket.AF_UNIX and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            self._tls_context()  # Making a certificate takes a moment, which the first caller should not wait for.
        threading.Thread(target=self._accept, args=(listener,), name="paramhub acceptor", daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0 and listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            try:
                self._admit(close_in_forks(listener.accept()[0]))
            except (OSError, RuntimeError) as error:  # There are no more files or threads, or the caller has left.
                # A Unix socket still says that it listens after it was shut down.
                if getattr(error, "errno", None) == errno.EINVAL:
                    return
                _log.debug("could not accept a connection: %s", error)
                time.sleep(0.01)

    def _admit(self, sock: socket.socket) -> None:
        channel = Channel(sock)
        memory.require_for_thread()
        sock.settimeout(limits.HANDSHAKE_SECONDS)
        if not channel.local:
            _tune(sock)
        with self._lock:
            self._unproven[channel] = None
            if len(self._unproven) > self._most_unproven:  # Otherwise idle strangers could keep everyone out.
                oldest = next(iter(self._unproven))
                del self._unproven[oldest]
                shut_down(oldest.socket)
        threading.Thread(target=self._greet, args=(channel,), name="paramhub connection", daemon=True).start()

    def _greet(self, channel: Channel) -> None:
        caller = "this host"
        try:
            caller = caller if channel.local else channel.socket.getpeername()[0]
            if channel.local and not _same_user(channel.socket):
                raise AuthenticationError("the caller is another user")
            if len(self._proven) >= limits.CONNECTIONS:
                raise ConnectionError(f"there are {limits.CONNECTIONS} connections already")
            if not (first := channel.socket.recv(1, socket.MSG_PEEK)):  # A port check says nothing, and hangs up.
                return
            if first == tls.FIRST_BYTE:
                self._start_tls(channel)
            channel.privileged = demand_proof(channel.socket, self._credentials)
        except (OSError, AuthenticationError) as error:
            _log.info("refused a connection from %s: %s", caller, error)
            shut_down(channel.socket)
            return
        finally:
            with self._lock:
                self._unproven.pop(channel, None)
        channel.socket.settimeout(None)
        self._proven.add(channel)
        self._serve(channel)

    def _start_tls(self, channel: Channel) -> None:
        context = self._tls_context()
        with self._lock:  # `_admit` must not find the channel between its two sockets.
            close_in_forks(secured := tls.wrap(channel.socket, context))
            channel.socket = secured
        secured.do_handshake()

    def _tls_context(self) -> ssl.SSLContext:
        return tls.listening_context(self._credentials.tls_certificate, self._credentials.tls_key)
