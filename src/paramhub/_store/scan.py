"""Gives a shard's chunks as they were at one log position, while rounds go on. Functions that only read use it.

Unlike a snapshot's parts, the chunks are always those of `Shard.chunks`, so a function's result does not depend on what
is written meanwhile. The caller sees to it that no write runs during a call.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from paramhub._core import memory
from paramhub._store.arrays import Floats, Ids, zeros
from paramhub._store.rows import Rows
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


class _FrozenTable:
    """A table's values, or a slot, as they were at first. A row that is about to change is copied aside."""

    def __init__(self, table: TableShard, slot: int | None, give_up: GiveUp) -> None:
        self._table, self._store, self._give_up, self._t = table, table.rows, give_up, table.t
        self._spec, (self._format, self._columns) = table.spec, table.columns_of(slot)
        self._occupied, self._cursor = self._store.index.occupied(0, self._store.index.end), 0
        self._aside = Rows(self._format.words)
        self._copy_of = zeros(len(self._occupied), np.uint32)  # by row: one more than its row in `_aside`, or 0
        self._store.observers.append(self)
        table.rehook()

    @property
    def set_aside(self) -> int:
        return self._aside.spillable_bytes

    def next_chunk(self) -> Chunk | None:
        """Rows that have been given are no longer kept, so do not use `matching` as well."""
        while self._cursor < len(self._occupied):
            start, self._cursor = self._cursor, self._cursor + self._table.rows_a_chunk
            if len(rows := start + np.flatnonzero(self._occupied[start : self._cursor])):
                ids, words = self._store.index.ids[rows], self._store.take(rows, self._columns)
                copies = self._copy_of[rows[changed := np.flatnonzero(self._copy_of[rows])]] - np.int64(1)
                ids[changed], words[changed] = self._aside.index.ids[copies], self._aside.take(copies)
                return ids, self._format.unpack(words, self._t)
        return None

    def matching(self, ids: Ids) -> Floats:
        values = matching(self._blank, ids)
        live = self._are_as_at_first(rows := self._store.index.find(ids)[0])
        values[live] = self._format.unpack(self._store.take(rows[live], self._columns), self._t)
        changed = np.flatnonzero((copies := self._aside.index.find(ids)[0]) >= 0)
        values[changed] = self._format.unpack(self._aside.take(copies[changed]), self._t)
        return values

    def before_write(self, rows: Ids) -> None:
        rows = rows[self._are_as_at_first(rows)]
        try:
            memory.require(4 * self._format.words * len(rows))
            first, words = len(self._aside) * self._aside.width, self._store.take(rows, self._columns).reshape(-1)
            copies = self._aside.add(self._store.index.ids[rows], 0)
            self._aside.values[first : first + len(words)] = words
            self._copy_of[rows] = copies + 1
        except MemoryError as error:
            self._give_up(error.with_traceback(None))

    before_removal = before_write

    def close(self) -> None:
        self._table.remove_observer(self)

    @functools.cached_property
    def _blank(self) -> TableShard:
        """It gives the rows of ids that were not stored."""
        return self._table.like(self._spec.values_only())

    def _are_as_at_first(self, rows: Ids) -> Ids:
        """The positions of those rows that are still needed, and have not changed."""
        known = np.flatnonzero((rows >= self._cursor) & (rows < len(self._occupied)))
        return np.extract(self._occupied[rows[known]] & (self._copy_of[rows[known]] == 0), known)


class _FrozenTensor:
    """Runs of a tensor's values as they were at first. A round writes them all, so they are all copied before it."""

    set_aside = 0  # Making writes wait for the reader would not make that copy smaller, so it does not count.

    def __init__(self, tensor: TensorShard, runs: Iterable[tuple[int, Floats]], give_up: GiveUp) -> None:
        self._tensor, self._runs, self._give_up = tensor, list(runs)[::-1], give_up
        tensor.observers.append(self._copy)
        tensor.rehook()

    def next_chunk(self) -> Chunk | None:
        return self._tensor.chunk_of(*self._runs.pop()) if self._runs else None

    def matching(self, ids: Ids) -> Floats:
        """For one run with all values."""
        return _run_of(self._runs[0][1], self._tensor.start, ids)

    def close(self) -> None:
        self._tensor.remove_observer(self._copy)

    def _copy(self) -> None:
        try:
            memory.require(sum(run.nbytes for _, run in self._runs))
            self._runs = [(start, run.copy()) for start, run in self._runs]
        except MemoryError as error:
            self._give_up(error.with_traceback(None))
        self.close()


class Scan:
    """The chunks of a shard's values or of a slot, each with what the `operands` have for its ids."""

    def __init__(self, shard: AnyShard, slot: int | None, operands: Sequence[AnyShard] = ()) -> None:
        self.shard, self.given = shard, 0  # bytes, as in a `Snapshot`
        self._failure: Exception | None = None
        self._frozen: list[_FrozenTable | _FrozenTensor] = []  # the shard, and then the operands
        try:
            for each in (shard, *operands):
                if isinstance(each, TableShard):
                    self._frozen.append(_FrozenTable(each, None if self._frozen else slot, self.cancel))
                else:
                    runs = [(0, each.values)] if self._frozen else each.runs(slot)
                    self._frozen.append(_FrozenTensor(each, runs, self.cancel))
        except BaseException:
            self.cancel()
            raise

    @property
    def set_aside(self) -> int:
        """The bytes that writes have copied of the shard's own rows. No round waits for an operand."""
        return self._frozen[0].set_aside if self._frozen else 0

    @property
    def has_failed(self) -> bool:
        """Whether it was given up, and so holds nothing."""
        return self._failure is not None

    def cancel(self, failure: Exception | None = None) -> None:
        """Ends the scan. A later `next_chunk` raises `failure`."""
        self._failure = self._failure or failure
        while self._frozen:
            self._frozen.pop().close()

    def next_chunk(self) -> Chunk | None:
        if self._failure:
            raise self._failure
        if not (chunk := self._frozen[0].next_chunk()):
            return None
        self.given += chunk[1].nbytes
        return *chunk, *(operand.matching(chunk[0]) for operand in self._frozen[1:])
