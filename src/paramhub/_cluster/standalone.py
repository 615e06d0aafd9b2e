"""The processes of `paramhub serve`. Their servers do not have the driver's key, and so accept no code."""

import contextlib
import gc
import logging
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from paramhub._cluster import signals
from paramhub._cluster.coordinator import Deaths
from paramhub._cluster.driver import ByHand, Driver
from paramhub._cluster.state import StateFolder
from paramhub._core.errors import ClusterLost, Error
from paramhub._core.settings import Checkpoints, ClusterConfig, MemorySettings
from paramhub._engines.local import LocalEngine
from paramhub._protocol import control
from paramhub._server.service import Server
from paramhub._transport.credentials import Credentials
from paramhub._transport.endpoint import Endpoint, call_once
from paramhub._transport.sockets import advertised, host_towards, is_wildcard, join_address, split_address

_log = logging.getLogger("paramhub.serve")


@dataclass(frozen=True)
class Addresses:
    listen: str
    advertise: str | None
    server_port: int
    metrics: str | None


@dataclass(frozen=True)
class Storage:
    checkpoints: Checkpoints | None
    state: Path | None
    init_from: str | None


def serve_first(
    config: ClusterConfig,
    storage: Storage,
    credentials: Credentials,
    addresses: Addresses,
    announce: Callable[[str], None],
) -> None:
    """Runs the coordinator and, in this process, server 0. It returns after a signal and a last checkpoint."""
    host = split_address(addresses.listen)[0]
    public = addresses.advertise or (socket.gethostname() if is_wildcard(host) else host)
    public_host = split_address(advertised(public, 0))[0]
    credentials.check_certificate(public_host)
    privileged = replace(credentials, driver_key=secrets.token_bytes(32))
    with contextlib.ExitStack() as running:
        state = running.enter_context(contextlib.closing(StateFolder(storage.state))) if storage.state else None
        if state and config.replicas == 1:
            _log.warning("with --replicas 1, the cluster still ends with this process, which holds a shard's only copy")
        by_hand = ByHand(addresses.listen, state, storage.init_from, public_host)
        driver = Driver(config, storage.checkpoints, LocalEngine(config.workers), privileged, by_hand)
        running.callback(driver.close)
        endpoint = replace(driver.endpoint, credentials=replace(driver.endpoint.credentials, driver_key=b""))
        if addresses.metrics:
            driver.serve_metrics(addresses.metrics)

        def start_server() -> Server:
            return Server(endpoint, 0, join_address(host, addresses.server_port), public_host)

        servers = [start_server()]
        try:
            announce(advertised(public, split_address(endpoint.address)[1]))
            if config.servers > 1 and not driver.membership.view.map:
                _log.info("waiting for %d more of %d servers to join", config.servers - 1, config.servers)
            driver.membership.view.wait_for(lambda: driver.membership.view.map)
            driver.await_resume()
            _log.info("ready for %d workers", config.workers)
            _keep_serving(driver, servers, start_server)
        except signals.INTERRUPTS as interrupt:
            _stop(driver, interrupt)
        except Error as error:  # A cluster with a journal would otherwise wait for the next `serve`, and fail again.
            driver.shut_down(str(error))
            raise


def serve_joined(
    address: str,
    credentials: Credentials,
    listen: str | None,
    advertise: str | None,
    announce: Callable[[str], None],
    memory: MemorySettings,
) -> None:
    """Runs one more server. It returns after a signal, or when the cluster has stopped cleanly or retired it."""
    endpoint = Endpoint(address, credentials).encrypting(True)  # The cluster decides, once this server has joined it.
    call_once(endpoint, control.GetStatus(), control.Status)  # This fails for a wrong address, token or certificate.
    host = split_address(listen)[0] if listen else None
    public = advertise or (host_towards(address) if host is None or is_wildcard(host) else host)
    # The certificate is checked first, as a server that joins and then fails may take a shard's only copy along.
    credentials.check_certificate(split_address(advertised(public, 0))[0])
    server = Server(endpoint, None, listen, public, own=memory)
    if server.membership.config.encrypt and not credentials.encrypt:
        _log.warning("the cluster encrypts, as its first `paramhub serve` was started without --no-encrypt")
    try:
        try:
            announce(server.address)
            server.membership.view.wait_for(lambda: False)
        except signals.INTERRUPTS:
            _leave(server)
    except ClusterLost as lost:
        if str(lost) not in (control.STOPPED, control.RETIRED):
            raise
        _log.info("%s", lost)
    finally:
        server.membership.close("the server was stopped")


def _keep_serving(driver: Driver, servers: list[Server], start: Callable[[], Server]) -> None:
    """Replaces this process's server if it alone is lost, as when a worker cannot reach it. It never returns.

    `servers` holds the only reference to it, so that a lost one's shards can be freed.
    """
    deaths = Deaths()
    while (cause := _wait(servers.pop())) != control.RETIRED:
        driver.call(control.Begin(), control.Reached)  # This raises if the whole cluster is lost.
        if failure := deaths.add(cause):
            raise ClusterLost(failure)
        _log.warning("%s. It is started again", cause)
        servers.append(start())
        gc.collect()  # The old server's threads have ended by now, but its parts refer to each other.
    driver.membership.view.wait_for(lambda: False)


def _wait(server: Server) -> str:
    """Waits until the server has ended, and returns why."""
    with contextlib.suppress(ClusterLost):
        server.membership.view.wait_for(lambda: False)
    with contextlib.suppress(ClusterLost):
        server.wait()  # A signal in here would close the server, which the last checkpoint needs.
    return str(server.membership.view.lost)


def _leave(server: Server) -> None:
    """Keeps a signalled server in the cluster until a checkpoint holds its shards.

    If the first `serve` was signalled too, its last checkpoint is under way by then, and this one waits behind it.
    """
    membership = server.membership
    _log.info("waiting for the cluster to stop")
    membership.view.wait_for(lambda: False, signals.STOP_SECONDS)
    if membership.call(control.GetStatus(), control.Status).copies:  # No round can close before all have joined.
        membership.call(control.Checkpoint(), control.Reached)
    _log.info("server %d leaves the cluster", membership.joined.rank)


def _stop(driver: Driver, interrupt: BaseException) -> None:
    try:
        if driver.membership.view.map:  # No round can close before all servers have joined.
            driver.await_resume()
            driver.save_last_checkpoint(interrupt)
    except Error as error:
        driver.shut_down(f"the cluster was stopped without its last checkpoint: {error}")
        raise
    _log.info("stopping")
    driver.shut_down(control.STOPPED)
