"""Which rows of a table are in memory, and where the others are in its file.

A row keeps its number wherever it lies, so nothing that depends on row numbers can tell. Rows in memory fill the first
slots of the table's array, with no gap. A clock chooses those that leave: each use raises a slot's count, the passing
hand lowers it, and a slot with a low count gives way. A row that only one step has used leaves at the first turn, so
rows that are often used outlast a burst of others.

Any number of threads may `read` at once. Every other method that moves a row needs the table to itself.
"""

import errno
from typing import NamedTuple

import numpy as np

from paramhub._core.jit import inline_with_arrays, kernel
from paramhub._store import moves
from paramhub._store.arrays import Floats, Growing, Ids, Mask
from paramhub._store.descriptor import Record, Records, table_at
from paramhub._store.intrinsics import AHEAD, array_at, empty, prefetch
from paramhub._store.spill_file import SEGMENT, SpillFile

NOT_IN_MEMORY = -2  # as a slot
BYTES_A_ROW, BYTES_A_SLOT = 4, 5
_FEW_USES, _MOST_USES = 2, 5  # One step counts twice: as a pull, and in its round.
_HELD = 128  # This bit beside the count keeps a row from leaving.


class ColdRows(NamedTuple):
    """Distinct rows that were on the disk after `writes` writes to the file, in the order of their places there."""

    paging: "Paging"
    rows: Ids
    places: Ids
    writes: int

    def read(self) -> Floats:
        """Needs no lock. If the file is written meanwhile, it may raise, or give rows that `admit` will ignore."""
        return self.paging.file.read(self.places, self.rows)[1]


