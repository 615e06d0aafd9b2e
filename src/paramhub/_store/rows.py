"""Rows of one width by id, with or without a bound on their number."""

import collections
from typing import NamedTuple

import numpy as np

from paramhub._jit import kernel
from paramhub._store.arrays import Floats, Growing, Ids
from paramhub._store.index import Index
from paramhub._store.intrinsics import AHEAD, prefetch

_NONE = np.empty(0, np.int64)
_REMEMBERED = range(2**12, 2**17)  # ids


class _Read(NamedTuple):
    ids: Ids
    rows: Ids
    missing: int
    stored: int  # rows, at the time


class Rows:
    """With a `limit`, new ids take the rows of those written longest ago. Writes say when they are by a `stamp`."""

    def __init__(self, width: int, limit: int | None = None) -> None:
        self.width, self.limit = width, limit
        self.index = Index(churn=limit is not None)
        self._values = Growing(np.float32)
        self._recency = None if limit is None else _Recency()
        self._reads: collections.deque[_Read] = collections.deque(maxlen=4)

    @property
    def values(self) -> Floats:
        """All rows, flat: to be dropped before the next `add`."""
        return self._values.array

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + self.index.count * (4 * self.width + (16 if self._recency else 0))

    def remember(self, ids: Ids, parts: list[tuple[Ids, int]]) -> None:
        """Keeps what the index found for a large read, for a write of the same ids."""
        if len(ids) in _REMEMBERED and self.limit is None:  # with no limit, an id keeps its row
            rows = np.concatenate([rows for rows, _ in parts])
            self._reads.appendleft(_Read(ids.copy(), rows, sum(missing for _, missing in parts), self.index.count))

    def find_to_write(self, ids: Ids, stamp: int) -> tuple[Ids, Ids]:
        """The row of each id, or -1; and the positions of those that have none."""
        if self.limit is not None and self.index.count > self.limit:
            self._trim(self.limit)
        rows, missing = self._recall(ids) or self.index.find(ids)
        if not (missing or self._recency):
            return rows, _NONE
        present, absent = split(rows, missing)
        if self._recency:
            self._recency.touch(present, stamp, self.index.count)
        return rows, absent

    def add(self, ids: Ids, stamp: int) -> Ids:
        """Rows for distinct, absent ids, for the caller to fill. If one write is too large, only its first get one."""
        room = len(ids) if self.limit is None else min(len(ids), self.limit - self.index.count)
        rows = self._append(ids[:room])
        if self._recency:
            reused = self._recency.take_oldest(len(ids) - room, before=stamp)
            self.index.replace(reused, ids[room : room + len(reused)])
            rows = np.concatenate([rows, reused])
            self._recency.touch(rows, stamp, self.index.count)
        return rows

    def export(self, start: int, stop: int, now: int) -> dict[str, np.ndarray]:
        """Views of a range of rows, as a saved model holds them."""
        stop = min(stop, self.index.count)
        part: dict[str, np.ndarray] = {"ids": self.index.ids[start:stop], "rows": self.matrix(start, stop)}
        return part | {"ages": now - self._recency.stamps.array[start:stop]} if self._recency else part

    def restore(self, ids: Ids, values: Floats, stamps: Ids) -> None:
        """Appends saved rows, even past the limit: that is enforced by the next write."""
        first = self.index.count
        self._append(ids)
        self.matrix(first, self.index.count)[:] = values
        if self._recency:
            self._recency.restore(first, stamps)

    def reserve(self, count: int) -> None:
        self._values.reserve(count * self.width)
        self.index.reserve(count)

    def matrix(self, start: int, stop: int) -> Floats:
        return self.values[start * self.width : stop * self.width].reshape(-1, self.width)

    def _recall(self, ids: Ids) -> tuple[Ids, int] | None:
        for read in self._reads:
            still_holds = not read.missing or read.stored == self.index.count
            if still_holds and len(ids) == len(read.ids) and ids[0] == read.ids[0] and np.array_equal(ids, read.ids):
                return read.rows.copy(), read.missing
        return None

    def _append(self, ids: Ids) -> Ids:
        self.reserve(count := self.index.count + len(ids))
        self._values.warm_after(count * self.width)
        return self.index.add(ids)

    def _trim(self, limit: int) -> None:
        assert self._recency
        stamps = self._recency.stamps.array[: self.index.count]
        kept = np.argsort(stamps, kind="stable")[len(stamps) - limit :]
        ids, values, stamps = self.index.ids[kept], self.matrix(0, len(stamps))[kept], stamps[kept]
        self.index, self._values, self._recency = Index(churn=True), Growing(np.float32), _Recency()
        self.restore(ids, values, stamps)


