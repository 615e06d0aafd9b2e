"""Any number of timed spans, summarised in a few kilobytes in such a way that summaries add up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Window = tuple[float, float]

SPANS_AT_EACH_END = 128
MAX_SLICES = 256
BUCKETS_PER_DECADE = 20

_WIRE_FLOAT = np.dtype("<f8")
_SHORTEST = 1e-7  # Shorter spans share the first bucket.
_LATEST = 1e11  # This bounds every time and duration, so that slice numbers fit in 64 bits.
_FINEST_SCALE = -20
_Seconds = Annotated[float, Meta(ge=0, le=1e18)]
_Bucket = Annotated[int, Meta(ge=0, le=18 * BUCKETS_PER_DECADE)]
_Positive = Annotated[int, Meta(ge=1)]


def bucket_edge(bucket: float) -> float:
    """The shortest duration, in seconds, that falls in this bucket of a histogram."""
    return _SHORTEST * math.pow(10, bucket / BUCKETS_PER_DECADE)


def _pack(values: NDArray[np.number]) -> bytes:
    return values.astype(_WIRE_FLOAT, copy=False).tobytes()


def _unpack(packed: bytes) -> Floats:
    return np.frombuffer(packed, _WIRE_FLOAT)


def _scale_to_cover(begin: float, end: float, scale: int) -> int:
    """The first scale from `scale` on at which `MAX_SLICES` slices reach from `begin` to `end`."""
    while end // 2.0**scale - begin // 2.0**scale >= MAX_SLICES:
        scale += 1
    return scale


class Activity(msgspec.Struct, frozen=True, array_like=True):
    """The seconds spent in a phase during each slice of wall-clock time.

    Slices last `2**scale` seconds and are numbered from the epoch, so those of any two activities nest,
    and a sum that grows too long just joins neighbours.
    """

    scale: Annotated[int, Meta(ge=_FINEST_SCALE, le=40)]
    first: Annotated[int, Meta(ge=0)]
    busy: Annotated[bytes, Meta(min_length=8, max_length=8 * MAX_SLICES)]

    def __post_init__(self) -> None:
        busy = _unpack(self.busy)
        if not (busy.min() >= 0 and busy.max() <= 1e18 and self.first * 2.0**self.scale <= _LATEST):
            raise ValueError("a phase's activity holds a time that is negative, too large or not a number")

    @classmethod
    def of(cls, starts: Floats, durations: Floats) -> Activity:
        """Spreads spans, which may overlap, over the slices that they touch."""
        begin = float(starts.min())
        scale = _scale_to_cover(begin, float((starts + durations).max()), _FINEST_SCALE)
        per_second = 2.0**-scale
        first = int(begin * per_second)
        opens = starts * per_second - first
        closes = opens + durations * per_second
        opened, closed = opens.astype(np.intp), closes.astype(np.intp)
        size = int(closed.max()) + 1
        # Count each span as filling the slices from its first up to its last, then correct both ends.
        whole = np.cumsum(np.bincount(opened, minlength=size) - np.bincount(closed))
        busy = whole - np.bincount(opened, opens - opened, size) + np.bincount(closed, closes - closed)
        return cls(scale, first, _pack(np.maximum(busy[:MAX_SLICES], 0) / per_second))

    @property
    def edges(self) -> Floats:
        """The wall-clock times between which the slices lie."""
        return (self.first + np.arange(len(self.busy) // 8 + 1, dtype=np.float64)) * 2.0**self.scale

    @property
    def seconds(self) -> Floats:
        """The time spent during each slice."""
        return _unpack(self.busy)

    def __add__(self, other: Activity) -> Activity:
        starts = np.concatenate([self.edges[:-1], other.edges[:-1]])
        scale = _scale_to_cover(float(starts.min()), float(starts.max()), max(self.scale, other.scale))
        slices = (starts * 2.0**-scale).astype(np.int64)
        first = int(slices.min())
        return Activity(scale, first, _pack(np.bincount(slices - first, _unpack(self.busy + other.busy))))


class Phase(msgspec.Struct, frozen=True, array_like=True):
    """The time that one process spent under one key. `kept` has only some spans; the other fields cover all."""

    count: _Positive
    total: _Seconds
    shortest: _Seconds
    longest: _Seconds
    histogram: dict[_Bucket, _Positive]
    activity: Activity
    kept: Annotated[bytes, Meta(max_length=2 * SPANS_AT_EACH_END * 16)]

    def __post_init__(self) -> None:
        if sum(self.histogram.values()) != self.count or len(self.kept) != 16 * min(self.count, 2 * SPANS_AT_EACH_END):
            raise ValueError(f"a phase's histogram or spans do not agree with its count of {self.count}")
        if not (self.spans.min() >= 0 and self.spans.max() <= _LATEST and self.shortest <= self.longest):
            raise ValueError("a phase holds a time that is negative, too large or not a number")

    @classmethod
    def of(cls, starts: Floats, durations: Floats) -> Phase:
        """Summarises one span or more, given in wall-clock seconds."""
        decades = np.log10(np.maximum(durations, _SHORTEST) / _SHORTEST)
        counts = np.bincount((decades * BUCKETS_PER_DECADE).astype(np.intp))
        (used,) = counts.nonzero()
        return cls(
            count=len(starts),
            total=float(durations.sum()),
            shortest=float(durations.min()),
            longest=float(durations.max()),
            histogram=dict(zip(used.tolist(), counts[used].tolist(), strict=True)),
            activity=Activity.of(starts, durations),
            kept=_first_and_latest(starts, durations),
        )

    @property
    def spans(self) -> Floats:
        """Rows of start and duration, in order of start: the first spans and the latest ones."""
        return _unpack(self.kept).reshape(-1, 2)

    @property
    def gap(self) -> tuple[float, float] | None:
        """The times between which single spans were not kept, or None if all are kept."""
        if self.count <= 2 * SPANS_AT_EACH_END:
            return None
        return float(self.spans[SPANS_AT_EACH_END - 1].sum()), float(self.spans[SPANS_AT_EACH_END, 0])

    @property
    def extent(self) -> Window:
        """From the first span's start to the last one's end."""
        return float(self.spans[0, 0]), float(self.spans.sum(axis=1).max())

    def seconds_between(self, edges: Floats) -> Floats:
        """About how much of the phase lies between each of these wall-clock times and the next."""
        slices, (begin, end) = self.activity.edges, self.extent
        # The outer slices are in use only from the first span's start and up to the last one's end.
        slices[0], slices[-1] = np.clip(begin, slices[0], slices[1]), np.clip(end, slices[-2], slices[-1])
        so_far: Floats = np.interp(edges, slices, np.concatenate([[0], self.activity.seconds.cumsum()]))
        return np.diff(so_far)

    def __add__(self, other: Phase) -> Phase:
        spans = np.concatenate([self.spans, other.spans])
        return Phase(
            count=self.count + other.count,
            total=self.total + other.total,
            shortest=min(self.shortest, other.shortest),
            longest=max(self.longest, other.longest),
            histogram=dict(Counter(self.histogram) + Counter(other.histogram)),
            activity=self.activity + other.activity,
            kept=_first_and_latest(spans[:, 0], spans[:, 1]),
        )


def _first_and_latest(starts: Floats, durations: Floats) -> bytes:
    order = np.argsort(starts, kind="stable")
    if len(order) > 2 * SPANS_AT_EACH_END:
        order = np.concatenate([order[:SPANS_AT_EACH_END], order[-SPANS_AT_EACH_END:]])
    return _pack(np.column_stack([starts[order], durations[order]]))


class Distribution:
    """The durations of one phase or more, taken together."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.count = sum(phase.count for phase in phases)
        self.total = math.fsum(phase.total for phase in phases)
        self.shortest = min(phase.shortest for phase in phases)
        self.longest = max(phase.longest for phase in phases)
        self.histogram: Counter[int] = Counter()
        for phase in phases:
            self.histogram.update(phase.histogram)

    def quantile(self, fraction: float) -> float:
        """The duration that this fraction of the spans does not exceed, to within a bucket (12 %)."""
        remaining = fraction * self.count
        for bucket, count in sorted(self.histogram.items()):
            if remaining <= count:
                return min(max(bucket_edge(bucket + remaining / count), self.shortest), self.longest)
            remaining -= count
        return self.longest
