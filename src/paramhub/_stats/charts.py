"""The report's drawings, as inline SVG. Colours come from the style sheet, by the class of each key."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

import numpy as np

from paramhub._stats.phase import BUCKETS_PER_DECADE, Distribution, Floats, Window, bucket_edge
from paramhub._stats.record import Key, Mark, MarkKind, Record
from paramhub._stats.units import duration, percent
from paramhub._stats.verdict import COMPUTING, SERVING

# Keys are stacked in this order, from the bottom of a lane. A whole run encloses the driver's other phases, so it comes
# last and fills the rest.
STACKING: tuple[Key, ...] = (
    *COMPUTING,
    "worker.pull",
    "worker.push",
    "worker.wait",
    "worker.compile",
    *SERVING,
    "server.compile",
    "driver.split",
    "driver.broadcast",
    "driver.validate",
    "driver.fit",
)
SIGNS: dict[MarkKind, str] = {"checkpoint": "▼", "death": "✖", "rebuild": "●", "resize": "◆"}

_LABELS, _PLOT, _NOTES = 78, 860, 120  # These are the widths of the three parts of a timeline.
_COLUMNS = 172
_CLOSE_UP_STEPS = 8
_HISTOGRAM_WIDTH, _HISTOGRAM_HEIGHT = 440, 30


def colour_class(key: str) -> str:
    """The style sheet's class for a key."""
    return key.replace(".", "-")


def close_up_window(record: Record) -> Window | None:
    """A few steps for which every worker's spans were kept: among the latest if possible, else among the first."""
    waits = record.phases_of("worker.wait")
    if all(phase.count < 2 for phase in waits.values()):
        return None
    # This takes the median, because a first step that compiles can outlast thousands of the others.
    periods = np.concatenate([np.diff(phase.spans[:, 0]) for phase in waits.values()])
    step = float(np.median(periods))
    gaps = [gap for who in waits for phase in record.phases[who].values() if (gap := phase.gap)]
    all_begun = max(min(phase.extent[0] for phase in record.phases[who].values()) for who in waits)
    first_ended = min(phase.extent[1] for phase in waits.values())
    latest = max([first_ended - _CLOSE_UP_STEPS * step, all_begun, *(end for _, end in gaps)]), first_ended
    first = all_begun, min([all_begun + _CLOSE_UP_STEPS * step, first_ended, *(begin for begin, _ in gaps)])
    return next(((begin, end) for begin, end in (latest, first) if end - begin > step / 2), None)


def overview(record: Record, window: Window, culprit: str | None) -> str:
    """A lane for each process, which shows moment by moment what share of its time each phase took."""
    edges = np.linspace(*window, _COLUMNS + 1)

    def draw(who: str, height: int) -> Iterator[str]:
        phases = record.phases.get(who, {})
        keys = [key for key in STACKING if key in phases]
        if not keys:
            return
        shares = np.array([phases[key].seconds_between(edges) for key in keys]) * _COLUMNS / (window[1] - window[0])
        if keys[-1] == "driver.fit":
            shares[-1] = np.maximum(shares[-1] - shares[:-1].sum(axis=0), 0)
        tops = shares.cumsum(axis=0)
        tops /= np.maximum(tops[-1], 1)  # Several of a server's threads can be busy at once.
        # Each area reaches down to the axis and the lower ones are drawn over it, so that no seams show.
        for key, top in reversed(list(zip(keys, tops, strict=True))):
            yield _shape(key, _staircase(height * (1 - top), height), f"{who}, {key}: {duration(phases[key].total)}")

    def note(who: str) -> str:
        if who.startswith("worker"):
            return f"{percent(record.seconds(who, *COMPUTING), record.seconds(who, *STACKING))} computing"
        if who.startswith("server"):
            return f"{percent(record.seconds(who, *SERVING), window[1] - window[0])} busy"
        return ""

    return _timeline("Timeline of the whole run", record.processes(), window, culprit, draw, note, record.marks)


def _staircase(levels: Floats, floor: int) -> str:
    levels = levels.round(1)
    (changes,) = np.diff(levels, prepend=-1).nonzero()
    stairs = "".join(f"H{column * _PLOT / _COLUMNS:g}V{levels[column]:g}" for column in changes)
    return f"M0 {floor}{stairs}H{_PLOT}V{floor}Z"


def close_up(record: Record, window: Window, culprit: str | None) -> str:
    """The single spans of servers and workers during a short window."""
    begin, end = window

    def bars(spans: Floats, height: int) -> str:
        sides = np.column_stack([spans[:, 0], spans.sum(axis=1)])
        sides = (np.clip(sides[(sides[:, 1] > begin) & (sides[:, 0] < end)], begin, end) - begin) / (end - begin)
        return "".join(
            f"M{left:.1f} 0H{max(right, left + 0.6):.1f}V{height}H{left:.1f}Z" for left, right in sides * _PLOT
        )

    def lost(who: str) -> Floats:
        gaps = (phase.gap for phase in record.phases.get(who, {}).values())
        return np.array([(gap[0], gap[1] - gap[0]) for gap in gaps if gap and gap[0] < end and gap[1] > begin])

    def draw(who: str, height: int) -> Iterator[str]:
        if len(gaps := lost(who)):
            yield _shape("not-kept", bars(gaps, height), "Not every span of this time was kept")
        for key, phase in record.phases.get(who, {}).items():
            if outline := bars(phase.spans, height):
                yield _shape(key, outline, f"{who}, {key}")

    lanes = record.processes("server") + record.processes("worker")
    return _timeline("A few steps", lanes, window, culprit, draw, lambda who: "partly kept" if len(lost(who)) else "")


