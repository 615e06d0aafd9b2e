"""The HTML report: one page that loads nothing and runs no script."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from html import escape
from importlib.resources import files

from paramhub._stats import charts
from paramhub._stats.charts import SIGNS, STACKING, colour_class
from paramhub._stats.phase import Distribution, Window
from paramhub._stats.plots import plot
from paramhub._stats.record import MarkKind, Record
from paramhub._stats.units import duration, hit_rate, percent, size
from paramhub._stats.verdict import SERVING, Verdict, judge

_PARAMETERS_LISTED = 12
_EVENTS_LISTED = 20


def as_html(record: Record) -> str:
    """The whole page. Sections with nothing to show are left out."""
    verdict, window = judge(record), record.extent()
    sections = [
        _header(record, window, verdict),
        _figures(record, window),
        _metrics(record),
        _timelines(record, window, verdict.culprit) if window else "",
        _events(record, window),
        _phases(record),
        _servers(record, window, verdict.culprit),
        _tables(record),
    ]
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>paramhub report</title>
<style>{files(__package__).joinpath("report.css").read_text(encoding="utf-8")}</style>
</head>
<body><main>{"".join(sections)}</main></body>
</html>
"""


def _header(record: Record, window: Window | None, verdict: Verdict) -> str:
    facts = [_counted(len(record.processes(role)), role) for role in ("worker", "server")]
    if window:
        facts.append(f"{datetime.fromtimestamp(window[0], UTC):%Y-%m-%d %H:%M} UTC")
    advice = f'<p class="advice">{escape(verdict.advice)}</p>' if verdict.advice else ""
    return (
        f'<header><div class="masthead"><b>paramhub</b><span>{" · ".join(facts)}</span></div>'
        f"<h1>{escape(verdict.cause)}</h1><p>{escape(verdict.evidence)}</p>{advice}</header>"
    )


def _figures(record: Record, window: Window | None) -> str:
    figures = {
        "elapsed": duration(window[1] - window[0] if window else 0),
        "rounds": f"{record.counted('rounds'):,}",
        "steps": f"{record.counted('steps'):,}",
        "steps dropped": f"{record.counted('steps_dropped'):,}",
        "pulled": size(record.counted("bytes_pulled")),
        "pushed": size(record.counted("bytes_pushed")),
    }
    return f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{value}</dd></div>' for name, value in figures.items())}</dl>"


def _metrics(record: Record) -> str:
    if not record.metrics:
        return ""
    columns = min(len(record.metrics), 3) if len(record.metrics) != 4 else 2
    plots = "".join(plot(name, curve, record.marks, columns) for name, curve in record.metrics.items())
    body = f'<div class="plots" style="--columns:{columns}">{plots}</div>'
    return _section("Metrics", "What the workers logged, by round, and the latest value", body)


def _timelines(record: Record, window: Window, culprit: str | None) -> str:
    legend = [_swatch(key) for key in STACKING if record.phases_of(key)]
    legend += [_sign(kind, kind) for kind in SIGNS if any(mark.kind == kind for mark in record.marks)]
    body = f'<div class="legend">{"".join(legend)}</div>{charts.overview(record, window, culprit)}'
    if steps := charts.close_up_window(record):
        body += _heading("h3", "Close-up", f"Single spans, {duration(steps[0] - window[0])} into the run")
        body += charts.close_up(record, steps, culprit)
    return _section("Timeline", "The share of each moment that a process spent in each phase", body)


def _events(record: Record, window: Window | None) -> str:
    marks = sorted(record.marks, key=lambda mark: mark.time)
    checkpoints = [mark for mark in marks if mark.kind == "checkpoint"]
    others = [mark for mark in marks if mark.kind != "checkpoint"]
    listed = sorted(others[-_EVENTS_LISTED:] + checkpoints[-1:], key=lambda mark: mark.time)
    if not listed:
        return ""
    began = min(marks[0].time, window[0]) if window else marks[0].time
    rows = (
        [
            f"{datetime.fromtimestamp(mark.time, UTC):%Y-%m-%d %H:%M:%S}",
            _sign(mark.kind, str(mark)),
            duration(mark.time - began),
            f"{mark.round:,}",
        ]
        for mark in listed
    )
    which = f"The latest {_EVENTS_LISTED} deaths" if len(others) > _EVENTS_LISTED else "Deaths"
    table = _table("events", ["UTC", "Event", "Into the run", "Round"], rows)
    return _section("Events", f"{which}, rebuilds and resizes, and the last checkpoint", table)


