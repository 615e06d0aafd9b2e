"""A server's process: it listens, joins the cluster and follows the log."""

import logging
import threading
import time
import traceback

import msgspec

from paramhub import _torch_rule, functions, rules  # noqa: F401  (importing them makes them known by name)
from paramhub._errors import ClusterLost
from paramhub._messages import control
from paramhub._server.applier import Applier
from paramhub._server.connection import Connection
from paramhub._wire.channel import Channel, shut_down
from paramhub._wire.membership import Endpoint, Membership, this_process
from paramhub._wire.sockets import Acceptor, advertised, bind, bind_local, host_towards, join_address, split_address

_log = logging.getLogger("paramhub.server")
_entries = msgspec.msgpack.Decoder(control.Entry)


class Server:
    """Joins at once, and serves in threads.

    By default it listens on a free port of the interface that leads to the coordinator. `advertise` is the host, or
    host and port, that others reach it by.
    """

    def __init__(
        self, endpoint: Endpoint, index: int | None = None, listen: str | None = None, advertise: str | None = None
    ) -> None:
        listen = listen or join_address(host_towards(endpoint.address), 0)
        listener, (local_listener, local_name) = bind(listen), bind_local()
        self._listeners = listener, local_listener
        self.address = advertised(advertise or split_address(listen)[0], listener.getsockname()[1])
        acceptor = Acceptor(endpoint.credentials, self._serve)
        hello = control.JoinServer(this_process(), index, control.ServerAddress(self.address, local_name))
        self.membership = Membership(endpoint, hello)
        self._applier = Applier(self.membership)
        for each in self._listeners:
            acceptor.open(each)
        threading.Thread(target=self._follow, name="paramhub applier", daemon=True).start()
        _log.info("server %d listens on %s", self.membership.joined.rank, self.address)

    def wait(self) -> None:
        """Raises `ClusterLost` when the membership ends, which is the only way that a server stops."""
        try:
            self.membership.wait_for(lambda: False)
        finally:
            self.membership.close("the server was stopped")
            for listener in self._listeners:
                shut_down(listener)

    def _serve(self, channel: Channel) -> None:
        self.membership.watch(channel.socket)
        try:
            Connection(channel, self._applier).serve()
        except OSError as error:
            _log.debug("a connection ended: %s", error)
        finally:
            channel.close()

    def _follow(self) -> None:
        try:
            log, noted = self.membership.dial(), time.monotonic()
            log.send(control.Follow(self.membership.joined.member))
            while True:
                if done := self._applier.apply(log.receive(_entries)):
                    log.send(done)
                if time.monotonic() > noted + 2:
                    self._applier.note_sizes()
                    noted = time.monotonic()
        except OSError as error:
            self.membership.broken(error)
        except BaseException as error:  # a server that has skipped an entry must not go on
            if not isinstance(error, ClusterLost):
                _log.error("server %d cannot apply the log:\n%s", self.membership.joined.rank, traceback.format_exc())
            self.membership.close(f"the server could not apply the log: {error!r}")
