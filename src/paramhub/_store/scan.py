"""Gives a shard's chunks as they were at one log position, while rounds go on. Functions that only read use it.

Unlike a snapshot's parts, the chunks are always those of `Shard.chunks`, so a function's result does not depend on what
is written meanwhile. The caller sees to it that no write runs during a call.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from paramhub._core import memory
from paramhub._store.arrays import Floats, Growing, Ids, zeros
from paramhub._store.shards import AnyShard
from paramhub._store.snapshot import GiveUp
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

Chunk = tuple[np.ndarray, ...]  # ids, their rows, and those of each other parameter that a function is given


def matching(operand: AnyShard, ids: Ids) -> Floats:
    """Returns a copy of what an operand now has for the ids of a chunk."""
    if isinstance(operand, TableShard):
        return operand.values_of(ids).reshape(len(ids), -1)
    return _run_of(operand.values, operand.start, ids)


def _run_of(values: Floats, start: int, positions: Ids) -> Floats:
    return values[positions[0] - start :][: len(positions), None].copy()


class _TableOperand:
    """Another table, read by id as it was when the scan began. Rows that are about to change are copied aside."""

    def __init__(self, table: TableShard, give_up: GiveUp) -> None:
        self._table, self._give_up, self._t, self._columns = table, give_up, table.t, table.columns_of(None)[1]
        self._unchanged = table.rows.index.occupied(0, table.rows.index.end)
        self._aside = table.like(table.spec.values_only())  # It also gives the rows of ids that were not stored.
        table.rows.observers.append(self)
        table.rehook()

    def matching(self, ids: Ids) -> Floats:
        values, rows = matching(self._aside, ids), self._table.rows.index.find(ids)[0]
        live = self._are_unchanged(rows)
        values[live] = self._table.format.unpack(self._table.rows.take(rows[live], self._columns), self._t)
        return values

    def before_write(self, rows: Ids) -> None:
        store, rows = self._table.rows, rows[self._are_unchanged(rows)]
        try:
            memory.require(4 * self._table.format.words * len(rows))
            self._aside.rows.restore(store.index.ids[rows], store.take(rows, self._columns), rows, fresh=True)
        except MemoryError as error:
            self._give_up(error.with_traceback(None))
        self._unchanged[rows] = False

    before_removal = before_write

    def close(self) -> None:
        self._table.remove_observer(self)

    def _are_unchanged(self, rows: Ids) -> Ids:
        known = np.flatnonzero((rows >= 0) & (rows < len(self._unchanged)))
        return known[self._unchanged[rows[known]]]


class _TensorOperand:
    """Another tensor, as it was when the scan began. It is copied whole before its first write."""

    def __init__(self, tensor: TensorShard, give_up: GiveUp) -> None:
        self._tensor, self._give_up, self._values = tensor, give_up, tensor.values
        tensor.observers.append(self._copy)
        tensor.rehook()

    def matching(self, ids: Ids) -> Floats:
        return _run_of(self._values, self._tensor.start, ids)

    def close(self) -> None:
        self._tensor.remove_observer(self._copy)

    def _copy(self) -> None:
        try:
            memory.require(self._values.nbytes)
            self._values = self._values.copy()
        except MemoryError as error:
            self._give_up(error.with_traceback(None))
        self.close()


class _Scan:
    set_aside = given = 0  # bytes, as in a `Snapshot`
    _failure: Exception | None = None
    _operands: Sequence[_TableOperand | _TensorOperand] = ()

    def take_along(self, operands: list[AnyShard]) -> None:
        self._operands = [
            _TableOperand(each, self.cancel) if isinstance(each, TableShard) else _TensorOperand(each, self.cancel)
            for each in operands
        ]

    @property
    def has_failed(self) -> bool:
        """Whether it was given up, and so holds nothing."""
        return self._failure is not None

    def cancel(self, failure: Exception | None = None) -> None:
        """Ends the scan. A later `next_chunk` raises `failure`."""
        self._failure = self._failure or failure
        self._stop_observing()
        for operand in self._operands:
            operand.close()

    def next_chunk(self) -> Chunk | None:
        if self._failure:
            raise self._failure
        if not (chunk := self._next()):
            return None
        self.given += chunk[1].nbytes
        return *chunk, *(operand.matching(chunk[0]) for operand in self._operands)

    def _next(self) -> Chunk | None:
        raise NotImplementedError

    def _stop_observing(self) -> None:
        raise NotImplementedError


class TableScan(_Scan):
    """Before a row that is yet to be read changes, its id and values are copied aside."""

    def __init__(self, table: TableShard, slot: int | None) -> None:
        self.table, self._store, (self._format, self._columns) = table, table.rows, table.columns_of(slot)
        self._occupied, self._cursor = self._store.index.occupied(0, self._store.index.end), 0
        self._copy_of = zeros(len(self._occupied), np.uint32)  # by row: one more than the number of its copy, or 0
        self._ids, self._words, self._copies = Growing(np.int64), Growing(np.float32, scattered=False), 0
        self._t = table.t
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
            start, self._cursor = self._cursor, self._cursor + self.table.rows_a_chunk
            if not len(rows := start + np.flatnonzero(self._occupied[start : self._cursor])):
                continue
            ids, words = self._store.index.ids[rows], self._store.take(rows, self._columns)
            copies = self._copy_of[rows[changed := np.flatnonzero(self._copy_of[rows])]] - 1
            kept = self._words.array[: self._copies * self._format.words].reshape(-1, self._format.words)
            ids[changed], words[changed] = self._ids.array[copies], kept[copies]
            return ids, self._format.unpack(words, self._t)
        return None

    def _stop_observing(self) -> None:
        self.set_aside = 0
        self.table.remove_observer(self)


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
        self._tensor.remove_observer(self._copy)


Scan = TableScan | TensorScan
