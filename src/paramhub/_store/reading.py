"""Reading rows of any number of tables in one kernel call."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from paramhub._core import limits
from paramhub._core.jit import brief_kernel, kernel
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.cores import JUMP, Parts, in_parts
from paramhub._store.descriptor import IDS_READ_AT, IDS_UNKNOWN_AT, Records, floats_at, table_at
from paramhub._store.formats import gather_wide
from paramhub._store.index import find
from paramhub._store.initial import fill_initial
from paramhub._store.intrinsics import clear_row, count_up, empty, part
from paramhub._store.paging import find_slots
from paramhub._store.pushes import LOCATION

if TYPE_CHECKING:
    from paramhub._store.pager import Pager
    from paramhub._store.table import TableShard

_MOST_IDS = limits.IDS_PER_CALL
_FEW_IDS = 1024  # Fewer ids than this are not worth sharing among cores.
_COLD_WORDS = 1 << 20  # A read takes at most about this many from the disk at a time.
_NO_ROWS = np.empty(0, np.int64)


class Piece(NamedTuple):
    """A number of an output's values, and the function that writes them to an array of that size."""

    size: int
    fill: Callable[[Floats], None]


class Located:
    """Where a read found its ids. A step mostly pushes to the ids that it has pulled, which then need no look-up.

    `locations` has a `LOCATION` for each table.
    """

    def __init__(self, reader: "TableReader", counts: Ids, ids: Ids) -> None:
        self._reader = reader  # This keeps other tables from getting the addresses of its descriptors.
        self._counts, self._ids = counts.copy(), ids.copy()
        self.rows = np.empty(len(ids), np.int64)
        self.locations = _locations(reader._descriptors, counts, self.rows)
        self.complete = False
        self.departures = reader._pager.departures if reader._pager else 0

    def describes(self, counts: Ids, ids: Ids) -> bool:
        return self.complete and _equal(self._counts, counts) and _equal(self._ids, ids)


