"""Rows of one width by id, with or without a bound on their number."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from paramhub._core import limits
from paramhub._core.jit import kernel
from paramhub._store import moves, paging
from paramhub._store.arrays import Floats, Growing, Ids
from paramhub._store.descriptor import TABLE, Records
from paramhub._store.index import Index
from paramhub._store.intrinsics import empty
from paramhub._store.paging import Paging
from paramhub._store.recency import Recency
from paramhub._store.spill_file import SpillFile

_NONE = np.empty(0, np.int64)
_PIECE = 2**18  # A long write spills rows again after this many words.
_LATEST = np.iinfo(np.int64).max


class Observer(Protocol):
    """An observer is told of every change to rows before it happens. Snapshots and trackers are observers."""

    def before_write(self, rows: Ids) -> None: ...

    def before_removal(self, rows: Ids) -> None: ...


class Rows:
    """Rows by id. Each write has a `stamp`, and at the `limit` new ids take the rows with the oldest stamps."""

    def __init__(self, width: int, descriptor: Records | None = None) -> None:
        self.width = width
        self.limit: int | None = None
        self.recency: Recency | None = None
        self.observers: list[Observer] = []
        self.paging: Paging | None = None  # from when the first rows are spilled
        self.settle: Callable[[], None] | None = None  # `Pager.settle`, if rows may be spilled
        self._descriptor = np.zeros(1, TABLE) if descriptor is None else descriptor
        self.index = Index(self._descriptor)
        self._values = Growing(np.float32)
        self._descriptor["values_at"], self._descriptor["stride"] = self._values.address, width

    def __len__(self) -> int:
        return len(self.index)

    @property
    def values(self) -> Floats:
        """All `slots` as one flat array. It is a view, which the caller must drop before the next write."""
        return self._values.array

    @property
    def nbytes(self) -> int:
        by_row = (16 if self.recency else 0) + (paging.BYTES_A_ROW if self.paging else 0)
        return self.index.nbytes + self.index.end * by_row + self.spillable_bytes

    @property
    def spillable_bytes(self) -> int:
        if self.paging:
            return self.paging.count * (4 * self.width + paging.BYTES_A_SLOT)
        return 4 * self.width * self.index.end

    @property
    def bytes_a_row(self) -> int:
        """The memory that a new row keeps for good, with its id and its stamps but without the index's buckets."""
        return (paging.BYTES_A_ROW if self.settle else 4 * self.width) + 8 + (32 if self.recency else 0)

    def start_paging(self, file: SpillFile) -> Paging:
        self.paging = Paging(self._values, self.index.occupied(0, self.index.end), self._descriptor, file)
        self._descriptor["hooked"], self._descriptor["room"] = 1, 0
        return self.paging

    def slots(self, rows: Ids) -> Ids:
        """Where rows lie in `values`, for writing to them. That holds until rows are removed, or `settle` runs."""
        return self.paging.slots(rows) if self.paging else rows

    def take(self, rows: Ids, columns: slice = slice(None)) -> Floats:
        """Returns a copy of some words of each row."""
        start, stop, _ = columns.indices(self.width)
        out = np.empty((len(rows), stop - start), np.float32)
        if self.paging:
            self.paging.read(rows, start, out)
        else:
            moves.gather(self.values[start:], self.width, rows, out.reshape(-1), stop - start)
        return out

    def put(self, rows: Ids, matrix: Floats, start: int = 0) -> None:
        """Writes the words of each row from number `start` on. The caller announces it."""
        for piece in self.pieces(len(rows)):
            slots, source = self.slots(rows[piece]), np.ascontiguousarray(matrix[piece]).reshape(-1)
            moves.scatter(source, matrix.shape[1], slots, self.values[start:], self.width)

    def pieces(self, count: int) -> Iterator[slice]:
        """Cuts a write to this many rows into pieces, and lets rows be spilled after each."""
        for start in range(0, count, step := max(_PIECE // self.width, 1)):
            yield slice(start, min(start + step, count))
            if self.settle:
                self.settle()

    def growth(self, count: int, others: int) -> int:
        """The bytes that this many new rows take, if `others` more bytes of rows may come first."""
        most = self.index.end + count if self.limit is None else max(self.limit, self.index.end)
        if (new := min(len(self) + count, most) - self.index.end) <= 0:
            return 0
        return new * self.bytes_a_row + self.index.growth(self.index.end + new + others // self.bytes_a_row)

    def set_limit(self, limit: int | None, stamped: bool, stamp: int) -> None:
        """Sets the limit. With `stamped`, stamps are kept even without one. Rows that had no stamp get `stamp`."""
        self.limit, self.index.churns = limit, stamped or limit is not None
        if not self.index.churns:
            self.recency = None
        elif not self.recency:
            self.recency = Recency(self.index)
            if self.index.end:
                occupied = self.index.occupied(0, self.index.end)
                self.recency.restore(np.flatnonzero(occupied), stamp)
                self.recency.forget(np.flatnonzero(~occupied))

    def trim(self) -> bool:
        """Removes the oldest rows past the limit, and says whether there were any."""
        if self.limit is None or not self.recency or len(self) <= self.limit:
            return False
        self.remove(self.recency.take_oldest(len(self) - self.limit, _LATEST))
        return True

    def expire(self, before: int) -> int:
        """Removes the rows whose stamps are below `before`, and returns their number."""
        assert self.recency
        self.remove(rows := self.recency.take_oldest(len(self), before))
        return len(rows)

    def find_to_write(self, ids: Ids, stamp: int) -> tuple[Ids, Ids]:
        """Announces a write. Returns the row of each id, or -1 for an absent one, and the absent ones' positions."""
        self.trim()
        rows, missing = self.index.find(ids)
        return rows, self.begin_write(rows, missing, stamp)

    def begin_write(self, rows: Ids, missing: int, stamp: int) -> Ids:
        """Announces a write to rows that the index found. Returns the positions of the `missing` that are -1."""
        if not (missing or self.recency or self.observers):
            return _NONE
        present, absent = split(rows, missing)
        self.announce_write(present)
        if self.recency:
            self.recency.touch(present, stamp)
        return absent

    def announce_write(self, rows: Ids) -> None:
        for observer in self.observers:
            observer.before_write(rows)

    def add(self, ids: Ids, stamp: int) -> Ids:
        """Returns rows for distinct, absent ids, for the caller to fill.

        If the ids of one write pass the limit by themselves, only the first of them get a row.
        """
        room = len(ids) if self.limit is None else min(len(ids), self.limit - len(self))
        rows = self._append(ids[:room])
        if self.recency:
            self.recency.touch(rows, stamp)
            if len(reused := self.recency.take_oldest(len(ids) - room, before=stamp)):
                self._announce_removal(reused)
                if self.paging:
                    self.paging.discard(reused)
                self.index.replace(reused, ids[room : room + len(reused)])
                self.recency.touch(reused, stamp)
                rows = np.concatenate([rows, reused])
        self.announce_write(rows)
        return rows

    def delete(self, ids: Ids) -> None:
        """Ignores ids that are not stored."""
        rows, missing = self.index.find(ids)
        self.remove(np.unique(split(rows, missing)[0]))

    def remove(self, rows: Ids) -> None:
        if len(rows):
            self._announce_removal(rows)
            self.index.remove(rows)
            if self.paging:
                self.paging.discard(rows)
            else:
                self.values[: self.index.end * self.width].reshape(-1, self.width)[rows] = 0
            self._descriptor["room"] = 0  # This stops kernels from appending, as the vacant rows must be used first.
            if self.recency:
                self.recency.forget(rows)

    def restore(self, ids: Ids, values: Floats, stamps: Ids, fresh: bool) -> None:
        """Inserts or overwrites saved rows, even past the limit, which the next write enforces.

        `values` may be narrower than a row, whose rest is then zero. With `fresh`, none of the ids is stored yet.
        """
        for piece in self.pieces(len(ids)) if self.settle else [slice(None)]:
            if fresh:
                rows = self._append(ids[piece])
            else:
                rows, missing = self.index.find(ids[piece])
                absent = split(rows, missing)[1]
                rows[absent] = self._append(ids[piece][absent])
            self.announce_write(rows)
            if self.recency:
                self.recency.restore(rows, stamps[piece])
            self.put(rows, values[piece])

    def reserve(self, count: int) -> None:
        if self.settle and count > limits.SPILLED_ROWS:
            raise MemoryError(f"with spill_dir, a server holds at most {limits.SPILLED_ROWS:,} rows of a table")
        if self.paging:
            self.paging.reserve(count)
        else:
            try:
                self._values.reserve(count * self.width)
            finally:
                self._descriptor["values_at"] = self._values.address
        self.index.reserve(count)

    def make_room(self, count: int) -> None:
        """Makes room for this many more rows. Unless rows are vacant, kernels may then append them."""
        self.reserve(end := max(len(self) + count, self.index.end))
        if self.paging:
            return
        room = min(self._values.prefault_after(end * self.width), len(self.values)) // self.width
        self._descriptor["room"] = 0 if self.index.vacancies else max(min(room, self.index.capacity), end)

    def _announce_removal(self, rows: Ids) -> None:
        for observer in self.observers:
            observer.before_removal(rows)

    def _append(self, ids: Ids) -> Ids:
        self.make_room(len(ids))
        return self.index.add(ids)


@kernel
def split(rows: Ids, missing: int) -> tuple[Ids, Ids]:
    """The rows that are not -1, and the positions of the `missing` that are."""
    present, absent, found = empty(len(rows) - missing + 1, np.int64), empty(missing + 1, np.int64), 0
    for i in range(len(rows)):
        present[found], absent[i - found] = rows[i], i
        found += rows[i] >= 0
    return present[:-1], absent[:-1]