def _phases(record: Record) -> str:
    spreads = {key: Distribution(list(phases.values())) for key in STACKING if (phases := record.phases_of(key))}
    if not spreads:
        return ""
    histograms = charts.Histograms(list(spreads.values()))
    rows = (
        [
            _swatch(key),
            histograms.draw(key, spread),
            f"{spread.count:,}",
            *map(duration, (spread.quantile(0.5), spread.quantile(0.99), spread.longest, spread.total)),
        ]
        for key, spread in spreads.items()
    )
    table = _table("phases", ["Phase", histograms.axis(), "Count", "Median", "p99", "Longest", "Total"], rows)
    return _section("Phases", "How long each one took, over all processes", table)


def _servers(record: Record, window: Window | None, culprit: str | None) -> str:
    servers = record.processes("server")
    if not servers:
        return ""
    elapsed = window[1] - window[0] if window else 0
    full_bar = max(elapsed, *(record.seconds(who, *SERVING) for who in servers))
    rows = (
        [
            f'<span class="culprit">{escape(who)}</span>' if who == culprit else escape(who),
            _bar([(colour_class(key), key, record.seconds(who, key)) for key in SERVING], full_bar),
            percent(record.seconds(who, *SERVING), elapsed),
            duration(record.seconds(who, *SERVING)),
            size(record.counters.get(who, {}).get("bytes_in", 0)),
            size(record.counters.get(who, {}).get("bytes_out", 0)),
            size(sum(record.parameters.get(who, {}).values())),
        ]
        for who in servers
    )
    table = _table("servers", ["Server", "Load", "Busy", "Worked", "Received", "Sent", "Holds"], rows)
    return _section("Servers", "Time spent serving pulls, merging steps and updating", table + _parameters(record))


def _parameters(record: Record) -> str:
    held = {who: record.parameters.get(who, {}) for who in record.processes("server")}
    totals: Counter[str] = Counter()
    for sizes in held.values():
        totals.update(sizes)
    if not totals:
        return ""
    rows = []
    for name, total in totals.most_common(_PARAMETERS_LISTED):
        shares = {who: sizes[name] for who, sizes in held.items() if sizes.get(name)}
        fullest = max(shares, key=shares.__getitem__, default=None)
        rows.append(
            [
                f'<code title="{escape(name)}">{escape(name)}</code>',
                _bar([("held", f"{who}: {size(nbytes)}", nbytes) for who, nbytes in shares.items()], total),
                f"{percent(shares[fullest], total)} on {escape(fullest)}" if fullest else "",
                size(total),
            ]
        )
    listed = f"The largest {len(rows)} of {len(totals):,}, and how" if len(rows) < len(totals) else "How"
    heading = _heading("h3", "Parameters", f"{listed} each is split over the servers")
    return heading + _table("parameters", ["Name", "Split", "Largest share", "Size"], rows)


def _tables(record: Record) -> str:
    tables = sorted(record.table_stats().items(), key=lambda each: (-each[1].seconds, -each[1].rows))
    if not tables:
        return ""
    spills = any(table.disk or table.hit_rate is not None for _, table in tables)
    rows = (
        [
            f'<code title="{escape(name)}">{escape(name)}</code>',
            _bar([("held", duration(table.seconds), table.seconds)], tables[0][1].seconds or 1),
            duration(table.seconds),
            size(table.bytes_pulled),
            size(table.bytes_pushed),
            f"{table.rows:,}",
            f"{table.evictions:,}",
            size(table.memory),
            *([size(table.disk), hit_rate(table.hit_rate)] if spills else []),
        ]
        for name, table in tables
    )
    head = [
        "Name",
        "",
        "Time",
        "Pulled",
        "Pushed",
        "Rows",
        "Evicted",
        "Memory",
        *(["Disk", "Hit rate"] if spills else []),
    ]
    return _section(
        "Tables", "The workers' time and bytes for each. Memory and disk include replicas", _table("tables", head, rows)
    )


def _section(title: str, subtitle: str, body: str) -> str:
    return f'<section>{_heading("h2", title, subtitle)}<div class="body">{body}</div></section>'


def _heading(tag: str, title: str, subtitle: str) -> str:
    return f"<hgroup><{tag}>{title}</{tag}><p>{subtitle}</p></hgroup>"


def _table(name: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Cells are markup: the caller escapes any text in them."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{name}"><tr>{"".join(f"<th>{cell}</th>" for cell in head)}</tr>{body}</table>'


def _bar(parts: Iterable[tuple[str, str, float]], whole: float) -> str:
    """A stacked bar of parts, each a class, a tooltip and an amount."""
    segments = (
        f'<i class="{style}" title="{escape(tooltip)}" style="width:{amount / whole:.2%}"></i>'
        for style, tooltip, amount in parts
        if amount
    )
    return f'<div class="bar">{"".join(segments)}</div>'


def _sign(kind: MarkKind, text: str) -> str:
    return f'<span class="sign {kind}"><i>{SIGNS[kind]}</i>{escape(text)}</span>'


def _swatch(key: str) -> str:
    return f'<span class="swatch {colour_class(key)}">{key}</span>'


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
