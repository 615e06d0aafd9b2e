"""Reading rows of any number of tables in one kernel call."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from paramhub import _limits
from paramhub._jit import kernel
from paramhub._spec import TableSpec
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.cores import JUMP, in_parts
from paramhub._store.descriptor import BUCKETS, FIELDS, STRIDE, VALUES, WIDTH, WORDS, floats_at, ids_at
from paramhub._store.index import find
from paramhub._store.initial import fill_initial
from paramhub._store.rows import split
from paramhub._store.shard import Shard

_MOST_IDS = _limits.IDS_PER_CALL
_FEW_IDS = 1024  # Fewer ids than this are not worth sharing among cores.


class TableReader:
    """Reads a fixed list of tables. A request has `counts[k]` ids of each table k in turn, and gets their rows."""

    def __init__(self, tables: Sequence[Shard[TableSpec]], zeros: Sequence[bool]) -> None:
        self._tables = tables  # This keeps their memory alive if a table is dropped.
        self._descriptors = np.array([table.address for table in tables], np.int64)
        self._zeros = np.array(zeros, np.bool)
        self.widths = [table.spec.dim for table in tables]
        self.dims = np.array(self.widths, np.int64)
        if len(zeros) != len(tables):
            raise ValueError("a read must say for each table what a missing id gives")

    def values_for(self, counts: Ids, ids: Ids) -> int:
        """How many values a request reads. Kernels check no bounds, so call this on what comes from a socket."""
        if (values := count_values(self.dims, counts, len(ids))) < 0:
            raise ValueError(f"the counts of a read do not add up to its {len(ids)} ids")
        return values

    def read(self, counts: Ids, ids: Ids, out: Floats) -> None:
        if len(ids) < _FEW_IDS:
            _read(self._descriptors, self._zeros, counts, ids, out, False, 0, len(ids))
        else:
            work = functools.partial(_read, self._descriptors, self._zeros, counts, ids, out, False)
            in_parts(work, len(ids), 2 * JUMP + len(out) // len(ids))

    def pieces(self, counts: Ids, ids: Ids, buffer: Floats) -> Iterator[Floats]:
        """Yields the values that `read` gives, piece by piece in `buffer`, which must hold the widest row."""
        step = len(buffer) // int(self.dims.max())
        for start in range(0, len(ids), step):
            yield buffer[: _read(self._descriptors, self._zeros, counts, ids, buffer, True, start, start + step)]


@kernel
def count_values(dims: Ids, counts: Ids, ids: int) -> int:
    """The values in `counts[k]` rows of each dim, or -1 unless the counts add up to `ids`."""
    values = 0
    for k in range(min(len(dims), len(counts))):
        if not 0 <= counts[k] <= _MOST_IDS:
            return -1
        values, ids = values + counts[k] * dims[k], ids - counts[k]
    return values if ids == 0 and len(dims) == len(counts) else -1


@kernel
def _read(
    descriptors: Ids, zeros: Mask, counts: Ids, ids: Ids, out: Floats, packed: bool, start: int, stop: int
) -> int:
    """Reads `ids[start:stop]`. Their rows go to their own places in `out` or, if `packed`, to its front."""
    first, place, written = 0, 0, 0
    for k in range(len(descriptors)):
        table = ids_at(descriptors[k], FIELDS)
        dim, low, high = table[WIDTH], max(start, first), min(stop, first + counts[k])
        if low < high:
            wanted, rows = ids[low:high], np.empty(high - low, np.int64)
            target = out[written if packed else place + (low - first) * dim :]
            missing = find(ids_at(table[WORDS], 8 * table[BUCKETS]), table[BUCKETS], wanted, rows)
            moves.gather(floats_at(table[VALUES], 0), table[STRIDE], rows, target, dim)
            if missing:
                absent = split(rows, missing)[1]
                for i in range(missing):
                    rows[i] = wanted[absent[i]]
                    if zeros[k]:
                        moves.clear(target[absent[i] * dim : (absent[i] + 1) * dim])
                if not zeros[k]:
                    fill_initial(table, rows[:missing], absent, target, dim)
            written += (high - low) * dim
        first, place = first + counts[k], place + counts[k] * dim
    return written
