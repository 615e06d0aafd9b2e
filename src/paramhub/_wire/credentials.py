"""Proving the token, by challenge and response in messages of fixed size. The token itself never travels.

    caller:   "paramhub", protocol version, which key, nonce
    listener: "paramhub", protocol version, nonce
    caller:   HMAC(key, "caller" + both greetings)
    listener: HMAC(key, "listener" + both greetings), or zeros

The caller proves first, so a stranger gets nothing to guess the token against. The key is the token or, for the
driver's commands, the driver's key, which the token does not give. That key also signs code.
"""

import contextlib
import functools
import hmac
import os
import socket
import ssl
import struct
from dataclasses import dataclass, field

from paramhub._errors import AuthenticationError

PROTOCOL = 2
_MAGIC = b"paramhub"
_CALLER, _LISTENER = struct.Struct("<8sH?16s"), struct.Struct("<8sH16s")
_PROOF_BYTES = 32


@dataclass(frozen=True)
class Credentials:
    """A process's secrets. It calls over TLS if it has the file `tls_ca`, and listens so with `tls_certificate`."""

    token: str = field(repr=False)
    driver_key: bytes = field(default=b"", repr=False)
    tls_ca: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    tls_name: str | None = None  # A peer's certificate must have this name or, by default, that of the host.

    def sign(self, *parts: bytes) -> bytes:
        if not self.driver_key:
            raise AuthenticationError("only the driver's own processes send and accept code")
        return hmac.digest(
            self.driver_key, b"code" + b"".join(hmac.digest(b"", part, "sha256") for part in parts), "sha256"
        )

    def calling_context(self) -> ssl.SSLContext | None:
        return _calling_context(self.tls_ca) if self.tls_ca else None

    def listening_context(self) -> ssl.SSLContext | None:
        return _listening_context(self.tls_certificate, self.tls_key) if self.tls_certificate else None

    def check_certificate(self, host: str) -> None:
        """Does a TLS handshake with itself in memory, to fail now if every caller of `host` would fail later."""
        calling, listening = self.calling_context(), self.listening_context()
        if not (calling and listening):
            return
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        sides = calling.wrap_bio(back, there, server_hostname=host), listening.wrap_bio(there, back, server_side=True)
        try:
            for side in sides * 3:
                with contextlib.suppress(ssl.SSLWantReadError):
                    side.do_handshake()
        except ssl.SSLCertVerificationError as error:
            raise AuthenticationError(
                f"{self.tls_certificate} would not be trusted by those who call {host} and trust {self.tls_ca}: "
                f"{error.verify_message}"
            ) from None


@functools.cache
def _calling_context(authority: str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise ValueError(f"cannot read a TLS certificate from {authority}: {error.strerror}") from None
    # The file may hold the peer's own certificate, and not its root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


@functools.cache
def _listening_context(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # Without a password, OpenSSL would prompt for one.
    except OSError as error:
        files = f"{certificate} and {key}" if key else certificate
        raise ValueError(
            f"cannot read a TLS certificate and its unencrypted key from {files}: {error.strerror}"
        ) from None
    return context


def prove(sock: socket.socket, credentials: Credentials, peer: str, privileged: bool) -> None:
    """Proves the token as the caller, and checks the listener's proof."""
    key = credentials.driver_key if privileged else credentials.token.encode()
    ours = _CALLER.pack(_MAGIC, PROTOCOL, privileged, os.urandom(16))
    sock.sendall(ours)
    theirs = _exactly(sock, _LISTENER.size)
    magic, protocol, _ = _LISTENER.unpack(theirs)
    if magic != _MAGIC:
        raise AuthenticationError(f"{peer} does not answer as paramhub; check the address, and whether it needs TLS")
    if protocol != PROTOCOL:
        raise AuthenticationError(
            f"{peer} speaks protocol version {protocol} and this process version {PROTOCOL}; "
            "install the same release of paramhub on both"
        )
    sock.sendall(_proof(key, b"caller", ours + theirs))
    if not hmac.compare_digest(_exactly(sock, _PROOF_BYTES), _proof(key, b"listener", ours + theirs)):
        raise AuthenticationError(f"{peer} has another token")


def demand_proof(sock: socket.socket, credentials: Credentials) -> bool:
    """Checks the caller's proof and answers it, as the listener. Returns whether the caller has the driver's key."""
    theirs = _exactly(sock, _CALLER.size)
    magic, protocol, privileged, _ = _CALLER.unpack(theirs)
    if magic != _MAGIC:
        raise AuthenticationError("the caller is not paramhub, or expects TLS")
    ours = _LISTENER.pack(_MAGIC, PROTOCOL, os.urandom(16))
    sock.sendall(ours)
    if protocol != PROTOCOL:
        raise AuthenticationError(f"the caller speaks protocol version {protocol}, and this process {PROTOCOL}")
    key = credentials.driver_key if privileged else credentials.token.encode()
    if not hmac.compare_digest(_exactly(sock, _PROOF_BYTES), _proof(key, b"caller", theirs + ours)) or not key:
        sock.sendall(bytes(_PROOF_BYTES))
        raise AuthenticationError("the caller has another token")
    sock.sendall(_proof(key, b"listener", theirs + ours))
    return bool(privileged)


def _proof(key: bytes, side: bytes, greetings: bytes) -> bytes:
    return hmac.digest(key, side + greetings, "sha256")


def _exactly(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed before the token was proved")
        data += more
    return data