class TableReader:
    """Reads a fixed list of tables. A request has `counts[k]` ids of each table k in turn, and gets their rows."""

    def __init__(self, tables: Sequence["TableShard"], zeros: Sequence[bool], pager: "Pager | None" = None) -> None:
        """The `pager` admits the cold rows that are read."""
        self._tables, self._pager = tables, pager  # This keeps their memory alive if a table is dropped.
        self._may_spill = any(table.rows.settle for table in tables)
        self._is_plain = not self._may_spill and all(table.format.is_plain for table in tables)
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

    @property
    def needs_no_disk(self) -> bool:
        return not (self._may_spill and any(table.rows.paging for table in self._tables))

    def read(self, counts: Ids, ids: Ids, out: Floats, located: Located | None = None, parts: Parts = "large") -> None:
        self._read(counts, ids, located, parts, 0, len(ids), 0, out)

    def pieces(
        self, counts: Ids, ids: Ids, most: int, located: Located | None = None, parts: Parts = "large"
    ) -> list[Piece]:
        """Cuts a `read` into pieces of at most this many values, which must be filled in turn."""
        cuts, first, place = [(0, 0)], 0, 0  # Each cut has the number of ids before it, and that of their values.
        for count, dim in zip(counts.tolist(), self.widths, strict=True):
            while (fitting := (cuts[-1][1] + most - place) // dim) < count:
                cuts.append((first + fitting, place + fitting * dim))
            first, place = first + count, place + count * dim
        return [
            Piece(end - origin, functools.partial(self._read, counts, ids, located, parts, start, stop, origin))
            for (start, origin), (stop, end) in itertools.pairwise([*cuts, (first, place)])
        ]

    def _read(
        self,
        counts: Ids,
        ids: Ids,
        located: Located | None,
        parts: Parts,
        start: int,
        stop: int,
        origin: int,
        out: Floats,
    ) -> None:
        found = located.rows if located else np.empty(len(ids), np.int64) if self._may_spill else _NO_ROWS
        cold = None if self._is_plain else np.zeros(len(self._tables), np.bool)
        work = functools.partial(read_rows, self._descriptors, self._zeros, counts, ids, found, cold, out, origin)
        if (count := stop - start) < _FEW_IDS:
            work(start, stop)
        else:
            in_parts(lambda low, high: work(start + low, start + high), count, 2 * JUMP + len(out) // count, parts)
        if self._may_spill and cold is not None and cold.any():
            self._read_cold(counts, found, cold, out, slice(start, stop))
        if located:
            located.complete = stop == len(ids)

    def _read_cold(self, counts: Ids, found: Ids, cold: Mask, out: Floats, span: slice) -> None:
        """Fills in the rows that are on the disk. `out` has the rows of this span of the request."""
        edges = np.append(0, np.cumsum(counts)).clip(*span.indices(len(found))[:2])
        places = np.append(0, np.cumsum(np.diff(edges) * self.dims))
        for k in np.flatnonzero(cold).tolist():
            table, rows = self._tables[k], found[edges[k] : edges[k + 1]]
            paging = table.rows.paging
            assert paging
            target = out[places[k] : places[k + 1]].reshape(len(rows), -1)
            for start in range(0, len(rows), step := max(_COLD_WORDS // table.rows.width, 1024)):
                if not (some := paging.cold_among(piece := rows[start : start + step])):
                    continue
                matrix = self._pager.fetch(some, needed=False) if self._pager else some.read()
                at, numbers = paging.positions_of(piece, some)
                target[start + at] = table.format.unpack(matrix[numbers, : table.format.words], table.t)


@kernel
def _equal(these: Ids, those: Ids) -> bool:
    differences = len(these) ^ len(those)
    for i in range(0 if differences else len(these)):
        differences |= these[i] ^ those[i]
    return differences == 0


@brief_kernel
def _locations(descriptors: Ids, counts: Ids, rows: Ids) -> Records:
    locations, first = empty(len(descriptors), LOCATION), 0
    for k in range(len(descriptors)):
        location, table = locations[k], table_at(descriptors[k])
        location.rows_at, location.table_at = rows.ctypes.data + 8 * first, descriptors[k]
        location.end, location.moves = table.end, table.moves
        first += counts[k]
    return locations  # type: ignore[no-any-return]


@brief_kernel
def count_values(dims: Ids, counts: Ids, ids: int) -> int:
    """The values in `counts[k]` rows of each dim, or -1 unless the counts add up to `ids`."""
    values = 0
    for k in range(min(len(dims), len(counts))):
        if not 0 <= counts[k] <= _MOST_IDS:
            return -1
        values, ids = values + counts[k] * dims[k], ids - counts[k]
    return values if ids == 0 and len(dims) == len(counts) else -1


@kernel
def read_rows(
    descriptors: Ids,
    zeros: Mask,
    counts: Ids,
    ids: Ids,
    found: Ids,
    cold: Mask | None,
    out: Floats,
    origin: int,
    start: int,
    stop: int,
) -> None:
    """Reads `ids[start:stop]`. `out` has the values of all ids' rows, but for the first `origin` values.

    Their row numbers go to `found`, unless it is empty. Rows that are on the disk are left out, and their tables are
    marked in `cold`. That is None if all tables hold float32 in memory, which spares them the compiling of the rest.
    """
    first, place = 0, -origin
    for k in range(len(descriptors)):
        table = table_at(descriptors[k])
        dim, low, high = table.width, max(start, first), min(stop, first + counts[k])
        if low < high:
            wanted, own = part(ids, low, high - low), empty(high - low, np.int64)
            rows = part(found, low, high - low) if len(found) else own
            target = part(out, place + (low - first) * dim, 0)
            missing = find(descriptors[k], wanted, rows)
            if cold is None:
                moves.gather(floats_at(table.values_at, 0), table.stride, rows, target, dim)
            else:
                slots = empty(len(rows), np.int64) if table.places_at else rows
                if table.places_at and find_slots(descriptors[k], rows, slots):
                    cold[k] = True
                format = table.dtype, table.mapped, table.words, table.powers_at
                gather_wide(floats_at(table.values_at, 0), table.stride, slots, target, dim, *format, table.t)
            count_up(descriptors[k] + IDS_READ_AT, len(rows))
            if missing:
                count_up(descriptors[k] + IDS_UNKNOWN_AT, missing)
                absent, absent_ids, count = empty(missing + 1, np.int64), empty(missing, np.int64), np.uint64(0)
                for i in range(len(rows)):
                    absent[count] = i
                    count += np.uint64(rows[i] < 0)
                for i in range(missing):
                    absent_ids[i] = wanted[absent[i]]
                    clear_row(target, absent[i] * dim, dim * zeros[k])
                if not zeros[k]:
                    if cold is None:
                        fill_initial(descriptors[k], absent_ids, absent, target, dim, None)
                    else:
                        fill_initial(descriptors[k], absent_ids, absent, target, dim, False)
        first, place = first + counts[k], place + counts[k] * dim
