"""Snapshots: shards as they were at one log position, whole or as their changes, read while training goes on.

A snapshot marks the rows that it has yet to give out. Before a marked row is written or removed, it is copied aside
(copy-on-write), and those copies are given out first. Checkpoints, deltas and the copying of new replicas all read
snapshots. The caller sees to it that no write runs during a call.
"""

from collections.abc import Callable, Mapping

import numpy as np

from paramhub._core import memory
from paramhub._core.jit import kernel
from paramhub._core.spec import Spec
from paramhub._store.arrays import Floats, Growing, Ids, Mask
from paramhub._store.placement import shard_of
from paramhub._store.recency import ROUND_SHIFT
from paramhub._store.rows import Rows
from paramhub._store.shard import Part
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

PIECE = 2**18  # A part has about this many values at most, as rounds wait while it is taken.
_SCANNED = 2**20  # This many marks are searched at a time.
_SEEK = 16 << 10  # To read one row from a disk takes as long as this many more bytes in a run.
_FEW_BYTES = 2**20

Share = tuple[int, int]  # These are a shard's number and the number of shards.
# This ends a snapshot that has no memory for a copy, so that the write which needed the copy does not fail.
GiveUp = Callable[[Exception], None]


class _RowChanges:
    """Notes which rows are written and which ids leave."""

    def __init__(self, store: Rows) -> None:
        self.written = Growing(np.bool)
        self.deleted: list[Ids] = []  # An id that has left several times is there as often.
        self.deletions = 0
        self._store = store

    def before_write(self, rows: Ids) -> None:
        self.written.reserve(self._store.index.end)
        self.written.array[rows] = True

    def before_removal(self, rows: Ids) -> None:
        self.deleted.append(self._store.index.ids[rows])
        self.deletions += len(rows)

    def absorb(self, earlier: "_RowChanges") -> None:
        self.written.reserve(len(marks := earlier.written.array))
        self.written.array[: len(marks)] |= marks
        # Joining only the newer ones keeps the list short, and copies no id twice.
        self.deleted = earlier.deleted + ([np.concatenate(self.deleted)] if self.deleted else [])
        self.deletions += earlier.deletions

    @property
    def outweigh_the_rows(self) -> bool:
        """Whether the ids that have left take more bytes than all the rows that are stored."""
        return 8 * self.deletions > max(len(self._store) * self._store.bytes_a_row, _FEW_BYTES)

    def selection(self) -> Mask:
        end = self._store.index.end
        self.written.reserve(end)
        return self.written.array[:end] & self._store.index.occupied(0, end)


class _Changes:
    """What happens to one shard from now until `stop`."""

    def __init__(self, shard: AnyShard) -> None:
        self.shard, self._limit_changes = shard, shard.limit_changes
        self.tensor_written = False
        self.rows: dict[str, _RowChanges] = {}
        if isinstance(shard, TensorShard):
            shard.observers.append(self._note)
        else:
            for prefix, store in shard.stores.items():
                self.rows[prefix] = _RowChanges(store)
                store.observers.append(self.rows[prefix])
        shard.rehook()

    def covers(self, shard: AnyShard) -> bool:
        """Whether these are all of the shard's changes.

        They are not after new limits or bits, which change the rows' stamps or a tensor's published values without
        telling any observer.
        """
        return shard is self.shard and shard.limit_changes == self._limit_changes

    def stop(self) -> None:
        if isinstance(self.shard, TensorShard):
            self.shard.observers.remove(self._note)
        else:
            for prefix, store in self.shard.stores.items():
                store.observers.remove(self.rows[prefix])
        self.shard.rehook()

    def absorb(self, earlier: "_Changes") -> None:
        self.tensor_written |= earlier.tensor_written
        for prefix, changes in self.rows.items():
            changes.absorb(earlier.rows[prefix])

    def _note(self) -> None:
        self.tensor_written = True


