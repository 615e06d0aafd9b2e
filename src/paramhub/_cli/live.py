"""What `paramhub status` shows of a live cluster."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Iterator

import msgspec
from rich.console import Console
from rich.live import Live
from rich.text import Text

from paramhub._cluster import progress
from paramhub._core.errors import ClusterLost
from paramhub._core.text import columns, for_standard_output
from paramhub._protocol import control
from paramhub._stats.record import TableStats
from paramhub._stats.units import duration, hit_rate, size
from paramhub._transport.endpoint import Endpoint, call_once

_STATS_SECONDS = 2.0  # the longest wait for the figures of the tables
_TABLES_SECONDS = 5.0  # between two requests for them, since each asks every process


def show(endpoint: Endpoint, as_json: bool) -> None:
    summary = call_once(endpoint, control.GetSummary(), control.Summary)
    tables = _tables(endpoint)
    print(_json(summary, tables) if as_json else for_standard_output(_table(summary, None, tables)))


def watch(endpoint: Endpoint, as_json: bool) -> None:
    """Redraws the table on a terminal. A log gets it now and then, and at once when a process comes or goes."""
    pace, console = progress.Pace(), Console(stderr=True)
    shown, shown_at, tables, tables_at = None, 0.0, {}, -math.inf
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        for summary in _summaries(endpoint):
            now, processes = time.monotonic(), msgspec.structs.replace(summary.status, round=0)
            if now > tables_at + _TABLES_SECONDS:
                tables, tables_at = _tables(endpoint), now
            table = _table(summary, pace.measure(summary.steps, now), tables)
            if as_json:
                print(_json(summary, tables), flush=True)
            elif console.is_interactive:
                live.update(Text(table), refresh=True)
            elif processes != shown or now - shown_at >= progress.SECONDS_IN_A_LOG:
                print(table, end="\n\n", file=sys.stderr, flush=True)
                shown, shown_at = processes, now


def _summaries(endpoint: Endpoint) -> Iterator[control.Summary]:
    """A coordinator that has answered once gets the endpoint's timeout to come back."""
    deadline = 0.0
    while True:
        try:
            yield call_once(endpoint, control.GetSummary(), control.Summary)
            deadline = time.monotonic() + endpoint.timeout
        except ClusterLost:
            if time.monotonic() > deadline:
                raise
        time.sleep(progress.SECONDS_ON_A_TERMINAL)


def _tables(endpoint: Endpoint) -> dict[str, TableStats]:
    """A frozen process delays the statistics, and the rest is then shown without them."""
    try:
        impatient = dataclasses.replace(endpoint, timeout=min(endpoint.timeout, _STATS_SECONDS))
        return call_once(impatient, control.GetStats(), control.Pong).record.table_stats()
    except ClusterLost:
        return {}


def _table(summary: control.Summary, rate: float | None, tables: dict[str, TableStats]) -> str:
    status, facts = summary.status, f"copies of each shard: {summary.status.copies}"
    if summary.checkpoint_age is not None:
        facts += f", last checkpoint: {duration(round(summary.checkpoint_age))} ago"
    processes = {"coordinator": status.coordinator}
    for role, members in (("server", status.servers), ("worker", status.workers)):
        processes |= {f"{role} {index}": each for index, each in enumerate(members)}
    rows: list[tuple[object, ...]] = [
        (name, "alive" if each.alive else "gone" if each.pid else "not joined", each.host, each.pid)
        for name, each in processes.items()
    ]
    parts = [f"{progress.describe(summary, rate)}\n{facts}", columns(("process", "state", "host", "pid"), rows)]
    if tables:
        rows = [
            (name, f"{each.rows:,}", size(each.memory), size(each.disk), hit_rate(each.hit_rate))
            for name, each in tables.items()
        ]
        parts.append(columns(("table", "rows", "memory", "disk", "hit rate"), rows))
    return "\n\n".join(parts)


def _json(summary: control.Summary, tables: dict[str, TableStats]) -> str:
    report = msgspec.to_builtins(msgspec.structs.asdict(summary.status))
    report["tables"] = {name: each._asdict() for name, each in tables.items()}
    metrics = {name: value if math.isfinite(value) else None for name, value in summary.metrics.items()}
    return json.dumps(report | {"steps": summary.steps, "metrics": metrics, "checkpoint_age": summary.checkpoint_age})
