"""How a follower takes a delta without holding up its readers.

The delta's rows are first put into a table of their own, the overlay. Reads look there before they look in the main
table, so the new round takes effect at once. The rows are then merged into the main table in small pieces, which
changes nothing that a reader sees.
"""

import contextlib
from collections.abc import Callable

import numpy as np

from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.index import Index
from paramhub._store.reading import TableReader
from paramhub._store.shard import Part
from paramhub._store.table import TableShard

_PIECE_ROWS, _PIECE_VALUES = 1 << 13, 1 << 18  # A piece has at most this many, and takes about a millisecond.

# Keeps readers out for the length of a `with` block.
Exclusively = Callable[[], contextlib.AbstractContextManager[object]]


class Overlay:
    """One delta's changes to `table`. Call `add` with each of its parts, in order, and then `seal`."""

    def __init__(self, table: TableShard) -> None:
        self._table, self._written, self._deleted = table, TableShard(table.spec, 0, 1), Index()
        self._readers = [TableReader([self._written], [zeros]) for zeros in (False, True)]
        self.rows_after = len(table)

    def add(self, part: Part) -> None:
        self._written.restore(part)
        if "deleted" in part:
            ids = np.unique(part["deleted"])
            self._deleted.add(ids[self._deleted.find(ids)[0] < 0])

    def seal(self, rounds: int) -> None:
        """Works out which ids leave the table, and how many rows it will have after this many `rounds`."""
        self._written.t = rounds
        deleted, written = self._deleted.ids, self._written.rows.index
        self._leaving = deleted[self._table.contains(deleted) & ~self._written.contains(deleted)]
        self._rows = np.flatnonzero(written.occupied(0, written.end))
        self.rows_after += self._table.rows.index.find(written.ids[self._rows])[1] - len(self._leaving)

    def correct_rows(self, ids: Ids, zeros: bool, out: Floats) -> int:
        """`out` has what the main table gave for these ids. Returns how many more of them are unknown than there."""
        if not len(changed := np.flatnonzero(self._written.contains(ids) | self._was_deleted(ids))):
            return 0
        rows, its = np.empty((len(changed), self._table.spec.dim), np.float32), ids[changed]
        self._readers[zeros].read(np.array([len(its)]), its, rows.reshape(-1))
        out.reshape(len(ids), -1)[changed] = rows
        return self._written.rows.index.find(its)[1] - self._table.rows.index.find(its)[1]

    def contains(self, ids: Ids) -> Mask:
        return self._written.contains(ids) | (self._table.contains(ids) & ~self._was_deleted(ids))

    def merge(self, exclusively: Exclusively) -> None:
        """Makes the changes in the main table. It may be called again if it has run out of memory."""
        for start in range(0, len(self._leaving), _PIECE_ROWS):
            with exclusively():
                self._table.delete(self._leaving[start : start + _PIECE_ROWS])
        self._store(self._rows, exclusively)

    def _was_deleted(self, ids: Ids) -> Mask:
        return self._deleted.find(ids)[0] >= 0

    def _store(self, rows: Ids, exclusively: Exclusively) -> None:
        written, step = self._written.rows, min(max(_PIECE_VALUES // self._table.spec.dim, 1), _PIECE_ROWS)
        for start in range(0, len(rows), step):
            piece = rows[start : start + step]
            ids, matrix = written.index.ids[piece], written.take(piece)
            with exclusively():
                self._table.rows.restore(ids, matrix, np.zeros_like(ids), fresh=False)