class Tracker:
    """Follows the changes to a set of shards from one snapshot to the next. It starts with `known` as unchanged."""

    def __init__(self, known: Mapping[str, AnyShard]) -> None:
        self._current = {name: _Changes(shard) for name, shard in known.items()}
        self._last: dict[str, _Changes] = {}  # The last snapshot's changes are kept, in case it fails.

    def advance(self, shards: Mapping[str, AnyShard], repeat: bool = False) -> dict[str, _Changes]:
        """Returns the changes since the last call, for the shards that it has followed, and starts afresh.

        With `repeat`, the result also has the changes that the last call returned. If that goes on for so long that a
        table's deletions outweigh its rows, it is left out, and so is saved whole.
        """
        self.close()
        found = {name: old for name, old in self._current.items() if name in shards and old.covers(shards[name])}
        if repeat:
            found = {name: changes for name, changes in found.items() if name in self._last}
            for name, changes in found.items():
                changes.absorb(self._last[name])
            found = {
                name: changes
                for name, changes in found.items()
                if not any(rows.outweigh_the_rows for rows in changes.rows.values())
            }
        self._current, self._last = {name: _Changes(shard) for name, shard in shards.items()}, found
        return found

    def close(self) -> None:
        for changes in self._current.values():
            changes.stop()


