"""Keeps all parameters of one server within its memory limit, by moving the cold rows of its tables to its disk.

Requests move no row. They read cold rows from the disk and leave them here, and `settle` admits those once no request
runs. Staging a step does that for all of its rows, and holds them in memory. So a round needs nothing of the disk, and
a disk that fails stops a step before it is in the log.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from paramhub._core import memory
from paramhub._core.errors import OutOfMemory
from paramhub._store.arrays import Floats, Ids
from paramhub._store.direct_io import record_reader
from paramhub._store.paging import ColdRows, Paging
from paramhub._store.rows import Rows
from paramhub._store.spill_file import SEGMENT, SpillFile

if TYPE_CHECKING:
    from paramhub._store.shards import AnyShard

_FOR_CACHE = 0.05  # At least this share of the limit is kept for rows.
_MARKS = 3  # Snapshots and deltas take up to this many bytes a row, to mark those that they have yet to write.
_RECENT = 256  # A miss is recent until `settle` has run this often, which it does after each entry of the log.


class Hold:
    """While this lives, the rows of `counts[k]` ids of each table k stay in memory."""

    def __init__(self, tables: Sequence["AnyShard"], counts: Ids, ids: Ids) -> None:
        self._tables, self._counts, self._ids = tables, counts, ids

    def by_table(self) -> Iterator[tuple[Rows, Ids]]:
        for table, ids in zip(self._tables, np.split(self._ids, np.cumsum(self._counts)[:-1]), strict=True):
            if (rows := table.spillable) is not None:
                yield rows, ids

    def cold_rows(self) -> list[ColdRows]:
        paged = ((rows.paging, rows.index.find(ids)[0]) for rows, ids in self.by_table() if rows.paging)
        return [cold for paging, found in paged if (cold := paging.cold_among(found))]


class Pager:
    """Without a `folder`, it only counts the memory."""

    def __init__(self, limit: float = math.inf, folder: str | None = None) -> None:
        self.limit, self.folder = limit, folder
        self.failure = ""  # why the last rows could not be written
        self.departures = 0  # While this stays, every row that a read has used is in memory, or on its way there.
        self._shards: weakref.WeakValueDictionary[int, AnyShard] = weakref.WeakValueDictionary()
        self._holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        self._arrivals: list[tuple[ColdRows, Floats]] = []
        self._since_miss, self._turns = _RECENT, 0.0
        self._lock = threading.Lock()  # guards the shards and the holds
        try:
            if folder:
                record_reader()
        except OSError as error:
            raise ValueError(f"spill_dir needs asynchronous I/O, which this host refuses: {error.strerror}") from None

    @property
    def has_work(self) -> bool:
        return bool(self._arrivals)

    @property
    def misses_lately(self) -> bool:
        return self._since_miss < _RECENT

    def share(self, fraction: float, least: int, most: int) -> int:
        """The bytes for a buffer, which must be small beside the limit."""
        return int(min(max(self.limit * fraction, least), most))

    def adopt(self, shard: "AnyShard") -> None:
        """Counts a shard's memory for as long as it lives."""
        with self._lock:
            self._shards[id(shard)] = shard
        shard.require = self.require
        if self.folder and (rows := shard.spillable) is not None:
            rows.settle = self.settle

    def held(self) -> int:
        return sum(shard.nbytes for shard in self._all_shards())

    def spare(self) -> float:
        """The bytes that may yet be taken by what cannot be spilled."""
        if not self.folder:
            return self.limit - self.held()
        stores = [rows for shard in self._all_shards() if (rows := shard.spillable) is not None]
        kept = self.held() + sum(_MARKS * len(rows) - rows.spillable_bytes for rows in stores)
        return self.limit * (1 - _FOR_CACHE) - kept

    def require(self, nbytes: int) -> None:
        """Raises `MemoryError` unless this many more bytes fit that cannot be spilled."""
        memory.require(nbytes)
        if self.failure:
            raise MemoryError(self.failure)
        if nbytes and self.limit < math.inf and nbytes > (spare := self.spare()):
            raise MemoryError(f"no memory for {nbytes:,} bytes, with {max(spare, 0):,.0f} left of its memory_limit")

    def fetch(self, cold: ColdRows, needed: bool) -> Floats:
        """Reads rows, which the next `settle` admits. Unless they are `needed`, it keeps only so many."""
        matrix, self._since_miss = cold.read(), 0
        cold.paging.misses += len(cold.rows)
        waiting = sum(each.nbytes for _, each in self._arrivals)
        if needed or (not self.failure and waiting < self.share(1 / 32, SEGMENT, 1 << 30)):
            self._arrivals.append((cold, matrix))
        else:
            self.departures += 1
        return matrix

    def hold(self, hold: Hold, in_memory: bool = False) -> Hold:
        """Fetches the rows, unless they are known to be `in_memory`."""
        with self._lock:
            self._holds.add(hold)
        for cold in () if in_memory else hold.cold_rows():
            self.fetch(cold, needed=True)
        return hold

    def settle(self) -> None:
        """Admits the rows that were fetched, and spills others. No request may run meanwhile."""
        if not self.folder:
            return
        while self._arrivals:
            cold, matrix = self._arrivals.pop()
            cold.paging.admit(cold, matrix)
        shards, self.failure, self._since_miss = self._all_shards(), "", self._since_miss + 1
        stores = [rows for shard in shards if (rows := shard.spillable) is not None]
        excess = sum(shard.nbytes for shard in shards) + _MARKS * sum(map(len, stores)) - self.limit
        before = {rows: rows.spillable_bytes // (4 * rows.width) for rows in stores}
        if excess > 0:
            self.departures += 1
            self._spill(stores, excess)
        for rows, slots in before.items():
            if rows.paging:  # The next step is likely to fill as many again.
                rows.paging.release(min(slots, rows.paging.count + self.share(1 / 32, 0, 1 << 40) // (4 * rows.width)))

    def _spill(self, stores: list[Rows], excess: float) -> None:
        """The tables' hands take turns so that they keep pace, which makes one clock of them."""
        with self._lock:
            holds = [each for hold in self._holds for each in hold.by_table()]
        marked: dict[Paging, list[Ids]] = {}
        try:
            while excess > 0 and stores:
                rows = min(stores, key=lambda each: (each.spillable_bytes < SEGMENT, self._turns_of(each)))
                if not (paging := rows.paging or self._start_paging(rows)).count:
                    stores = [each for each in stores if each is not rows]
                    continue
                if paging not in marked:
                    marked[paging] = [rows.index.find(ids)[0] for its, ids in holds if its is rows]
                    for held in marked[paging]:
                        paging.hold(held, True)
                self._turns = paging.turns = self._turns_of(rows)
                if not (freed := paging.evict()):
                    stores = [each for each in stores if each is not rows]
                excess -= freed
        except OutOfMemory as error:
            self.failure = str(error)
        except OSError as error:
            self.failure = f"cannot write rows to the spill_dir {self.folder}: {error.strerror}"
        finally:
            for paging, all_held in marked.items():
                for held in all_held:
                    paging.hold(held, False)

    def _turns_of(self, rows: Rows) -> float:
        return max(rows.paging.turns if rows.paging else 0, self._turns)

    def _start_paging(self, rows: Rows) -> Paging:
        assert self.folder
        return rows.start_paging(SpillFile(self.folder, rows.width))

    def _all_shards(self) -> list["AnyShard"]:
        with self._lock:
            return list(self._shards.values())
