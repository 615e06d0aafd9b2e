"""The processes of `paramhub serve`. Their servers do not have the driver's key, and so accept no code."""

import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from paramhub._cluster import metrics, signals
from paramhub._cluster.driver import Driver
from paramhub._engines.local import LocalEngine
from paramhub._errors import ClusterLost
from paramhub._messages import control
from paramhub._server.service import Server
from paramhub._settings import Checkpoints, ClusterConfig
from paramhub._wire.credentials import Credentials
from paramhub._wire.membership import Endpoint, call_once
from paramhub._wire.sockets import advertised, host_towards, is_wildcard, join_address, split_address

_log = logging.getLogger("paramhub.serve")
_STOPPED = "`paramhub serve` was told to stop"


@dataclass(frozen=True)
class Addresses:
    listen: str
    advertise: str | None
    server_port: int
    metrics: str | None


def serve_first(
    config: ClusterConfig,
    checkpoints: Checkpoints | None,
    credentials: Credentials,
    addresses: Addresses,
    announce: Callable[[str], None],
) -> None:
    """Runs the coordinator and, in this process, server 0. It returns after a signal and a last checkpoint."""
    host = split_address(addresses.listen)[0]
    public = addresses.advertise or (socket.gethostname() if is_wildcard(host) else host)
    public_host = split_address(advertised(public, 0))[0]
    credentials.check_certificate(public_host)
    # This process connects to the bound address, as the public one may be behind NAT. The certificate names the latter.
    credentials = replace(credentials, tls_name=public_host)
    privileged = replace(credentials, driver_key=secrets.token_bytes(32))
    with contextlib.ExitStack() as running:
        driver = Driver(
            config, checkpoints, LocalEngine(config.workers), privileged, addresses.listen, launched_servers=0
        )
        running.callback(driver.close)
        endpoint = replace(driver.endpoint, credentials=credentials)
        if addresses.metrics:
            _log.info(
                "metrics are at http://%s/metrics", running.enter_context(metrics.serving(addresses.metrics, endpoint))
            )
        server = Server(endpoint, 0, join_address(host, addresses.server_port), public_host)
        try:
            announce(advertised(public, split_address(endpoint.address)[1]))
            if config.servers > 1:
                _log.info("waiting for %d more of %d servers to join", config.servers - 1, config.servers)
            driver.membership.wait_for(lambda: driver.membership.servers)
            driver.await_resume()
            _log.info("ready for %d workers", config.workers)
            server.membership.wait_for(lambda: False)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            if driver.membership.servers:  # No round can close before all servers have joined.
                driver.await_resume()
                driver.save_last_checkpoint(interrupt)
            _stop_servers(driver)


def serve_joined(
    address: str, credentials: Credentials, listen: str | None, advertise: str | None, announce: Callable[[str], None]
) -> None:
    """Runs one more server, and returns when the first `serve` has stopped the cluster cleanly."""
    endpoint = Endpoint(address, credentials)
    call_once(endpoint, control.GetStatus(), control.Status)  # This fails for a wrong address, token or certificate.
    host = split_address(listen)[0] if listen else None
    public = advertise or (host_towards(address) if host is None or is_wildcard(host) else host)
    # The certificate is checked first, as a server that joins and then fails cannot be replaced.
    credentials.check_certificate(split_address(advertised(public, 0))[0])
    server = Server(endpoint, None, listen, public)
    try:
        try:
            announce(server.address)
            server.membership.wait_for(lambda: False)
        except (KeyboardInterrupt, SystemExit):
            _leave(server)
    except ClusterLost as lost:
        if _STOPPED not in str(lost):
            raise
        _log.info("the cluster has stopped")
    finally:
        server.membership.close("the server was stopped")


def _leave(server: Server) -> None:
    """Keeps a signalled server in the cluster while the first `serve`, if it was signalled too, writes a checkpoint.

    The first `serve` disconnects the workers before it saves, so a cluster that still has some is not stopping.
    """
    membership = server.membership
    _log.info("waiting for the cluster to stop")
    deadline = time.monotonic() + membership.config.timeout
    while True:
        membership.wait_for(lambda: False, signals.STOP_SECONDS)
        status = membership.call(control.GetStatus(), control.Status)
        if any(worker.alive for worker in status.workers) or time.monotonic() > deadline:
            raise ClusterLost(
                f"server {membership.joined.rank} has left a running cluster; to stop the cluster, with a last "
                "checkpoint, signal the first `paramhub serve`"
            )


def _stop_servers(driver: Driver) -> None:
    _log.info("stopping")
    logging.getLogger("paramhub.coordinator").disabled = True  # It would warn that each server is lost.
    with contextlib.suppress(ClusterLost):
        for index in range(driver.config.servers):
            driver.call(control.ServerEnded(index, _STOPPED), control.Reached)
    with contextlib.suppress(ClusterLost):  # Once it answers, the coordinator has told everyone and can be stopped.
        call_once(replace(driver.endpoint, timeout=driver.config.timeout), control.GetStatus(), control.Status)
