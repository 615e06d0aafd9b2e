"""A record as a table for the terminal, as CSV, and as a trace for Perfetto."""

import csv
import io
import json
import textwrap
from collections.abc import Iterator

from paramhub._stats.phase import Distribution, Phase
from paramhub._stats.record import PUBLIC_COUNTERS, PUBLIC_KEYS, Key, Record
from paramhub._stats.units import duration, size
from paramhub._stats.verdict import judge

_CSV_COLUMNS = ("kind", "key", "who", "count", "seconds", "start", "median", "p99", "longest")
_FORMULA_SIGNS = ("=", "+", "-", "@")
_CLOCK_ROUNDING_NS = 1000  # a wall-clock time in a float is only good to a quarter of a microsecond


def as_table(record: Record) -> str:
    """A line for each key and counter, then the verdict."""
    rows = [["phase", "count", "total", "mean", "median", "p99", "longest"]]
    for key in PUBLIC_KEYS:
        if phases := record.phases_of(key):
            spread = Distribution(list(phases.values()))
            times = spread.total, spread.total / spread.count, spread.quantile(0.5), spread.quantile(0.99)
            rows.append([key, f"{spread.count:,}", *map(duration, (*times, spread.longest))])
        else:
            rows.append([key, "0", *"-----"])
    rows.append([""])
    for name in PUBLIC_COUNTERS:
        amount = record.counted(name)
        rows.append([name, size(amount) if name.startswith("bytes") else f"{amount:,}"])
    width = max(9, *(len(cell) for row in rows for cell in row[1:]))
    lines = [(label.ljust(19) + "".join(cell.rjust(width + 1) for cell in cells)).rstrip() for label, *cells in rows]
    verdict = judge(record)
    return "\n".join([*lines, "", verdict.cause, textwrap.fill(verdict.evidence, len(lines[0]))])


def as_csv(record: Record) -> str:
    """Rows of four kinds: "phase", "counter", "parameter" and "span"."""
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
    for who in processes:
        for start, seconds, key in spans_in_order(record.phases.get(who, {})):
            yield {"kind": "span", "key": key, "who": who, "seconds": seconds, "start": start}


def _inert(cell: object) -> object:
    """Marks text that a spreadsheet would run as a formula with the apostrophe that makes it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_SIGNS) else cell


def spans_in_order(phases: dict[Key, Phase]) -> list[tuple[float, float, Key]]:
    """Start, duration and key of a process's kept spans; one that encloses another comes before it."""
    spans = [(start, seconds, key) for key, phase in phases.items() for start, seconds in phase.spans.tolist()]
    return sorted(spans, key=lambda span: (span[0], -span[1]))


def as_trace(record: Record) -> str:
    """Trace Event JSON, with a process for each of ours and times that count from the first span."""
    lanes = {who: spans_in_order(record.phases.get(who, {})) for who in record.processes()}
    origin = min((spans[0][0] for spans in lanes.values() if spans), default=0.0)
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
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))