class Paging:
    def __init__(self, values: Growing[np.float32], occupied: Mask, descriptor: Records, file: SpillFile) -> None:
        """`values` has all rows so far, each in the slot of its own number."""
        self._values, self._descriptor, self._width, self.file = values, descriptor, int(descriptor["stride"][0]), file
        # By row: one more than its slot, or -1 less its place in the file, or 0 if it has no values.
        self._places = Growing(np.int32, scattered=False)
        self._rows, self._uses = Growing(np.int32, scattered=False), Growing(np.uint8, scattered=False)  # by slot
        self.count = self._touched = len(occupied)  # the slots in use, and those that have taken memory
        self.turns, self._hand = 0.0, 0  # how often the hand has gone round, and its slot
        self._earlier = self.count  # the slots that were in use when rows last settled
        self.misses = 0  # the rows that requests have needed from the disk
        self.reserve(self.count)
        self._reserve_slots(self.count)
        self._rows.array[: self.count] = np.arange(self.count, dtype=np.int32)
        np.add(self._rows.array[: self.count], 1, out=self._places.array[: self.count])
        self.discard(np.flatnonzero(~occupied))

    def reserve(self, rows: int) -> None:
        self._places.reserve(rows)
        self._describe()

    def slots(self, rows: Ids) -> Ids:
        """Brings rows into memory, as zeros if they are new, and returns their slots. A row of -1 gives -1."""
        slots = np.empty_like(rows)
        if find_slots(self._descriptor.ctypes.data, rows, slots):
            absent = rows[at := np.flatnonzero(slots == NOT_IN_MEMORY)]
            if cold := self.cold_among(absent):
                self.admit(cold, cold.read())
            self._append(np.unique(absent[self._places.array[absent] == 0]), 0, uses=1)
            slots[at] = self._places.array[absent] - 1
        return slots

    def cold_among(self, rows: Ids) -> ColdRows | None:
        places = self._places.array[rows := rows[rows >= 0]]
        if not len(at := np.flatnonzero(places < 0)):
            return None
        distinct, first = np.unique(-1 - places[at].astype(np.int64), return_index=True)
        return ColdRows(self, rows[at[first]], distinct, self.file.writes)

    def positions_of(self, rows: Ids, cold: ColdRows) -> tuple[Ids, Ids]:
        """Where the rows that `cold_among` has found are among those that it was given, and among its result."""
        at = np.flatnonzero((rows >= 0) & ((places := self._places.array[rows]) < 0))
        return at, np.searchsorted(cold.places, -1 - places[at])

    def read(self, rows: Ids, start: int, out: Floats) -> None:
        """Copies some words of each row, from number `start` on, and moves no row."""
        places, width = self._places.array[rows].astype(np.int64), out.shape[1]
        moves.gather(self._values.array[start:], self._width, places - 1, out.reshape(-1), width)
        cold = np.flatnonzero(places < 0)
        cold = cold[np.argsort(-places[cold])]
        for first in range(0, len(cold), step := max(SEGMENT // self._width, 512)):
            at = cold[first : first + step]
            out[at] = self.file.read(-1 - places[at], rows[at])[1][:, start : start + width]

    def read_segment(self, segment: int) -> tuple[Ids, Floats]:
        """Returns the rows that lie in one segment of the file, with their words."""
        rows, matrix = self.file.read(places := self.file.places_in(segment))
        live = self._places.array[np.minimum(rows, len(self._places.array) - 1)] == -1 - places
        return rows[live], matrix[live]

    def admit(self, cold: ColdRows, matrix: Floats) -> None:
        """Moves rows that were read into memory, unless they have moved since."""
        _, rows, places, writes = cold
        if not (valid := (self._places.array[rows] == -1 - places) & self.file.is_unchanged(places, writes)).all():
            rows, places, matrix = rows[valid], places[valid], matrix[valid]
        self._append(rows, matrix, uses=0)
        self.file.free(places)

    def discard(self, rows: Ids) -> None:
        """Forgets the values of distinct rows."""
        places = self._places.array[rows].astype(np.int64)
        self._places.array[rows] = 0
        self.file.free(-1 - places[places < 0])
        self._vacate(places[places > 0] - 1)

    def hold(self, rows: Ids, held: bool) -> None:
        """Keeps these rows from leaving memory, or ends that."""
        places = self._places.array[rows[rows >= 0]]
        uses = self._uses.array[slots := places[places > 0] - 1]
        self._uses.array[slots] = uses | _HELD if held else uses & (_HELD - 1)

    def evict(self) -> int:
        """Writes one segment of the least used rows, and returns the bytes of memory that this frees.

        Raises:
            OSError: The rows stay in memory.
        """
        segment, live = self.file.next_segment()
        wanted = self.file.per_segment - live
        # The newest rows may have been read ahead, and not be used yet. So the hand passes them over if it can.
        for count in (min(self._earlier, self.count), self.count):
            victims, steps, self._hand = _choose(self._uses.array, count, self._hand, wanted)
            self.turns += steps / max(count, 1)
            if len(victims) == wanted:
                break
        if not len(victims):
            return 0
        before = self.count
        if live:  # They pass through memory, so that a failing write cannot lose them.
            rows, matrix = self.read_segment(segment)
            if len(rows) != live:
                raise OSError(errno.EIO, "the file has other contents than were written")
            places = -1 - self._places.array[rows].astype(np.int64)
            self.admit(ColdRows(self, rows, places, self.file.writes), matrix)
        slots = np.concatenate([np.arange(before, self.count), victims])
        rows = self._rows.array[slots].astype(np.int64)
        self._places.array[rows] = -1 - self.file.write(segment, rows, self._matrix[slots])
        self._vacate(slots)
        return len(victims) * (4 * self._width + BYTES_A_SLOT)

    def release(self, kept: int) -> None:
        """Ends a `Pager.settle`. It gives the memory beyond this many slots back to the system, if that is worth it."""
        self._earlier = self.count
        if self._touched > kept + kept // 64 + 2 * self.file.per_segment:
            self._touched = kept
            for array, count in ((self._values, kept * self._width), (self._rows, kept), (self._uses, kept)):
                array.shrink(count)
            self._describe()

    @property
    def _matrix(self) -> Floats:
        return self._values.array[: self.count * self._width].reshape(-1, self._width)

    def _append(self, rows: Ids, matrix: Floats | int, uses: int) -> None:
        first, stop = self.count, self.count + len(rows)
        self._reserve_slots(stop)
        self.count, self._touched = stop, max(self._touched, stop)
        self._matrix[first:], self._rows.array[first:stop], self._uses.array[first:stop] = matrix, rows, uses
        self._places.array[rows] = np.arange(first + 1, stop + 1)

    def _vacate(self, slots: Ids) -> None:
        """The last rows fill the gaps. They are the newest, and so come to lie just behind the hand."""
        count, stays = self.count - len(slots), np.ones(len(slots), np.bool)
        stays[slots[slots >= count] - count] = False
        gaps, last = slots[slots < count], count + np.flatnonzero(stays)
        for array in (self._matrix, self._rows.array, self._uses.array):
            array[gaps] = array[last]
        self._places.array[self._rows.array[gaps]], self.count = gaps + 1, count

    def _reserve_slots(self, count: int) -> None:
        try:
            for array, items in ((self._values, count * self._width), (self._rows, count), (self._uses, count)):
                array.reserve(items)
        finally:
            self._describe()

    def _describe(self) -> None:
        self._descriptor["values_at"], self._descriptor["uses_at"] = self._values.address, self._uses.address
        self._descriptor["places_at"] = self._places.address


@kernel
def find_slots(address: int, rows: Ids, slots: Ids) -> int:
    """Writes each row's slot, and counts a use of it. Returns how many are `NOT_IN_MEMORY`."""
    table, absent = table_at(address), 0
    places, uses = _places_of(table), array_at(table.uses_at, 0, np.uint8)
    for i in range(len(rows)):
        if i + 2 * AHEAD < len(rows):
            prefetch(places, rows[i + 2 * AHEAD])
        slots[i] = -1 if rows[i] < 0 else places[np.uint64(rows[i])] - 1
    for i in range(len(rows)):
        if i + 2 * AHEAD < len(rows):
            prefetch(uses, slots[i + 2 * AHEAD])
        slot = slots[i]
        if slot >= 0:
            uses[np.uint64(slot)] = min(uses[np.uint64(slot)] + 1, _MOST_USES)
        elif rows[i] >= 0:
            slots[i], absent = NOT_IN_MEMORY, absent + 1
    return absent


@inline_with_arrays
def _places_of(table: Record) -> np.ndarray:
    return array_at(table.places_at, 0, np.int32)  # type: ignore[no-any-return]


@kernel
def _choose(uses: np.ndarray, count: int, hand: int, wanted: int) -> tuple[Ids, int, int]:
    """Turns the hand until it has found enough slots with few uses. Returns them, its steps, and where it is."""
    victims, found, steps, slot = empty(wanted, np.int64), 0, 0, hand if hand < count else 0
    while found < wanted and steps < (_MOST_USES - _FEW_USES + 1) * count:
        if uses[slot] <= _FEW_USES:
            victims[found], uses[slot], found = slot, _HELD, found + 1
        elif uses[slot] < _HELD:
            uses[slot] -= 1
        steps, slot = steps + 1, slot + 1 if slot + 1 < count else 0
    for i in range(found):
        uses[victims[i]] = 0
    return victims[:found], steps, slot
