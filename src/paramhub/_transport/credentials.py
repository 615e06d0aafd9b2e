"""Proving the token, by challenge and response in messages of fixed size. The token itself never travels.

    caller:   "paramhub", protocol version, which key, nonce
    listener: "paramhub", protocol version, nonce, whether it has a user's certificate, the route that it sees
    caller:   HMAC(key, "caller" + both greetings + the TLS session's id)
    listener: HMAC(key, "listener" + both greetings + the TLS session's id), or zeros

The caller proves first, so a stranger who calls gets nothing to guess the token against. A relay that decrypts has a
different TLS session with each side, so neither side's proof holds for the other. The key is the token or, for the
driver's commands, the driver's key, which the token does not give. That key also signs code.
"""

import hashlib
import hmac
import ipaddress
import os
import socket
import struct
from dataclasses import dataclass, field

from paramhub._core.errors import AuthenticationError
from paramhub._transport import tls

PROTOCOL = 7
_MAGIC = b"paramhub"
_CALLER, _LISTENER = struct.Struct("<8sH?16s"), struct.Struct("<8sH16s")  # These are the same in every version.
_LISTENER_FACTS = struct.Struct("<?32s")
_PROOF_BYTES = 32


@dataclass(frozen=True)
class Credentials:
    """A process's secrets, and when it uses TLS.

    With `encrypt`, it calls other hosts over TLS. With the file `tls_ca`, it does so even on its own host, and checks
    the listener's certificate. A listener always accepts TLS, and with `tls_certificate` nothing else.
    """

    token: str = field(repr=False)
    driver_key: bytes = field(default=b"", repr=False)
    tls_ca: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    # A certificate must name the host that is called, unless this gives another name for that address.
    tls_names: dict[str, str] = field(default_factory=dict, hash=False)
    encrypt: bool = True

    def sign(self, *parts: bytes) -> bytes:
        if not self.driver_key:
            raise AuthenticationError("only the driver's own processes send and accept code")
        return hmac.digest(
            self.driver_key, b"code" + b"".join(hmac.digest(b"", part, "sha256") for part in parts), "sha256"
        )

    def check_certificate(self, host: str) -> None:
        """Raises if those who call this process as `host` would not trust the user's certificate."""
        if self.tls_certificate and self.tls_ca:
            tls.check_certificate(self.tls_certificate, self.tls_key, self.tls_ca, host)


class Relayed(Exception):
    """A plain connection that seemed to stay on this host goes through a tunnel or a proxy, and so needs TLS."""


def stays_on_host(sock: socket.socket) -> bool:
    """Whether both ends of a TCP connection are on this host, as far as this end can tell."""
    (ours, _), (theirs, _) = _ends(sock)
    return ours == theirs or theirs.is_loopback


def prove(sock: socket.socket, credentials: Credentials, peer: str, privileged: bool) -> None:
    """Proves the token as the caller, and checks the listener's proof."""
    key = credentials.driver_key if privileged else credentials.token.encode()
    session, route = tls.session_id(sock), _route(sock)
    ours = _CALLER.pack(_MAGIC, PROTOCOL, privileged, os.urandom(16))
    sock.sendall(ours)
    theirs = _exactly(sock, _LISTENER.size)
    magic, protocol, _ = _LISTENER.unpack(theirs)
    if magic != _MAGIC:
        raise AuthenticationError(f"{peer} does not answer as paramhub; check the address")
    if protocol != PROTOCOL:
        raise AuthenticationError(
            f"{peer} speaks protocol version {protocol} and this process version {PROTOCOL}; "
            "install the same release of paramhub on both"
        )
    facts = _exactly(sock, _LISTENER_FACTS.size)
    certified, their_route = _LISTENER_FACTS.unpack(facts)
    if certified and not credentials.tls_ca:
        raise AuthenticationError(
            f"{peer} has a TLS certificate of its own; name the one to trust in PARAMHUB_TLS_CA, and give a server "
            "--tls-certificate"
        )
    if credentials.encrypt and not session and their_route != route:
        raise Relayed
    transcript = ours + theirs + facts + session
    sock.sendall(_proof(key, b"caller", transcript))
    if not hmac.compare_digest(_exactly(sock, _PROOF_BYTES), _proof(key, b"listener", transcript)):
        raise AuthenticationError(f"{peer} has another token" + ", or something between decrypts TLS" * bool(session))


def demand_proof(sock: socket.socket, credentials: Credentials) -> bool:
    """Checks the caller's proof and answers it, as the listener. Returns whether the caller has the driver's key."""
    session, theirs = tls.session_id(sock), _exactly(sock, _CALLER.size)
    magic, protocol, privileged, _ = _CALLER.unpack(theirs)
    if magic != _MAGIC:
        raise AuthenticationError("the caller is not paramhub")
    certified = bool(credentials.tls_certificate) and sock.family != socket.AF_UNIX
    ours = _LISTENER.pack(_MAGIC, PROTOCOL, os.urandom(16)) + _LISTENER_FACTS.pack(certified, _route(sock))
    sock.sendall(ours)
    if protocol != PROTOCOL:
        raise AuthenticationError(f"the caller speaks protocol version {protocol}, and this process {PROTOCOL}")
    if certified and not session:
        raise AuthenticationError("the caller does not use TLS")
    key, transcript = credentials.driver_key if privileged else credentials.token.encode(), theirs + ours + session
    if not hmac.compare_digest(_exactly(sock, _PROOF_BYTES), _proof(key, b"caller", transcript)) or not key:
        sock.sendall(bytes(_PROOF_BYTES))
        raise AuthenticationError("the caller has another token")
    sock.sendall(_proof(key, b"listener", transcript))
    return bool(privileged)


def _route(sock: socket.socket) -> bytes:
    """A digest of the two ends of a connection within a host. Both sides get the same unless a relay is between."""
    if sock.family == socket.AF_UNIX or not stays_on_host(sock):
        return bytes(32)
    return hashlib.sha256(b"".join(sorted(host.packed + port.to_bytes(2) for host, port in _ends(sock)))).digest()


def _ends(sock: socket.socket) -> list[tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]]:
    """This end's address and port, and the peer's. An IPv6 listener sees IPv4 addresses in a form of its own."""
    ends = [(ipaddress.ip_address(end[0]), end[1]) for end in (sock.getsockname(), sock.getpeername())]
    return [(getattr(host, "ipv4_mapped", None) or host, port) for host, port in ends]


def _proof(key: bytes, side: bytes, transcript: bytes) -> bytes:
    return hmac.digest(key, side + transcript, "sha256")


def _exactly(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed before the token was proved")
        data += more
    return data
