"""Gives a shard's chunks as they were at one log position, while rounds go on. Functions that only read use it.

Unlike a snapshot's parts, the chunks are always those of `Shard.chunks`, so a function's result does not depend on what
is written meanwhile. The caller sees to it that no write runs during a call.
"""

from collections.abc import Iterator

import numpy as np

from paramhub._core import memory
from paramhub._store.arrays import Floats, Growing, Ids, zeros
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

Chunk = tuple[Ids, Floats]


class _Scan:
    set_aside = given = 0  # bytes, as in a `Snapshot`
    _failure: Exception | None = None

    def cancel(self, failure: Exception | None = None) -> None:
        """Ends the scan. A later `next_chunk` raises `failure`."""
        self._failure = self._failure or failure
        self._stop_observing()

    def next_chunk(self) -> Chunk | None:
        if self._failure:
            raise self._failure
        chunk = self._next()
        self.given += chunk[1].nbytes if chunk else 0
        return chunk

    def _next(self) -> Chunk | None:
        raise NotImplementedError

    def _stop_observing(self) -> None:
        raise NotImplementedError


class TableScan(_Scan):
    """Before a row that is yet to be read changes, its id and values are copied aside."""

    def __init__(self, table: TableShard, slot: int | None) -> None:
        self._table, self._store, (self._format, self._columns) = table, table.rows, table.columns_of(slot)
        self._occupied, self._cursor = self._store.index.occupied(0, self._store.index.end), 0
        self._copy_of = zeros(len(self._occupied), np.uint32)  # by row: one more than the number of its copy, or 0
        self._ids, self._words, self._copies = Growing(np.int64), Growing(np.float32, scattered=False), 0
        self._store.observers.append(self)
        table.rehook()

    def before_write(self, rows: Ids) -> None:
        rows = rows[(rows >= self._cursor) & (rows < len(self._occupied))]
        rows, width = rows[self._occupied[rows] & (self._copy_of[rows] == 0)], self._format.words
        first, stop = self._copies, self._copies + len(rows)
        try:
            memory.require(4 * width * len(rows))
            self._ids.reserve(stop)
            self._words.reserve(stop * width)
            self._words.array[first * width : stop * width] = self._store.take(rows, self._columns).reshape(-1)
        except MemoryError as error:
            self.cancel(error.with_traceback(None))
            return
        self._ids.array[first:stop], self._copy_of[rows] = self._store.index.ids[rows], np.arange(first + 1, stop + 1)
        self._copies, self.set_aside = stop, 4 * width * stop

    before_removal = before_write

    def _next(self) -> Chunk | None:
        while self._cursor < len(self._occupied):
            start, self._cursor = self._cursor, self._cursor + self._table.rows_a_chunk
            if not len(rows := start + np.flatnonzero(self._occupied[start : self._cursor])):
                continue
            ids, words = self._store.index.ids[rows], self._store.take(rows, self._columns)
            copies = self._copy_of[rows[changed := np.flatnonzero(self._copy_of[rows])]] - 1
            kept = self._words.array[: self._copies * self._format.words].reshape(-1, self._format.words)
            ids[changed], words[changed] = self._ids.array[copies], kept[copies]
            return ids, self._format.unpack(words)
        return None

    def _stop_observing(self) -> None:
        # The list is replaced and not changed, as a write may be going through it.
        self._store.observers, self.set_aside = [each for each in self._store.observers if each is not self], 0
        self._table.rehook()


class TensorScan(_Scan):
    """A round writes all values, so those that are yet to be read are all copied before it."""

    def __init__(self, tensor: TensorShard, slot: int | None) -> None:
        self._tensor = tensor
        self._rest: Iterator[Chunk] = tensor.chunks(slot)
        tensor.observers.append(self._copy)
        tensor.rehook()

    def _copy(self) -> None:
        try:
            memory.require(3 * self._tensor.values.nbytes)
            self._rest = iter(list(self._rest))
        except (MemoryError, ValueError) as error:
            self._failure = error.with_traceback(None)
        self._stop_observing()

    def _next(self) -> Chunk | None:
        return next(self._rest, None)

    def _stop_observing(self) -> None:
        self._tensor.observers = [each for each in self._tensor.observers if each != self._copy]
        self._tensor.rehook()


Scan = TableScan | TensorScan


def start_scan(shard: AnyShard, slot: int | None) -> Scan:
    return TableScan(shard, slot) if isinstance(shard, TableShard) else TensorScan(shard, slot)
