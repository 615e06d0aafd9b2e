"""The hash index from any int64 id to a row number.

A bucket is one cache line: five ids, their five row numbers plus one (zero marks a free place, so no id is reserved),
and a count of the ids that found it full and went on to the next. A batch of ids is looked up in passes: each
visits one bucket for each id and lists those that must go on. So every line is fetched ahead, and no branch depends on
the data.
"""

import math

import numpy as np

from paramhub import _limits
from paramhub._jit import inline, kernel
from paramhub._store.arrays import Growing, Ids
from paramhub._store.cores import JUMP, in_parts
from paramhub._store.intrinsics import mix, pointer, prefetch, scaled

_PLACES = 5
_WORDS = 8  # int64s in a bucket; as uint32s it has twice as many
_ROWS_AT, _PASSED_AT = 10, 15  # in uint32s
_BATCH, _AHEAD, _REFILL = 4096, 32, 2**15
_NOWHERE = -1


class Index:
    """Numbers ids from 0, with no gaps. With `churn` it keeps more room, as replaced ids leave others displaced."""

    def __init__(self, churn: bool = False) -> None:
        self.count = 0
        self._per_bucket = 3 if churn else 4  # ids, on average, before it grows
        self._ids, self._memory = Growing(np.int64), Growing(np.int64)
        self._buckets = 1

    @property
    def ids(self) -> Ids:
        """The id of each row: a view, to be dropped before the next `add`."""
        return self._ids.array[: self.count]

    @property
    def nbytes(self) -> int:
        return 8 * (self._buckets * _WORDS + self.count)

    def find(self, ids: Ids) -> tuple[Ids, int]:
        """The row of each id, or -1; and how many are -1."""
        rows = np.empty(len(ids), np.int64)
        return rows, _find(self._memory.array, self._buckets, ids, rows)

    def reserve(self, count: int) -> None:
        if count > _limits.ROWS_PER_SHARD:
            raise MemoryError(f"a server holds at most {_limits.ROWS_PER_SHARD:,} rows of a table")
        self._ids.reserve(count)
        if count > self._buckets * self._per_bucket:  # it grows in place, by steps of √2, and is filled again
            buckets = math.ceil(2 ** (math.ceil(2 * math.log2(count / self._per_bucket)) / 2))
            self._memory.reserve(buckets * _WORDS)
            self._buckets = buckets
            spilled = np.concatenate(in_parts(self._refill, buckets, JUMP))
            _insert(self._memory.array, buckets, self.ids[spilled], spilled, _NOWHERE)

    def add(self, ids: Ids) -> Ids:
        """Gives distinct, absent ids the next rows."""
        first = self.count
        self.reserve(first + len(ids))
        self._ids.array[first : first + len(ids)] = ids
        _insert(self._memory.array, self._buckets, ids, rows := np.arange(first, first + len(ids)), _NOWHERE)
        self.count += len(ids)
        return rows

    def replace(self, rows: Ids, ids: Ids) -> None:
        """Gives distinct, absent ids these rows, whose former ids leave."""
        _remove(self._memory.array, self._buckets, self._ids.array[rows])
        self._ids.array[rows] = ids
        _insert(self._memory.array, self._buckets, ids, rows, _NOWHERE)

    def _refill(self, start: int, stop: int) -> Ids:
        """Fills some buckets anew with the ids that are at home there. Returns the rows of those that found no room."""
        words, spilled = self._memory.array, [np.empty(0, np.int64)]
        words[start * _WORDS : stop * _WORDS] = 0
        for first in range(0, self.count, _REFILL):
            ids, rows = _at_home(self.ids[first : first + _REFILL], first, self._buckets, start, stop)
            spilled.append(_insert(words, self._buckets, ids, rows, stop))
        return np.concatenate(spilled)


@inline
def _home(key: int, buckets: int) -> int:
    return scaled(mix(np.uint64(key)), buckets)  # placement uses the other half of the hash


@inline
def _next(bucket: int, buckets: int) -> int:
    return bucket + 1 if bucket + 1 < buckets else 0


