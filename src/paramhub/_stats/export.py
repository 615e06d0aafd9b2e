"""A record as a table for the terminal, as CSV, and as a trace for Perfetto."""

import csv
import io
import json
import math
import textwrap
from collections.abc import Iterator

from paramhub._core.text import for_standard_output, printable
from paramhub._stats.phase import Distribution, Phase
from paramhub._stats.record import PUBLIC_COUNTERS, PUBLIC_KEYS, Key, Record
from paramhub._stats.units import duration, size
from paramhub._stats.verdict import judge

_CSV_COLUMNS = ("kind", "key", "who", "count", "seconds", "start", "median", "p99", "longest", "round", "value")
_FORMULA_SIGNS = ("=", "+", "-", "@")
_CLOCK_ROUNDING_NS = 1000  # A float holds a wall-clock time only to a quarter of a microsecond.


def as_table(record: Record) -> str:
    """A line for each key, counter and metric, then the verdict."""
    rows = [["phase", "count", "total", "mean", "median", "p99", "longest"]]
    for key in PUBLIC_KEYS:
        if phases := record.phases_of(key):
            spread = Distribution(list(phases.values()))
            times = spread.total, spread.total / spread.count, spread.quantile(0.5), spread.quantile(0.99)
            rows.append(
                [key, f"{spread.count:,}", *(duration(each).replace("µ", "u") for each in (*times, spread.longest))]
            )
        else:
            rows.append([key, "0", *"-----"])
    rows.append([""])
    for counter in PUBLIC_COUNTERS:
        amount = record.counted(counter)
        rows.append([counter, size(amount) if counter.startswith("bytes") else f"{amount:,}"])
    if record.metrics:
        rows += [[""], ["metric", "first", "latest", "lowest", "highest", "round"]]
    for name, curve in record.metrics.items():
        _, values = curve.arrays()
        shown = values[0], values[-1], values.min(), values.max()
        rows.append([for_standard_output(printable(name)), *(f"{value:.4g}" for value in shown), f"{curve.round:,}"])
    labels = min(max(19, *(len(row[0]) for row in rows)), 40)
    width = max(9, *(len(cell) for row in rows for cell in row[1:]))
    lines = [
        (label.ljust(labels) + "".join(cell.rjust(width + 1) for cell in cells)).rstrip() for label, *cells in rows
    ]
    verdict = judge(record)
    evidence = verdict.evidence.replace("µ", "u")
    return "\n".join([*lines, "", verdict.cause, textwrap.fill(evidence, len(lines[0]))])


def as_csv(record: Record) -> str:
    """The column "kind" says what a row describes."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS)
    writer.writeheader()
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in _csv_rows(record))
    return text.getvalue()


def _csv_rows(record: Record) -> Iterator[dict[str, object]]:
    processes = record.processes()
    for who in processes:
        for key, phase in record.phases.get(who, {}).items():
            spread = Distribution([phase])
            times = {"median": spread.quantile(0.5), "p99": spread.quantile(0.99), "longest": phase.longest}
            yield {"kind": "phase", "key": key, "who": who, "count": phase.count, "seconds": phase.total, **times}
        for counter, amount in record.counters.get(who, {}).items():
            yield {"kind": "counter", "key": counter, "who": who, "count": amount}
        for name, nbytes in record.parameters.get(who, {}).items():
            yield {"kind": "parameter", "key": name, "who": who, "count": nbytes}
        for name, (rows, evictions) in record.tables.get(who, {}).items():
            yield {"kind": "rows", "key": name, "who": who, "count": rows}
            yield {"kind": "evictions", "key": name, "who": who, "count": evictions}
        for name, use in record.disk.get(who, {}).items():
            for kind, count in zip(("disk", "ids_read", "misses"), use, strict=True):
                yield {"kind": kind, "key": name, "who": who, "count": count}
    for name, traffic in record.traffic.items():
        yield {"kind": "pulled", "key": name, "count": traffic.bytes_pulled, "seconds": traffic.pull_seconds}
        yield {"kind": "pushed", "key": name, "count": traffic.bytes_pushed}
    for name, curve in record.metrics.items():
        for point in curve.points():
            yield {"kind": "metric", "key": name, "start": point.time, "round": point.round, "value": point.value}
    for mark in record.marks:
        yield {"kind": "event", "key": mark.kind, "who": mark.text, "start": mark.time, "round": mark.round}
    for who in processes:
        for start, seconds, key in spans_in_order(record.phases.get(who, {})):
            yield {"kind": "span", "key": key, "who": who, "seconds": seconds, "start": start}


def _inert(cell: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_SIGNS) else cell


def spans_in_order(phases: dict[Key, Phase]) -> list[tuple[float, float, Key]]:
    """Start, duration and key of a process's kept spans; one that encloses another comes before it."""
    spans = [(start, seconds, key) for key, phase in phases.items() for start, seconds in phase.spans.tolist()]
    return sorted(spans, key=lambda span: (span[0], -span[1]))


def as_trace(record: Record) -> str:
    """Trace Event JSON, with a process for each of ours and times that count from the first event."""
    lanes = {who: spans_in_order(record.phases.get(who, {})) for who in record.processes()}
    curves = {name: curve.points() for name, curve in record.metrics.items()}
    firsts = [spans[0][0] for spans in lanes.values() if spans] + [points[0].time for points in curves.values()]
    origin = min(firsts + [mark.time for mark in record.marks], default=0.0)
    events: list[dict[str, object]] = []
    for pid, (who, spans) in enumerate(lanes.items(), start=1):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": who}})
        # Perfetto drops a span that partly overlaps another on its track, so each takes the first free track.
        track_ends: list[int] = []
        for start, seconds, key in spans:
            begin, length = round((start - origin) * 1e9), round(seconds * 1e9)
            free = (track for track, end in enumerate(track_ends) if end <= begin + _CLOCK_ROUNDING_NS)
            track = next(free, len(track_ends))
            if track == len(track_ends):
                track_ends.append(0)
            end = max(begin + length, track_ends[track])
            begin, track_ends[track] = max(begin, track_ends[track]), end
            times = {"ts": begin / 1000, "dur": (end - begin) / 1000}
            events.append({"ph": "X", "pid": pid, "tid": pid * 10_000 + track, "name": key, **times})
    pid = len(lanes) + 1
    if curves:
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": "metrics"}})
    for name, points in curves.items():
        events += [
            {"ph": "C", "pid": pid, "name": name, "ts": (point.time - origin) * 1e6, "args": {"value": point.value}}
            for point in points
            if math.isfinite(point.value)  # JSON has no NaN or infinity.
        ]
    events += [{"ph": "i", "s": "g", "name": str(mark), "ts": (mark.time - origin) * 1e6} for mark in record.marks]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))
