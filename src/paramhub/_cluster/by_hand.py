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
from paramhub._server.service import Server
from paramhub._settings import Checkpoints, Plan
from paramhub._wire import control
from paramhub._wire.member import Contact, visit
from paramhub._wire.sockets import advertised, host_towards, is_wildcard, join_address, split_address
from paramhub._wire.trust import Trust

_log = logging.getLogger("paramhub.serve")
_STOPPED = "`paramhub serve` was told to stop"


@dataclass(frozen=True)
class Addresses:
    listen: str
    advertise: str | None
    server_port: int
    metrics: str | None


def lead(
    plan: Plan, checkpoints: Checkpoints | None, trust: Trust, addresses: Addresses, announce: Callable[[str], None]
) -> None:
    """Runs the coordinator and, in this process, server 0, until `KeyboardInterrupt` or `ClusterLost`."""
    host = split_address(addresses.listen)[0]
    public = addresses.advertise or (socket.gethostname() if is_wildcard(host) else host)
    public_host = split_address(advertised(public, 0))[0]
    trust.check_certificate(public_host)
    trust = replace(trust, tls_name=public_host)  # this process calls the bound address, as the public one may be NAT
    keyed = replace(trust, driver_key=secrets.token_bytes(32))
    with contextlib.ExitStack() as running:
        driver = Driver(plan, checkpoints, LocalEngine(plan.workers), keyed, addresses.listen, launched_servers=0)
        running.callback(driver.close)
        contact = replace(driver.contact, trust=trust)
        if addresses.metrics:
            _log.info(
                "metrics are at http://%s/metrics", running.enter_context(metrics.served(addresses.metrics, contact))
            )
        server = Server(contact, 0, join_address(host, addresses.server_port), public_host)
        announce(advertised(public, split_address(contact.address)[1]))
        if plan.servers > 1:
            _log.info("waiting for %d more of %d servers to join", plan.servers - 1, plan.servers)
        ready = False
        try:
            driver.member.wait_for(lambda: driver.member.servers)
            driver.await_resume()
            ready = True
            _log.info("ready for %d workers", plan.workers)
            server.member.wait_for(lambda: False)
        except KeyboardInterrupt:
            _stop(driver, save=ready and checkpoints is not None)
            raise


def join(
    address: str, trust: Trust, listen: str | None, advertise: str | None, announce: Callable[[str], None]
) -> None:
    """Runs one more server, until `KeyboardInterrupt`, `ClusterLost` or a clean stop of the first."""
    contact = Contact(address, trust)
    visit(contact, control.GetStatus(), control.Status)  # a wrong address, token or certificate shows here
    host = split_address(listen)[0] if listen else None
    public = advertise or (host_towards(address) if host is None or is_wildcard(host) else host)
    trust.check_certificate(split_address(advertised(public, 0))[0])  # once it has joined, its place is spent
    server = Server(contact, None, listen, public)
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
        for index in range(driver.plan.servers):
            driver.call(control.ServerEnded(index, _STOPPED), control.Reached)
    with contextlib.suppress(ClusterLost):  # an answer shows that the coordinator has told all, and may be killed
        visit(replace(driver.contact, timeout=driver.plan.timeout), control.GetStatus(), control.Status)
