"""The hash index from any int64 id to a row number.

A bucket is one cache line: five ids, their five row numbers plus one (zero marks a free place, so no id is reserved),
and a count of the ids that found it full and went on to the next. So nearly every look-up, hit or miss, reads one
line, which is fetched ahead, and takes no branch that depends on the data.
"""

import numpy as np
from numpy.typing import NDArray

from paramhub import _limits
from paramhub._jit import inline, kernel
from paramhub._store.arrays import Growing, Ids, zeros
from paramhub._store.machine import AHEAD, mix, pointer, prefetch, scaled

_PLACES = 5
_WORDS = 8  # int64s in a bucket; as uint32s it has twice as many
_ROWS_AT, _PASSED_AT = 10, 15  # in uint32s
_FULLEST, _GROWTH = 0.8, 1.5

_Halves = NDArray[np.uint32]


class Index:
    """Numbers ids from 0, with no gaps."""

    def __init__(self) -> None:
        self.count = 0
        self._ids = Growing(np.int64)
        self._allocate(1)

    @property
    def ids(self) -> Ids:
        """The id of each row: a view, to be dropped before the next `add`."""
        return self._ids.array[: self.count]

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + 8 * self.count

    def find(self, ids: Ids) -> tuple[Ids, int]:
        """The row of each id, or -1; and how many are -1."""
        rows = np.empty(len(ids), np.int64)
        return rows, _find(self._words, self._halves, ids, rows)

    def reserve(self, count: int) -> None:
        if count > _limits.ROWS_PER_SHARD:
            raise MemoryError(f"a server holds at most {_limits.ROWS_PER_SHARD:,} rows of a table")
        self._ids.reserve(count)
        if count > self._room:
            self._allocate(int(max(count, self._room * _GROWTH) / (_PLACES * _FULLEST)) + 1)
            _insert(self._words, self._halves, self.ids, np.empty(0, np.int64), 0)

    def add(self, ids: Ids) -> Ids:
        """Gives distinct, absent ids the next rows."""
        first = self.count
        self.reserve(first + len(ids))
        self._ids.array[first : first + len(ids)] = ids
        _insert(self._words, self._halves, ids, np.empty(0, np.int64), first)
        self.count += len(ids)
        return np.arange(first, self.count)

    def replace(self, rows: Ids, ids: Ids) -> None:
        """Gives distinct, absent ids these rows, whose former ids leave."""
        _remove(self._words, self._halves, self._ids.array[rows])
        self._ids.array[rows] = ids
        _insert(self._words, self._halves, ids, rows, 0)

    def _allocate(self, buckets: int) -> None:
        # New pages cost nothing until they are filled, which is after the old ones are freed.
        self._words = zeros(buckets * _WORDS, np.int64)
        self._halves = self._words.view(np.uint32)
        self._room = int(buckets * _PLACES * _FULLEST)


@inline
def _home(key: int, buckets: int) -> int:
    return scaled(mix(np.uint64(key)), buckets)  # placement uses the other half of the hash


@inline
def _next(bucket: int, buckets: int) -> int:
    return bucket + 1 if bucket + 1 < buckets else 0


@inline
def _fetch_ahead(words: Ids, ids: Ids, i: int) -> None:
    if i + 2 * AHEAD < len(ids):
        prefetch(words, _home(ids[i + 2 * AHEAD], len(words) // _WORDS) * _WORDS)


@kernel
def _find(words: Ids, halves: _Halves, ids: Ids, rows: Ids) -> int:
    buckets, missing = len(words) // _WORDS, 0
    for i in range(len(ids)):
        _fetch_ahead(words, ids, i)
        key = ids[i]
        bucket, found = _home(key, buckets), 0
        for _ in range(buckets):
            keys, numbers = pointer(words, bucket * _WORDS), pointer(halves, bucket * 2 * _WORDS)
            for place in range(_PLACES):
                found |= numbers[_ROWS_AT + place] * (keys[place] == key)
            if (found != 0) | (numbers[_PASSED_AT] == 0):
                break
            bucket = _next(bucket, buckets)
        rows[i] = found - 1
        missing += found == 0
    return missing


@kernel
def _insert(words: Ids, halves: _Halves, ids: Ids, rows: Ids, first: int) -> None:
    """Enters `ids` with `rows` or, if that is empty, with the rows from `first` on."""
    buckets = len(words) // _WORDS
    for i in range(len(ids)):
        _fetch_ahead(words, ids, i)
        bucket = _home(ids[i], buckets)
        while True:
            numbers, taken = pointer(halves, bucket * 2 * _WORDS), 0
            for place in range(_PLACES):  # places fill from the first, with no gap
                taken += numbers[_ROWS_AT + place] != 0
            if taken < _PLACES:
                words[bucket * _WORDS + taken] = ids[i]
                numbers[_ROWS_AT + taken] = (rows[i] if len(rows) else first + i) + 1
                break
            numbers[_PASSED_AT] += 1
            bucket = _next(bucket, buckets)


@kernel
def _remove(words: Ids, halves: _Halves, ids: Ids) -> None:
    buckets = len(words) // _WORDS
    for i in range(len(ids)):
        _fetch_ahead(words, ids, i)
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
