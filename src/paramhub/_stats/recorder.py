"""Collects one process's spans and counters, cheaply enough to stay on in every step."""

import operator
import struct
import threading
import time

import numpy as np
from msgspec import structs

from paramhub._core import compile_times
from paramhub._stats.phase import Activity, Floats, Phase
from paramhub._stats.record import COUNTERS, KEYS, CounterName, DiskUse, Key, Record
from paramhub._stats.traffic import TrafficCounter

# This many clock readings are summarised at a time: enough to spread NumPy's fixed costs, and few enough to stay in the
# cache.
_FOLD_AT = 2 * 4096
_Held = tuple[int, int, int, DiskUse]  # The first three are the bytes, the rows, and all evictions so far.
_NOTHING = 0, 0, 0, DiskUse()
_PARAMETER_BYTES_PER_DRAIN = 150_000


class Recorder:
    """Records for one process, which `who` names: "driver", "worker 3" or "server 0".

    One thread at a time may record, while any other drains. Recording takes no lock: it only appends to lists
    and raises totals, and draining only removes what it has read and remembers what it has reported.

    The time in which the process compiles goes under a key of its own, and is taken out of the spans that contain it.
    """

    def __init__(self, who: str) -> None:
        self._who = who
        self._clock_to_wall = time.time() - time.perf_counter()
        self._readings: dict[str, list[float]] = {key: [] for key in KEYS}
        self._totals: dict[str, int] = dict.fromkeys(COUNTERS, 0)
        self.traffic = TrafficCounter()
        self._held: dict[str, _Held] = {}
        self._lock = threading.Lock()  # This guards the attributes below, and any removal from the readings.
        self._folded: dict[Key, Phase] = {}
        self._reported_totals = self._totals.copy()
        self._reported_held: dict[str, _Held] = {}
        self._compile_key = next((key for key in KEYS if key == f"{who.partition(' ')[0]}.compile"), None)
        self._created_at = self._drained_at = time.perf_counter()

    def span(self, key: Key, start: float, end: float) -> None:
        """Records the time between two readings of `time.perf_counter()`."""
        readings = self._readings[key]
        readings += (start, end)  # This is one operation, so that a drain never sees half a span.
        if len(readings) >= _FOLD_AT:
            with self._lock:
                self._fold(key)

    def count(self, name: CounterName, amount: int) -> None:
        """Raises a counter."""
        self._totals[name] += amount

    def hold(self, name: str, nbytes: int, rows: int = 0, evictions: int = 0, *disk: int) -> None:
        """Notes a parameter's bytes in this process's memory, and a table's rows, new evictions and `DiskUse`."""
        self._held[name] = int(nbytes), int(rows), self._held.get(name, _NOTHING)[2] + int(evictions), DiskUse(*disk)

    def drain(self) -> Record:
        """Returns what was recorded since the last drain, in at most about 200 KB.

        If thousands of parameters changed their size, those that do not fit come with the next drain.
        """
        with self._lock:
            if self._compile_key:
                since, self._drained_at = self._drained_at, time.perf_counter()
                self._readings[self._compile_key] += compile_times.between(since, self._drained_at)
            for key in KEYS:
                self._fold(key)
            phases, self._folded = self._folded, {}
            before = self._reported_held.copy()
            counters, held = self._new_counts(), self._new_sizes()
        parameters = {name: size for name, (size, *_) in held.items()}
        rows = {
            name: (stored, evicted - old[2])
            for name, (_, stored, evicted, _) in held.items()
            if (stored, evicted) != (old := before.get(name, _NOTHING))[1:3]
        }
        disk = {name: each[3] for name, each in held.items() if each[3] != before.get(name, _NOTHING)[3]}
        return Record(
            {self._who: phases} if phases else {},
            {self._who: counters} if counters else {},
            {self._who: parameters} if parameters else {},
            {self._who: rows} if rows else {},
            disk={self._who: disk} if disk else {},
            traffic=self.traffic.drain(),
        )

    def _fold(self, key: Key) -> None:
        readings = self._readings[key]
        taken = readings.copy()
        if not taken:
            return
        del readings[: len(taken)]
        clock = np.frombuffer(struct.pack(f"{len(taken)}d", *taken))  # This is much faster than np.array.
        starts, ends = clock[0::2], clock[1::2]
        if self._compile_key not in (None, key) and self._compiling(starts.min(), ends.max()):
            phase = self._without_compiling(starts, ends)
        else:
            phase = Phase.of(starts + self._clock_to_wall, np.maximum(ends - starts, 0))
        self._folded[key] = self._folded[key] + phase if key in self._folded else phase

    def _compiling(self, start: float, end: float) -> list[float]:
        """What the process compiled before this recorder existed is neither recorded nor taken out."""
        return compile_times.between(max(start, self._created_at), end) if end > self._created_at else []

    def _without_compiling(self, starts: Floats, ends: Floats) -> Phase:
        """An interrupted span stays one span, but shorter. The timeline gets its pieces, each at its own time."""
        spans = zip(starts.tolist(), np.maximum(starts, ends).tolist(), strict=True)
        cuts = [[start, *self._compiling(start, end), end] for start, end in spans]
        durations = np.array([sum(map(operator.sub, each[1::2], each[0::2])) for each in cuts])
        opens, closes = np.array([reading for each in cuts for reading in each]).reshape(-1, 2).T
        activity = Activity.of(opens + self._clock_to_wall, closes - opens)
        return structs.replace(Phase.of(ends - durations + self._clock_to_wall, durations), activity=activity)

    def _new_counts(self) -> dict[CounterName, int]:
        before, now = self._reported_totals, self._totals.copy()
        self._reported_totals = now
        return {name: int(now[name] - before[name]) for name in COUNTERS if now[name] != before[name]}

    def _new_sizes(self) -> dict[str, _Held]:
        changed = {name: size for name, size in self._held.copy().items() if size != self._reported_held.get(name)}
        sizes: dict[str, _Held] = {}
        room = _PARAMETER_BYTES_PER_DRAIN
        # The sizes that were reported longest ago go first, so that those which change all the time crowd out no other.
        turn = {name: position for position, name in enumerate(self._reported_held)}
        for name in sorted(changed, key=lambda name: turn.get(name, -1)):
            if room <= 0:
                break
            room -= (len(name.encode()) + 12) * (1 + bool(changed[name][1]) + 2 * any(changed[name][3]))
            self._reported_held.pop(name, None)
            sizes[name] = self._reported_held[name] = changed[name]
        return sizes
