"""A table's cold rows, as records of one size in a nameless file. The system removes it when the process ends.

The file is cut into segments, each of which is written in one run. A record is dead once its row is back in memory,
and a segment with few live records is emptied and written again. So the file stays within about twice its rows.
"""

import contextlib
import errno
import fcntl
import os
import tempfile
import weakref

import numpy as np

from paramhub._core.errors import OutOfMemory
from paramhub._store.arrays import Floats, Growing, Ids, zeros
from paramhub._store.direct_io import PAGE, record_reader

SEGMENT = 256 << 10  # bytes, unless one record is larger
_MOST_RECORDS = 2**31 - 1
_SEARCHED = 256  # The emptiest of this many segments is the next to be written again.


class SpillFile:
    """A record has the number of its row, and then the row's `width` words. Its `place` is its number in the file."""

    def __init__(self, folder: str, width: int) -> None:
        self._folder, self._words = folder, 1 + width
        self.per_segment = max(SEGMENT // (4 * self._words), 1)
        self._segment_bytes = _whole_pages(4 * self._words * self.per_segment)
        with tempfile.TemporaryFile(dir=folder) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        with contextlib.suppress(OSError):  # Some file systems cannot bypass the page cache.
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
        self.segments = self.records = self.writes = 0
        # By segment: its live records, all of its records, and the number of the write that filled it.
        self._live, self._filled, self._written_by = Growing(np.int64), Growing(np.int64), Growing(np.int64)
        self._cursor, self._can_grow = 0, True

    @property
    def nbytes(self) -> int:
        return self.segments * self._segment_bytes

    def next_segment(self) -> tuple[int, int]:
        """Returns the segment to write next, and the number of its live records, which must first be taken out."""
        crowded = self._can_grow and 2 * self.records > self.segments * self.per_segment
        self._cursor = self._cursor if self._cursor < self.segments else 0
        live = self._live.array[self._cursor if self._can_grow else 0 : self.segments]
        live = live[: _SEARCHED if self._can_grow else None]
        if len(live) and live.min() <= (0 if crowded else self.per_segment * 3 // 4):
            return (self._cursor if self._can_grow else 0) + int(live.argmin()), int(live.min())
        self._cursor += _SEARCHED
        return self.segments, 0

    def places_in(self, segment: int) -> Ids:
        """The places of a segment's records, of which some may be dead."""
        return segment * self.per_segment + np.arange(self._filled.array[segment] if segment < self.segments else 0)

    def write(self, segment: int, rows: Ids, matrix: Floats) -> Ids:
        """Fills a segment that has no live record, and returns the places. After an `OSError` it has none either."""
        for each in (self._live, self._filled, self._written_by):
            each.reserve(segment + 1)
        data = zeros(_whole_pages(4 * self._words * len(rows)) // 4, np.float32)  # Direct I/O needs aligned memory.
        records = data[: len(rows) * self._words].reshape(len(rows), -1)
        records.view(np.uint32)[:, 0], records[:, 1:] = rows, matrix
        self.writes += 1
        self._filled.array[segment], self._written_by.array[segment] = 0, self.writes
        try:
            if (segment + 1) * self.per_segment > _MOST_RECORDS:
                raise OSError(errno.EFBIG, f"a table's file holds at most {_MOST_RECORDS:,} rows")
            if os.pwrite(self._descriptor, data.data, segment * self._segment_bytes) < data.nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            self._can_grow = False
            raise
        self._can_grow |= segment == self.segments
        self.segments, self.records = max(self.segments, segment + 1), self.records + len(rows)
        self._live.array[segment] = self._filled.array[segment] = len(rows)
        return self.places_in(segment)

    def read(self, places: Ids, rows: Ids | None = None) -> tuple[Ids, Floats]:
        """Returns the row numbers and the words at rising places. It checks that those are the given `rows`."""
        segments, numbers = np.divmod(places, self.per_segment)
        starts = segments * self._segment_bytes + numbers * (4 * self._words)
        try:
            records = record_reader().read(self._descriptor, starts, self._words)
            found = records.view(np.uint32)[:, 0].astype(np.int64)
            if rows is not None and not np.array_equal(found, rows):
                raise OSError(errno.EIO, "the file has other contents than were written")
        except OSError as error:
            raise OutOfMemory(f"cannot read rows back from the spill_dir {self._folder}: {error.strerror}") from None
        return found, records[:, 1:]

    def free(self, places: Ids) -> None:
        np.subtract.at(self._live.array, places // self.per_segment, 1)
        self.records -= len(places)

    def is_unchanged(self, places: Ids, writes: int) -> np.ndarray:
        """Whether each place still has the record that it had after this many writes."""
        return self._written_by.array[places // self.per_segment] <= writes


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE
