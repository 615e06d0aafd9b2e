"""The hash index from any int64 id to a row number.

A bucket is one cache line: five ids, their five row numbers plus one (zero marks a free place, so no id is reserved),
and a count of the ids that found it full and went on to the next. A batch of ids is looked up in passes: each
visits one bucket for each id and lists those that must go on. So every line is fetched ahead, and no branch depends on
the data.

The index grows in place and a little at a time, so no step waits for all of it. An id's home bucket rises with its
hash. While the index grows, the hashes from `frontier` up are spread over all `buckets`, and the lower ones still over
the `earlier_buckets`. New ids move the frontier down, with the ids that it passes.
"""

import math

import numpy as np

from paramhub._core import limits
from paramhub._core.jit import inline, kernel
from paramhub._store.arrays import Growing, Ids, Mask
from paramhub._store.descriptor import TABLE, Record, Records, ids_at, table_at
from paramhub._store.intrinsics import empty, mix, pointer, prefetch, scaled, words32, zeros

_PLACES = 5
_WORDS = 8  # A bucket has this many int64s.
_ROWS_AT, _PASSED_AT = 10, 15  # These are offsets into a bucket, counted in uint32s.
_BATCH, _AHEAD = 4096, 32
_FEWEST, _SMALL = 64, 2**12  # buckets; the fewest fill one page
_HASHES = 2**32
_HASTE = 16  # While the index grows, this many ids move for each new one. More make long steps, and fewer crowd it.
_FIRST_HASTE = 6  # The first ids move to pages that were never touched, which takes much longer.
_MOVED = 2**12  # The ids of this many buckets move at a time, so that they stay in the cache.


