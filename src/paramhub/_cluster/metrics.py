"""A cluster's status and statistics, for Prometheus. Each scrape asks the coordinator."""

import contextlib
import errno
from collections.abc import Iterator
from dataclasses import replace

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from paramhub._core.errors import ClusterLost
from paramhub._protocol import control
from paramhub._stats.record import PUBLIC_COUNTERS, PUBLIC_KEYS, Record
from paramhub._transport.endpoint import Endpoint, call_once
from paramhub._transport.sockets import join_address, split_address

_SCRAPE_SECONDS = 5.0  # Half of Prometheus's default timeout.
_BY_TABLE = (
    ("memory", "memory_bytes", "What a table takes of the servers' memory, with replicas."),
    ("disk", "disk_bytes", "What a table takes of the servers' spill_dir, with replicas."),
    ("hit_rate", "hit_rate", "The share of the ids that were read without the disk."),
)


@contextlib.contextmanager
def serving(address: str, endpoint: Endpoint) -> Iterator[str]:
    """Serves the metrics over HTTP, and yields the address that was bound."""
    host, port = split_address(address)
    registry = CollectorRegistry()
    registry.register(_ClusterCollector(replace(endpoint, timeout=_SCRAPE_SECONDS)))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise OSError(error.errno or errno.EINVAL, f"cannot serve metrics on {address}: {error.strerror}") from None
    with server:
        try:
            yield join_address(host, server.server_port)
        finally:
            server.shutdown()


class _ClusterCollector(Collector):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._record = endpoint, Record()

    def collect(self) -> Iterator[Metric]:
        summary = call_once(self._endpoint, control.GetSummary(), control.Summary)
        with contextlib.suppress(ClusterLost):  # A frozen process delays the statistics, so the last ones are kept.
            self._record = call_once(self._endpoint, control.GetStats(), control.Pong).record
        yield from _summary(summary)
        yield from _statistics(self._record)


def _summary(summary: control.Summary) -> Iterator[Metric]:
    status = summary.status
    yield GaugeMetricFamily("paramhub_round", "The model's round, with those before a resume.", status.round)
    yield GaugeMetricFamily("paramhub_copies", "The fewest up-to-date live copies of any shard.", status.copies)
    alive = GaugeMetricFamily("paramhub_alive", "1 for a process that is in the cluster.", labels=["process"])
    for role, processes in (("server", status.servers), ("worker", status.workers)):
        for index, process in enumerate(processes):
            alive.add_metric([f"{role} {index}"], process.alive)
    yield alive
    logged = GaugeMetricFamily("paramhub_logged", "The latest value given to worker.log.", labels=["name"])
    for name, value in summary.metrics.items():
        logged.add_metric([name], value)
    yield logged
    if (age := summary.checkpoint_age) is not None:
        yield GaugeMetricFamily("paramhub_checkpoint_age_seconds", "Time since a checkpoint was finished.", age)


def _statistics(record: Record) -> Iterator[Metric]:
    for name in PUBLIC_COUNTERS:
        counter = CounterMetricFamily(f"paramhub_{name}", f"The counter {name} of Stats.", labels=["process"])
        for who, counters in record.counters.items():
            if name in counters:
                counter.add_metric([who], counters[name])
        yield counter
    phases = SummaryMetricFamily("paramhub_phase_seconds", "Time under a key of Stats.", labels=["process", "phase"])
    for key in PUBLIC_KEYS:
        for who, phase in record.phases_of(key).items():
            phases.add_metric([who, key], phase.count, phase.total)
    yield phases
    sizes = GaugeMetricFamily("paramhub_parameter_bytes", "What a server holds.", labels=["process", "parameter"])
    for who, parameters in record.parameters.items():
        for parameter, size in parameters.items():
            sizes.add_metric([who, parameter], size)
    yield sizes
    rows = GaugeMetricFamily("paramhub_table_rows", "The rows of a table, without replicas.", labels=["table"])
    evictions = CounterMetricFamily("paramhub_table_evictions", "The rows that a table evicted.", labels=["table"])
    for table, (stored, evicted) in record.rows().items():
        rows.add_metric([table], stored)
        evictions.add_metric([table], evicted)
    yield rows
    yield evictions
    for field, suffix, text in _BY_TABLE:
        gauge = GaugeMetricFamily(f"paramhub_table_{suffix}", text, labels=["table"])
        for table, stats in record.table_stats().items():
            if (value := getattr(stats, field)) is not None:
                gauge.add_metric([table], value)
        yield gauge
    for field, text in (("ids_read", "The ids that were read."), ("misses", "The rows that came from the disk.")):
        counter = CounterMetricFamily(f"paramhub_table_{field}", text, labels=["process", "table"])
        for who, tables in record.disk.items():
            for table, use in tables.items():
                counter.add_metric([who, table], getattr(use, field))
        yield counter