def _timeline(
    title: str,
    lanes: list[str],
    window: Window,
    culprit: str | None,
    draw: Callable[[str, int], Iterator[str]],
    note: Callable[[str], str],
    marks: Sequence[Mark] = (),
) -> str:
    height, space, font = (28, 5, 13) if len(lanes) <= 12 else (16, 3, 12) if len(lanes) <= 40 else (8, 1, 9)
    parts, top = [], 0
    for who, above in zip(lanes, lanes[:1] + lanes, strict=False):
        top += 8 if who.partition(" ")[0] != above.partition(" ")[0] else 0
        parts.append(
            f'<g class="lane{" culprit" if who == culprit else ""}" transform="translate({_LABELS} {top})">'
            f'<text class="who" x="-12" y="{height / 2}">{escape(who)}</text>'
            f'<rect class="track" width="{_PLOT}" height="{height}"/>{"".join(draw(who, height))}'
            f'<text x="{_PLOT + 12}" y="{height / 2}">{note(who)}</text></g>'
        )
        top += height + space
    length = window[1] - window[0]
    parts += [_tick(_LABELS + _PLOT * at / length, top, label) for at, label in _ticks(length)]
    placed = [(_LABELS + _PLOT * (m.time - window[0]) / length, m) for m in marks if window[0] <= m.time <= window[1]]
    headroom = 16 if placed else 0
    return (
        f'<svg class="timeline" role="img" aria-label="{title}" font-size="{font}" '
        f'viewBox="0 {-headroom} {_LABELS + _PLOT + _NOTES} {top + 24 + headroom}">'
        f"{''.join(parts)}{draw_marks(placed, top)}</svg>"
    )


def draw_marks(placed: list[tuple[float, Mark]], height: int) -> str:
    """Draws a sign above each x. Checkpoints may be many, so only other marks get a line through the drawing."""
    return "".join(
        f'<g class="mark {mark.kind}" transform="translate({x:.1f} 0)"><title>{escape(str(mark))}</title>'
        + ("" if mark.kind == "checkpoint" else f'<path d="M0 -2V{height}"/>')
        + f'<text y="-8">{SIGNS[mark.kind]}</text></g>'
        for x, mark in sorted(placed, key=lambda each: each[1].kind != "checkpoint")
    )


def round_step(length: float, most: int) -> float:
    """The least of 1, 2 or 5 times a power of ten that covers `length` in at most `most` steps."""
    decade = 10.0 ** math.floor(math.log10(length / most))
    return next(decade * factor for factor in (1, 2, 5, 10, 20) if length <= most * decade * factor)


def _ticks(length: float) -> Iterator[tuple[float, str]]:
    units = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("µs", 1e-6))
    name, unit = next((unit for unit in units if length >= 3 * unit[1]), units[-1])
    step = round_step(length / unit, 10)
    for index in range(int(length / unit / step) + 1):
        yield index * step * unit, f"{index * step:g} {name}" if index else "0"


def _tick(x: float, y: float, label: str) -> str:
    return f'<g class="tick" transform="translate({x:.1f} {y})"><path d="M0 0V5"/><text y="15">{label}</text></g>'


def _shape(key: str, outline: str, tooltip: str) -> str:
    return f'<path class="{colour_class(key)}" d="{outline}"><title>{escape(tooltip)}</title></path>'


class Histograms:
    """Draws distributions over one logarithmic axis, so that they can be compared by eye."""

    def __init__(self, distributions: list[Distribution]) -> None:
        buckets = [bucket for distribution in distributions for bucket in distribution.histogram]
        first, last = min(buckets) // BUCKETS_PER_DECADE, max(buckets) // BUCKETS_PER_DECADE + 1
        self._decades = range(first * BUCKETS_PER_DECADE, last * BUCKETS_PER_DECADE + 1, BUCKETS_PER_DECADE)

    def _x(self, bucket: int) -> float:
        return _HISTOGRAM_WIDTH * (bucket - self._decades[0]) / (self._decades[-1] - self._decades[0])

    def axis(self) -> str:
        """The labels that go above the histograms."""
        labelled = self._decades[:: 1 if len(self._decades) <= 9 else 2]
        labels = (f'<text x="{self._x(b):.1f}" y="9">{duration(bucket_edge(b))}</text>' for b in labelled)
        return f'<svg class="histogram" viewBox="0 0 {_HISTOGRAM_WIDTH} 16">{"".join(labels)}</svg>'

    def draw(self, key: str, distribution: Distribution) -> str:
        """One histogram. A bucket with a single span in it still shows."""
        floor, tallest = _HISTOGRAM_HEIGHT, max(distribution.histogram.values())
        grid = "".join(f"M{self._x(bucket):.1f} 0V{floor}" for bucket in self._decades)
        bars = "".join(
            f"M{self._x(bucket):.1f} {floor}v-{max(1.5, (floor - 2) * count / tallest):.1f}"
            f"H{self._x(bucket + 1):.1f}V{floor}Z"
            for bucket, count in distribution.histogram.items()
        )
        reach = f"{key}: from {duration(distribution.shortest)} to {duration(distribution.longest)}"
        return (
            f'<svg class="histogram" role="img" aria-label="{reach}" viewBox="0 0 {_HISTOGRAM_WIDTH} {floor}">'
            f'<path class="grid" d="{grid}M0 {floor}H{_HISTOGRAM_WIDTH}"/>{_shape(key, bars, reach)}</svg>'
        )