class Index:
    """Numbers ids from 0. A removed id leaves its row vacant for a later one, so no other row moves."""

    def __init__(self, descriptor: Records | None = None) -> None:
        # If ids often leave, the index keeps more room, because an id that has overflowed into a later bucket never
        # moves back.
        self.churns = False
        self.vacancies = 0
        self._descriptor = np.zeros(1, TABLE) if descriptor is None else descriptor
        self._end: Ids = self._descriptor["end"]
        self._address: int = self._descriptor.ctypes.data
        self._ids, self._memory = Growing(np.int64, scattered=False), Growing(np.int64)
        self._vacant_rows, self._is_vacant = Growing(np.int64), Growing(np.bool)
        self._buckets, self._earlier_buckets, self._frontier = _FEWEST, _FEWEST, 0
        self._describe()

    def __len__(self) -> int:
        return self.end - self.vacancies

    @property
    def end(self) -> int:
        """One past the last row. Kernels that append rows raise it too."""
        return self._end.item()

    @property
    def capacity(self) -> int:
        """The rows that fit before the index must grow, or move more ids."""
        return min(len(self._ids.array), self._fitting, limits.ROWS_PER_SHARD)

    @property
    def ids(self) -> Ids:
        """The id of each row. It is a view, which the caller must drop before the next `add`."""
        return self._ids.array[: self.end]

    @property
    def nbytes(self) -> int:
        return 8 * (self._buckets * _WORDS + self.end + self.vacancies)

    def occupied(self, start: int, stop: int) -> Mask:
        """Whether each of a range of rows has an id."""
        mask = np.ones(stop - start, np.bool)
        if self.vacancies:
            vacant = self._is_vacant.array[start:stop]
            mask[: len(vacant)] = ~vacant
        return mask

    def find(self, ids: Ids) -> tuple[Ids, int]:
        """Returns the row of each id, or -1 for an absent one, and how many are absent."""
        rows = np.empty(len(ids), np.int64)
        return rows, find(self._address, ids, rows)

    def ids_in(self, windows: Ids, count: int) -> Ids:
        """The ids whose hashes lie in these of `count` equal windows."""
        return _ids_in(self._address, windows, count)

    def growth(self, count: int) -> int:
        """The bytes that the buckets grow by if the index is to hold this many ids."""
        return 8 * _WORDS * max(_buckets_for(max(count / self._per_bucket, 1)) - self._buckets, 0)

    def reserve(self, count: int) -> None:
        if count > limits.ROWS_PER_SHARD:
            raise MemoryError(f"a server holds at most {limits.ROWS_PER_SHARD:,} rows of a table")
        try:
            self._ids.reserve(count)
            while count > self._fitting:
                if self._frontier:
                    self._move(max(self._frontier - _HASHES * _MOVED // self._earlier_buckets, 0), self._buckets)
                else:
                    self._grow(_buckets_for(count / self._per_bucket))
        finally:
            self._describe()

    def add(self, ids: Ids) -> Ids:
        """Gives distinct, absent ids the vacant rows, and then the next ones."""
        if reused := min(self.vacancies, len(ids)):
            self.vacancies -= reused
            rows = self._vacant_rows.array[self.vacancies : self.vacancies + reused].copy()
            self._is_vacant.array[rows] = False
            self._enter(rows, ids[:reused])
            return np.concatenate([rows, self.add(ids[reused:])])
        first = self.end
        self.reserve(first + len(ids))
        self._ids.array[first : first + len(ids)] = ids
        insert(self._address, ids, rows := np.arange(first, first + len(ids)))
        self._end[0] = first + len(ids)
        return rows

    def replace(self, rows: Ids, ids: Ids) -> None:
        """Gives distinct, absent ids these rows, whose former ids leave."""
        _remove(self._address, self._ids.array[rows])
        self._enter(rows, ids)

    def remove(self, rows: Ids) -> None:
        """Vacates distinct, occupied rows."""
        self._vacant_rows.reserve(self.vacancies + len(rows))
        self._is_vacant.reserve(self.end)
        _remove(self._address, self._ids.array[rows])
        self._ids.array[rows], self._is_vacant.array[rows] = 0, True
        self._vacant_rows.array[self.vacancies : self.vacancies + len(rows)] = rows
        self.vacancies += len(rows)
        self._descriptor["moves"] += 1

    @property
    def _per_bucket(self) -> int:
        """Ids in a bucket, on average, before the index grows."""
        return 3 if self.churns else 4

    @property
    def _fitting(self) -> int:
        """The ids that the buckets may hold while the frontier stays where it is."""
        if not self._frontier:
            return self._buckets * self._per_bucket
        moved = 1 - self._frontier / _HASHES
        to_new_pages = min(moved, 1 - self._earlier_buckets / self._buckets)
        excess = to_new_pages / _FIRST_HASTE + (moved - to_new_pages) / _HASTE
        return int(self._earlier_buckets * self._per_bucket * (1 + excess))

    def _enter(self, rows: Ids, ids: Ids) -> None:
        self._ids.array[rows] = ids
        self._descriptor["moves"] += 1
        insert(self._address, ids, rows)

    def _describe(self) -> None:
        self._descriptor["buckets_at"], self._descriptor["buckets"] = self._memory.address, self._buckets
        self._descriptor["earlier_buckets"], self._descriptor["frontier"] = self._earlier_buckets, self._frontier
        self._descriptor["ids_at"] = self._ids.address

    def _grow(self, buckets: int) -> None:
        """Adds the buckets. Ids that went on from the last one to the first must move at once, as the last changes."""
        self._memory.reserve(buckets * _WORDS)
        passed, first = self._memory.array.view(np.uint32)[_PASSED_AT :: 2 * _WORDS], self._buckets
        while first and passed[first - 1]:
            first -= 1
        self._earlier_buckets, self._frontier = self._buckets, _HASHES
        self._describe()
        self._move(min(first * _HASHES // self._buckets, _HASHES - 1), buckets)

    def _move(self, frontier: int, buckets: int) -> None:
        ids, rows = _take_out(self._address, frontier)
        self._frontier, self._buckets = frontier, buckets
        self._describe()
        insert(self._address, ids, rows)


def _buckets_for(needed: float) -> int:
    """A small index doubles, to grow less often. A large one grows by √2, to waste little memory."""
    steps = 1 if needed <= _SMALL else 2
    return math.ceil(math.pow(2, math.ceil(steps * math.log2(needed)) / steps))


@inline
def _hash(key: int) -> np.uint64:
    return mix(np.uint64(key)) & np.uint64(_HASHES - 1)  # The choice of the shard uses the other half of the hash.


@inline
def _home(key: int, buckets: int, earlier_buckets: int, frontier: int) -> int:
    return scaled(_hash(key), buckets if _hash(key) >= np.uint64(frontier) else earlier_buckets)


@inline
def _next(bucket: int, buckets: int) -> int:
    return bucket + 1 if bucket + 1 < buckets else 0


@inline
def _start_batch(table: Record, ids: Ids, first: int, count: int, at: Ids, unsettled: Ids) -> None:
    buckets, earlier_buckets, frontier, keys = table.buckets, table.earlier_buckets, table.frontier, pointer(ids, first)
    for i in range(count):
        at[i], unsettled[i] = _home(keys[i], buckets, earlier_buckets, frontier), i


@kernel
def find(address: int, ids: Ids, rows: Ids) -> int:
    """`Index.find`, for the table with this descriptor."""
    table, missing = table_at(address), 0
    words, buckets = ids_at(table.buckets_at, 0), table.buckets
    at, unsettled = zeros(min(len(ids), _BATCH) + _AHEAD, np.int64), empty(min(len(ids), _BATCH), np.int64)
    for first in range(0, len(ids), _BATCH):
        count = min(len(ids) - first, _BATCH)
        _start_batch(table, ids, first, count, at, unsettled)
        wanted, results = pointer(ids, first), pointer(rows, first)
        for _ in range(buckets):
            for j in range(min(count, _AHEAD)):
                prefetch(words, at[j] * _WORDS)
            left = np.uint64(0)
            for j in range(count):
                prefetch(words, at[j + _AHEAD] * _WORDS)
                i, bucket, found = unsettled[j], at[j], 0
                keys, numbers = pointer(words, bucket * _WORDS), words32(words, bucket * _WORDS)
                for place in range(_PLACES):
                    found |= numbers[_ROWS_AT + place] & -np.int64(keys[place] == wanted[i])
                results[i] = found - 1
                at[left], unsettled[left] = _next(bucket, buckets), i
                left += np.uint64((found == 0) & (numbers[_PASSED_AT] != 0))
            count = int(left)
            if not count:
                break
    for i in range(len(rows)):
        missing += rows[i] < 0
    return missing


@kernel
def insert(address: int, ids: Ids, rows: Ids) -> None:
    """Enters `ids` with the first of `rows`."""
    table = table_at(address)
    words, buckets = ids_at(table.buckets_at, 0), table.buckets
    at, unsettled = zeros(min(len(ids), _BATCH) + _AHEAD, np.int64), empty(min(len(ids), _BATCH), np.int64)
    for first in range(0, len(ids), _BATCH):
        count = min(len(ids) - first, _BATCH)
        _start_batch(table, ids, first, count, at, unsettled)
        new, given = pointer(ids, first), pointer(rows, first)
        while count:
            for j in range(min(count, _AHEAD)):
                prefetch(words, at[j] * _WORDS)
            left = np.uint64(0)
            for j in range(count):
                prefetch(words, at[j + _AHEAD] * _WORDS)
                i, bucket, taken = unsettled[j], at[j], 0
                keys, numbers = pointer(words, bucket * _WORDS), words32(words, bucket * _WORDS)
                for place in range(_PLACES):  # Places fill from the first, with no gap.
                    taken += numbers[_ROWS_AT + place] != 0
                # This avoids a branch. In a full bucket it writes the last key back unchanged, and raises the overflow
                # count, which follows the five row numbers.
                full = -np.int64(taken == _PLACES)
                keys[taken + full] = keys[_PLACES - 1] & full | new[i] & ~full
                numbers[_ROWS_AT + taken] += 1 + (given[i] & ~full)
                at[left], unsettled[left] = _next(bucket, buckets), i
                left += np.uint64(-full)
            count = int(left)


@kernel
def _take_out(address: int, low: int) -> tuple[Ids, Ids]:
    """Removes the ids whose hashes are from `low` up to the frontier, and returns them with their rows."""
    table = table_at(address)
    words, buckets, earlier, high = ids_at(table.buckets_at, 0), table.buckets, table.earlier_buckets, table.frontier
    first, last = scaled(np.uint64(low), earlier), scaled(np.uint64(high - 1), earlier)
    visits = last - first + 1
    while visits < buckets and words32(words, last * _WORDS)[_PASSED_AT]:
        visits, last = visits + 1, _next(last, buckets)
    ids, rows, count, bucket = empty(_PLACES * visits + 1, np.int64), empty(_PLACES * visits + 1, np.int64), 0, first
    for _ in range(visits):
        keys, numbers, kept = pointer(words, bucket * _WORDS), words32(words, bucket * _WORDS), 0
        for place in range(_PLACES):
            key, number = keys[place], numbers[_ROWS_AT + place]
            leaves = (number != 0) & (_hash(key) - np.uint64(low) < np.uint64(high - low))
            numbers[_ROWS_AT + place] = 0
            keys[kept], numbers[_ROWS_AT + kept] = key, 0 if leaves else number
            pointer(ids, 0)[count], pointer(rows, 0)[count] = key, np.int64(number) - 1
            kept, count = kept + ((number != 0) & ~leaves), count + leaves
            passed = scaled(_hash(key), earlier) if leaves else bucket
            while passed != bucket:
                words32(words, passed * _WORDS)[_PASSED_AT] -= 1
                passed = _next(passed, buckets)
        bucket = _next(bucket, buckets)
    return ids[:count], rows[:count]


@kernel
def _remove(address: int, ids: Ids) -> None:
    table = table_at(address)
    words, buckets = ids_at(table.buckets_at, 0), table.buckets
    earlier, frontier = table.earlier_buckets, table.frontier
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(words, _home(ids[i + _AHEAD], buckets, earlier, frontier) * _WORDS)
        bucket = _home(ids[i], buckets, earlier, frontier)
        for _ in range(buckets):
            keys, numbers = pointer(words, bucket * _WORDS), words32(words, bucket * _WORDS)
            found, last = -1, 0
            for place in range(_PLACES):
                taken = numbers[_ROWS_AT + place] != 0
                found = place if taken & (keys[place] == ids[i]) else found
                last = place if taken else last
            if found >= 0:
                keys[found], numbers[_ROWS_AT + found] = keys[last], numbers[_ROWS_AT + last]
                numbers[_ROWS_AT + last] = 0
                break
            numbers[_PASSED_AT] -= 1
            bucket = _next(bucket, buckets)


@kernel
def windows_of(ids: Ids, count: int) -> Ids:
    windows = empty(len(ids), np.int64)
    for i in range(len(ids)):
        windows[i] = scaled(_hash(ids[i]), count)
    return windows  # type: ignore[no-any-return]


@inline
def _window_start(window: int, count: int) -> int:
    if window >= count:
        return _HASHES
    return np.int64((np.uint64(window) * np.uint64(_HASHES) + np.uint64(count - 1)) // np.uint64(count))  # type: ignore[return-value]


@kernel
def _ids_in(address: int, windows: Ids, count: int) -> Ids:
    table, found, used = table_at(address), empty(2 * len(windows) + 64, np.int64), 0
    words, buckets, frontier = ids_at(table.buckets_at, 0), table.buckets, table.frontier
    for i in range(len(windows)):
        if i + _AHEAD < len(windows):
            prefetch(words, scaled(np.uint64(_window_start(windows[i + _AHEAD], count)), buckets) * _WORDS)
        start, stop = _window_start(windows[i], count), _window_start(windows[i] + 1, count)
        for has_moved in range(2):
            low, high = (max(start, frontier), stop) if has_moved else (start, min(stop, frontier))
            spread = buckets if has_moved else table.earlier_buckets
            bucket, homes = scaled(np.uint64(low), spread), scaled(np.uint64(high - 1), spread) + 1
            homes -= bucket
            for visit in range(buckets if low < high else 0):
                if used + _PLACES > len(found):
                    found = np.concatenate((found, found))
                keys, numbers = pointer(words, bucket * _WORDS), words32(words, bucket * _WORDS)
                for place in range(_PLACES):
                    found[used], its = keys[place], np.int64(_hash(keys[place]))
                    used += (numbers[_ROWS_AT + place] != 0) & (low <= its) & (its < high)
                if visit + 1 >= homes and not numbers[_PASSED_AT]:
                    break
                bucket = _next(bucket, buckets)
    return found[:used]  # type: ignore[no-any-return]