class _RowSnapshot:
    def __init__(
        self, table: TableShard, prefix: str, changes: _RowChanges | None, share: Share | None, give_up: GiveUp
    ) -> None:
        self._table, self._prefix, self._store, self._give_up = table, prefix, table.stores[prefix], give_up
        self._pending = changes.selection() if changes else self._store.index.occupied(0, self._store.index.end)
        if share:
            _keep_share(self._pending, self._store.index.ids, *share, table.spec.placement == "modulo")
        self._deleted = list(changes.deleted) if changes else []
        self._recency, self._now = self._store.recency, table.t << ROUND_SHIFT
        self._part_rows = max(PIECE // (self._store.width + 4), 1)
        self._cursor = 0
        # If many rows are wanted, those on the disk come first, in the order of the file.
        file = self._store.paging and self._store.paging.file
        sweeps = file and np.count_nonzero(self._pending) * _SEEK > file.nbytes
        self._segments = list(reversed(range(file.segments))) if file and sweeps else []
        self._aside: list[Part] = []
        self.set_aside = 0  # bytes
        self._store.observers.append(self)
        table.rehook()

    def before_write(self, rows: Ids) -> None:
        try:
            rows = rows[rows < len(self._pending)]
            rows = rows[self._pending[rows]]
            for start in range(0, len(rows), self._part_rows):
                self._aside.append(part := self._take(rows[start : start + self._part_rows]))
                self.set_aside += _nbytes(part)
        except MemoryError as error:
            self._aside.clear()
            self._give_up(error.with_traceback(None))

    before_removal = before_write

    def next_part(self) -> Part | None:
        if self._deleted:  # Deletions go first, as an id may have left and come back.
            return {f"{self._prefix}deleted": self._take_deleted()}
        if self._aside and (self.set_aside >= 4 * PIECE or self._cursor >= len(self._pending)):
            taken = [self._aside.pop()]
            while self._aside and sum(map(_nbytes, [*taken, self._aside[-1]])) <= 4 * PIECE and len(taken) < 256:
                taken.append(self._aside.pop())
            self.set_aside -= sum(map(_nbytes, taken))
            return {key: np.concatenate([part[key] for part in taken]) for key in taken[0]}
        while self._segments and self._store.paging:
            rows, matrix = self._store.paging.read_segment(self._segments.pop())
            wanted = rows < len(self._pending)
            wanted[wanted] = self._pending[rows[wanted]]
            if wanted.any():
                return self._part_of(rows[wanted], matrix[wanted])
        found, count = [], 0
        while self._cursor < len(self._pending) and count < self._part_rows:
            marks = self._pending[self._cursor : self._cursor + min(_SCANNED, 4 * self._part_rows)]
            found.append(self._cursor + np.flatnonzero(marks)[: self._part_rows - count])
            count += len(found[-1])
            self._cursor = int(found[-1][-1]) + 1 if count == self._part_rows else self._cursor + len(marks)
        if count:
            return self._take(np.concatenate(found))
        return self.next_part() if self._aside else None

    def close(self) -> None:
        self._table.remove_observer(self)

    def _take_deleted(self) -> Ids:
        pieces, room = [], PIECE // 2
        while self._deleted and room:
            pieces.append((ids := self._deleted.pop())[:room])
            self._deleted += [ids[room:]] if len(ids) > room else []
            room -= len(pieces[-1])
        return np.concatenate(pieces)

    def _take(self, rows: Ids) -> Part:
        return self._part_of(rows, self._store.take(rows))

    def _part_of(self, rows: Ids, matrix: Floats) -> Part:
        self._pending[rows] = False
        part: Part = {"ids": self._store.index.ids[rows]}
        part |= {"rows": matrix} if self._prefix else self._table.saved_form(matrix)
        if self._recency:
            part["ages"] = self._now - self._recency.stamps.array[rows]
        return {self._prefix + key: array for key, array in part.items()}


class _TensorSnapshot:
    """A snapshot of a tensor. A round writes all values, so those not yet given out are all copied before it."""

    set_aside = 0  # Making writes wait for the reader would not make that copy smaller, so it does not count.

    def __init__(self, tensor: TensorShard, published: bool, give_up: GiveUp) -> None:
        self._tensor, self._copied, self._give_up = tensor, False, give_up
        self._pending = [
            (key, first + start, array[start : start + PIECE])
            for key, (first, array) in tensor.arrays(published).items()
            for start in range(0, len(array), PIECE)
        ][::-1]
        tensor.observers.append(self._copy)
        tensor.rehook()

    def next_part(self) -> Part | None:
        if not self._pending:
            return None
        key, start, array = self._pending.pop()
        return {"start": np.array([start], np.int64), key: array if self._copied else array.copy()}

    def close(self) -> None:
        self._tensor.remove_observer(self._copy)

    def _copy(self) -> None:
        try:
            if not self._copied:
                memory.require(sum(array.nbytes for _, _, array in self._pending))
                self._pending, self._copied = [(key, start, array.copy()) for key, start, array in self._pending], True
        except MemoryError as error:
            self._give_up(error.with_traceback(None))


class Snapshot:
    """`shards` as they are now. Of those in `changes`, it holds only what changed.

    With a `share`, it is for a new replica. It then has only that shard's rows, and also what workers see of quantised
    tensors.
    """

    def __init__(
        self, shards: Mapping[str, AnyShard], changes: Mapping[str, _Changes] | None = None, share: Share | None = None
    ) -> None:
        changes = changes or {}
        self.specs: list[Spec] = [shard.spec for shard in shards.values()]
        self.rounds = [shard.t for shard in shards.values()]
        self.partial_write = [shard.partial_write for shard in shards.values()]
        self.partial = [name in changes for name in shards]
        self.given = 0  # bytes
        self._sources: list[tuple[int, _RowSnapshot | _TensorSnapshot]] = []
        self._failure: Exception | None = None
        self._turn = (
            0  # The first source goes on for this many more bytes, so that a file does not end after each part.
        )
        try:
            for number, (name, shard) in enumerate(shards.items()):
                if isinstance(shard, TableShard):
                    for prefix in shard.stores:
                        rows = changes[name].rows[prefix] if name in changes else None
                        self._sources.append((number, _RowSnapshot(shard, prefix, rows, share, self.cancel)))
                elif name not in changes or changes[name].tensor_written:
                    self._sources.append((number, _TensorSnapshot(shard, share is not None, self.cancel)))
        except MemoryError as error:
            self.cancel(error)

    @property
    def set_aside(self) -> int:
        """The bytes of rows that writes have copied, and that wait to be read."""
        return sum(source.set_aside for _, source in self._sources)

    def next_part(self) -> tuple[int, Part] | None:
        """Returns a shard's number and a copy of some of its arrays, or None at the end."""
        if self._failure:
            raise self._failure
        while self._sources:
            if self._turn <= 0:
                self._sources.sort(key=lambda each: -(each[1].set_aside // (4 * PIECE)))
                self._turn = 32 * PIECE
            number, source = self._sources[0]
            if part := source.next_part():
                self.given, self._turn = self.given + _nbytes(part), self._turn - _nbytes(part)
                return number, part
            source.close()
            del self._sources[0]
        return None

    @property
    def has_failed(self) -> bool:
        """Whether it was given up, and so holds nothing."""
        return self._failure is not None

    def cancel(self, failure: Exception | None = None) -> None:
        """Frees what the snapshot holds. A later `next_part` raises `failure`."""
        self._failure = failure
        while self._sources:
            self._sources.pop()[1].close()


def _nbytes(part: Part) -> int:
    return sum(array.nbytes for array in part.values())


@kernel
def _keep_share(marks: Mask, ids: Ids, shard: int, shards: int, modulo: bool) -> None:
    for row in range(len(marks)):
        marks[row] &= shard_of(ids[row], shards, modulo) == shard