class _Recency:
    """Each row's last stamp, and a queue of the writes. A queued row counts only if its stamp is still that write's."""

    def __init__(self) -> None:
        self.stamps = Growing(np.int64)
        self._writes: collections.deque[tuple[int, Ids]] = collections.deque()
        self._queued = 0
        self._count = 0
        self._outdated = False

    def touch(self, rows: Ids, stamp: int, count: int) -> None:
        self._count = count
        self.stamps.reserve(count)
        _stamp(self.stamps.array, rows, stamp)
        if len(rows) and not self._outdated:
            self._writes.append((stamp, rows))
            self._queued += len(rows)
            if self._queued > 2 * count + 4096:
                self._compact()

    def restore(self, first: int, stamps: Ids) -> None:
        self._count = first + len(stamps)
        self.stamps.reserve(self._count)
        self.stamps.array[first : self._count] = stamps
        self._outdated = True

    def take_oldest(self, wanted: int, before: int) -> Ids:
        if self._outdated and wanted:
            self._rebuild()
        taken = [_NONE]
        while wanted and self._writes and self._writes[0][0] < before:
            stamp, rows = self._writes.popleft()
            current, used = _still_stamped(self.stamps.array, rows, stamp, wanted)
            taken.append(current)
            wanted -= len(current)
            self._queued -= used
            if used < len(rows):
                self._writes.appendleft((stamp, rows[used:]))
        return np.concatenate(taken)

    def _compact(self) -> None:
        stamps = self.stamps.array
        writes = ((stamp, _still_stamped(stamps, rows, stamp, len(rows))[0].copy()) for stamp, rows in self._writes)
        self._writes = collections.deque(write for write in writes if len(write[1]))
        self._queued = sum(len(rows) for _, rows in self._writes)

    def _rebuild(self) -> None:
        order = np.argsort(self.stamps.array[: self._count], kind="stable")
        stamps, starts = np.unique(self.stamps.array[order], return_index=True)
        self._writes = collections.deque(zip(stamps.tolist(), np.split(order, starts[1:]), strict=False))
        self._queued, self._outdated = self._count, False


@kernel
def split(rows: Ids, missing: int) -> tuple[Ids, Ids]:
    """The rows that are not -1, and the positions of the `missing` that are."""
    present, absent, found = np.empty(len(rows) - missing + 1, np.int64), np.empty(missing + 1, np.int64), 0
    for i in range(len(rows)):
        present[found], absent[i - found] = rows[i], i
        found += rows[i] >= 0
    return present[:-1], absent[:-1]


@kernel
def _stamp(stamps: Ids, rows: Ids, stamp: int) -> None:
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch(stamps, rows[i + AHEAD])
        stamps[rows[i]] = stamp


@kernel
def _still_stamped(stamps: Ids, rows: Ids, stamp: int, wanted: int) -> tuple[Ids, int]:
    """Up to `wanted` of the rows that have this stamp, and how many were looked at."""
    current, count, used = np.empty(min(wanted, len(rows)), np.int64), 0, 0
    while used < len(rows) and count < wanted:
        if used + AHEAD < len(rows):
            prefetch(stamps, rows[used + AHEAD])
        current[count] = rows[used]
        count += stamps[rows[used]] == stamp
        used += 1
    return current[:count], used