@inline
def _start_batch(ids: Ids, buckets: int, at: Ids, unsettled: Ids) -> None:
    for i in range(len(ids)):
        at[i], unsettled[i] = _home(ids[i], buckets), i


@kernel
def _find(words: Ids, buckets: int, ids: Ids, rows: Ids) -> int:
    halves, missing = words.view(np.uint32), 0
    at, unsettled = np.zeros(min(len(ids), _BATCH) + _AHEAD, np.int64), np.empty(min(len(ids), _BATCH), np.int64)
    for first in range(0, len(ids), _BATCH):
        count = min(len(ids) - first, _BATCH)
        _start_batch(ids[first : first + count], buckets, at, unsettled)
        wanted, results = pointer(ids, first), pointer(rows, first)
        for _ in range(buckets):
            for j in range(min(count, _AHEAD)):
                prefetch(words, at[j] * _WORDS)
            left = np.uint64(0)
            for j in range(count):
                prefetch(words, at[j + _AHEAD] * _WORDS)
                i, bucket, found = unsettled[j], at[j], 0
                keys, numbers = pointer(words, bucket * _WORDS), pointer(halves, bucket * 2 * _WORDS)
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
def _insert(words: Ids, buckets: int, ids: Ids, rows: Ids, border: int) -> Ids:
    """Enters `ids` with `rows`, and returns the rows of those that would have to go on to the bucket `border`.

    They stay counted as passers-by, which only makes a few searches longer.
    """
    halves, spilled, spills = words.view(np.uint32), np.empty(len(ids), np.int64), 0
    at, unsettled = np.zeros(min(len(ids), _BATCH) + _AHEAD, np.int64), np.empty(min(len(ids), _BATCH), np.int64)
    for first in range(0, len(ids), _BATCH):
        count = min(len(ids) - first, _BATCH)
        _start_batch(ids[first : first + count], buckets, at, unsettled)
        new, given = pointer(ids, first), pointer(rows, first)
        while count:
            for j in range(min(count, _AHEAD)):
                prefetch(words, at[j] * _WORDS)
            left = np.uint64(0)
            for j in range(count):
                prefetch(words, at[j + _AHEAD] * _WORDS)
                i, bucket, taken = unsettled[j], at[j], 0
                keys, numbers = pointer(words, bucket * _WORDS), pointer(halves, bucket * 2 * _WORDS)
                for place in range(_PLACES):  # places fill from the first, with no gap
                    taken += numbers[_ROWS_AT + place] != 0
                # A full bucket's key is written back as it is, and its sixth number is the count of passers-by.
                full = -np.int64(taken == _PLACES)
                keys[taken + full] = keys[_PLACES - 1] & full | new[i] & ~full
                numbers[_ROWS_AT + taken] += 1 + (given[i] & ~full)
                if bucket + 1 == border and full:
                    spilled[spills], spills, full = given[i], spills + 1, np.int64(0)
                at[left], unsettled[left] = _next(bucket, buckets), i
                left += np.uint64(-full)
            count = int(left)
    return spilled[:spills].copy()


@kernel
def _at_home(ids: Ids, first_row: int, buckets: int, start: int, stop: int) -> tuple[Ids, Ids]:
    """The ids whose home is one of some buckets, and their rows."""
    chosen, rows, count = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), np.uint64(0)
    for i in range(len(ids)):
        chosen[count], rows[count] = ids[i], first_row + i
        count += np.uint64(np.uint64(_home(ids[i], buckets) - start) < np.uint64(stop - start))
    return chosen[:count], rows[:count]


@kernel
def _remove(words: Ids, buckets: int, ids: Ids) -> None:
    halves = words.view(np.uint32)
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(words, _home(ids[i + _AHEAD], buckets) * _WORDS)
        bucket = _home(ids[i], buckets)
        for _ in range(buckets):
            keys, numbers = pointer(words, bucket * _WORDS), pointer(halves, bucket * 2 * _WORDS)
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
