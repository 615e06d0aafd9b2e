"""A cluster whose servers the user starts. They have no driver's key, and so accept no code."""

import contextlib
import logging
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

from paramhub._cluster import metrics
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


def lead(
    config: ClusterConfig,
    checkpoints: Checkpoints | None,
    credentials: Credentials,
    addresses: Addresses,
    announce: Callable[[str], None],
) -> None:
    """Runs the coordinator and, in this process, server 0, until `KeyboardInterrupt` or `ClusterLost`."""
    host = split_address(addresses.listen)[0]
    public = addresses.advertise or (socket.gethostname() if is_wildcard(host) else host)
    public_host = split_address(advertised(public, 0))[0]
    credentials.check_certificate(public_host)
    credentials = replace(
        credentials, tls_name=public_host
    )  # this process calls the bound address, as the public one may be NAT
    keyed = replace(credentials, driver_key=secrets.token_bytes(32))
    with contextlib.ExitStack() as running:
        driver = Driver(config, checkpoints, LocalEngine(config.workers), keyed, addresses.listen, launched_servers=0)
        running.callback(driver.close)
        endpoint = replace(driver.endpoint, credentials=credentials)
        if addresses.metrics:
            _log.info(
                "metrics are at http://%s/metrics", running.enter_context(metrics.served(addresses.metrics, endpoint))
            )
        server = Server(endpoint, 0, join_address(host, addresses.server_port), public_host)
        announce(advertised(public, split_address(endpoint.address)[1]))
        if config.servers > 1:
            _log.info("waiting for %d more of %d servers to join", config.servers - 1, config.servers)
        ready = False
        try:
            driver.membership.wait_for(lambda: driver.membership.servers)
            driver.await_resume()
            ready = True
            _log.info("ready for %d workers", config.workers)
            server.membership.wait_for(lambda: False)
        except KeyboardInterrupt:
            _stop(driver, save=ready and checkpoints is not None)
            raise


def join(
    address: str, credentials: Credentials, listen: str | None, advertise: str | None, announce: Callable[[str], None]
) -> None:
    """Runs one more server, until `KeyboardInterrupt`, `ClusterLost` or a clean stop of the first."""
    endpoint = Endpoint(address, credentials)
    call_once(endpoint, control.GetStatus(), control.Status)  # a wrong address, token or certificate shows here
    host = split_address(listen)[0] if listen else None
    public = advertise or (host_towards(address) if host is None or is_wildcard(host) else host)
    credentials.check_certificate(split_address(advertised(public, 0))[0])  # once it has joined, its place is spent
    server = Server(endpoint, None, listen, public)
    announce(server.address)
    try:
        server.wait()
    except ClusterLost as lost:
        if _STOPPED not in str(lost):
            raise
        _log.info("the cluster has stopped")


def _stop(driver: Driver, save: bool) -> None:
    if save:
        driver.call(control.EndRun(failed=True), control.Reached)  # so that no round closes without some workers
        driver.call(control.EndRun(failed=False), control.Reached)  # which saves
    _log.info("stopping")
    logging.getLogger("paramhub.coordinator").disabled = True  # it would warn of each server
    with contextlib.suppress(ClusterLost):
        for index in range(driver.config.servers):
            driver.call(control.ServerEnded(index, _STOPPED), control.Reached)
    with contextlib.suppress(ClusterLost):  # an answer shows that the coordinator has told all, and may be killed
        call_once(replace(driver.endpoint, timeout=driver.config.timeout), control.GetStatus(), control.Status)
