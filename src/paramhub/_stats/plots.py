"""The report's curves of logged values, as inline SVG."""

import math
from html import escape

import numpy as np

from paramhub._stats.charts import draw_marks, round_step
from paramhub._stats.curve import Curve
from paramhub._stats.phase import Floats
from paramhub._stats.record import Mark

_PAGE_WIDTH, _LABELS, _MARGIN, _HEIGHT = 1058, 56, 24, 130
_DOTS_UP_TO = 50  # A curve with up to this many points also gets dots.
_LARGEST = 1e300  # Beyond it the axis's own arithmetic would overflow.


def plot(name: str, curve: Curve, marks: list[Mark], columns: int) -> str:
    """One figure, for a page with `columns` of them side by side. A value that is not finite breaks the line."""
    rounds, values = curve.arrays()
    width, drawn = _PAGE_WIDTH // columns - _LABELS - _MARGIN, np.abs(values) < _LARGEST
    first, last = (rounds[0], rounds[-1]) if len(rounds) > 1 else (max(rounds[0] - 1, 0), rounds[0] + 1)
    levels = _levels(values[drawn])

    def x(round: float) -> float:
        return float(width * (round - first) / (last - first))

    def y(value: float) -> float:
        return _HEIGHT * (levels[-1] - value) / (levels[-1] - levels[0])

    parts = [
        f'<path class="grid" d="M0 {y(level):.1f}H{width}"/>'
        f'<text class="level" x="-8" y="{y(level):.1f}">{level:.8g}</text>'
        for level in levels
    ]
    step = max(int(round_step(float(last - first), min(width // (7 * len(f"{last:,}") + 8), 12))), 1)
    for round in range(-(-first // step) * step, last + 1, step):
        parts.append(f'<text class="round" x="{x(round):.1f}" y="{_HEIGHT + 14}">{round:,}</text>')
    parts.append(draw_marks([(x(mark.round), mark) for mark in marks if first <= mark.round <= last], _HEIGHT))
    line, dots, around = "", "", np.pad(drawn, 1)
    for at in drawn.nonzero()[0]:
        point = f"{x(rounds[at]):.1f} {y(values[at]):.1f}"
        line += f"{'L' if around[at] else 'M'}{point}"
        if len(rounds) <= _DOTS_UP_TO or not (around[at] or around[at + 2]):
            dots += f"M{point}h0"
    parts.append(f'<path class="curve" d="{line}"/><path class="curve dots" d="{dots}"/>')
    missing = (
        f'<span class="culprit">first not finite near round {rounds[~drawn][0]:,}</span>' if not drawn.all() else ""
    )
    return (
        f'<figure><figcaption><code title="{escape(name)}">{escape(name)}</code><b>{values[-1]:.4g}</b>{missing}'
        f'</figcaption><svg role="img" aria-label="{escape(name)} by round" '
        f'viewBox="{-_LABELS} -16 {_PAGE_WIDTH // columns} {_HEIGHT + 40}">{"".join(parts)}</svg></figure>'
    )


def _levels(values: Floats) -> list[float]:
    """A few round numbers that enclose the values."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    if high - low <= max(abs(high) * 1e-6, 1 / _LARGEST):
        room = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1.0
        low, high = low - room, high + room
    step = round_step(high - low, 5)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
