"""One round's work on any number of tables: grouping the steps by id, finding the rows, and storing the new ones."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from paramhub._core.jit import brief_kernel, inline_with_arrays, kernel
from paramhub._store.arrays import Ids
from paramhub._store.cores import JUMP, SLICES, in_parts, threads
from paramhub._store.descriptor import MEAN, SUM, Record, Records, floats_at, ids_at, record_type, table_at, view_ids
from paramhub._store.index import find, insert
from paramhub._store.initial import fill_initial
from paramhub._store.intrinsics import array_at, empty, mix, pointer, scaled, zeros
from paramhub._store.jobs import JOB, TERM, TERM_WORDS
from paramhub._store.merge import number_distinct
from paramhub._store.pushes import Pushes, by_handle, of_round

_WORK = record_type(
    "table_at",
    *("first", "stop"),  # the table's part of the order of pushes
    *("count", "ids_at"),  # its ids: first those of all its pushes, and after grouping the distinct ones
    "rows_at",  # the row number of each id, or -1
    *("grads_at", "heads_at", "terms_at"),  # as in `JOB`
    "known",  # which of the row numbers the steps' pulls have found
    "missing",  # the ids without a row that Python must store
    "appended",  # the new rows at the table's end, which still lack their values
)
_NO_ROWS, _SOME_ROWS, _ALL_ROWS = range(3)
_MANY_IDS = 2**16  # From here on, it pays to share the grouping of one table among the cores.
_ID_COST = JUMP // 2


class TableRound:
    """Has a record of work for each table. Making it only reads the tables, so others may read them meanwhile.

    Args:
        weights: The weight of each step and then their sum, or empty if the round's one step is used as it is.
    """

    JOBS_EACH = 1

    def __init__(self, descriptors: Ids, handles: Ids, steps: Sequence[Pushes], weights: np.ndarray) -> None:
        pushes, self._weights = of_round([step.tables for step in steps]), weights
        order, spans = by_handle(pushes, handles)
        work, self._scratch, ids, most = _plan(descriptors, pushes, order, spans, len(weights) > 0)
        self._work, tables = work, len(work)
        if len(weights) and most >= _MANY_IDS and most * threads() > 1.5 * ids:
            in_parts(functools.partial(_list_terms, work, pushes, order, weights), tables, _ID_COST * ids / tables)
            in_parts(functools.partial(_link_terms, work, tables), SLICES, _ID_COST * ids / SLICES, threads())
            counts = in_parts(functools.partial(_keep_first, work), tables, _ID_COST * ids / tables)
        else:
            counts = in_parts(functools.partial(_group, work, pushes, order, weights), tables, _ID_COST * ids / tables)
        self._missing, unknown = map(sum, zip(*counts, strict=True))
        if unknown:
            absent = in_parts(functools.partial(_find_rows, work), SLICES, JUMP * unknown / SLICES, "large")
            self._missing += sum(absent)

    def store_new(self, make_room: Callable[[int, int], None], narrow: bool | None = None) -> None:
        """Appends the rows of new ids, except in tables with hooks. `make_room(k, rows)` is called for a full table.

        `narrow` is as in `fill_initial`.
        """
        if not self._missing:
            return
        work, cost = self._work, JUMP * self._missing / len(self._work)
        if any(in_parts(functools.partial(_append_new, work), len(work), cost)):
            full = [(k, rows) for k, rows in enumerate(work["missing"].tolist()) if rows]

            def grow(start: int, stop: int) -> None:
                for k, rows in full[start:stop]:
                    make_room(k, rows)
                    _append_new(work, k, k + 1)

            in_parts(grow, len(full), 3 * cost * len(work) / len(full))
        in_parts(functools.partial(_fill_new, work, narrow), self._missing, 3 * JUMP)

    def jobs(self, now: int | None = None) -> tuple[Records, Ids, int]:
        """Returns a job for each table, the running total of their costs, and how many are `hooked`.

        With `now`, which is the round's log position, each parameter counts the round. Give it only once.
        """
        return _jobs(self._work, self._weights, now is not None)

    def rows_of(self, k: int) -> tuple[Ids, Ids, int] | None:
        """Returns the arguments of `Shard.before_round`, or None if the round has nothing for this shard."""
        count, ids, rows, missing = (int(self._work[k][field]) for field in ("count", "ids_at", "rows_at", "missing"))
        return (view_ids(ids, count), view_ids(rows, count), missing) if count else None


@brief_kernel
def _plan(descriptors: Ids, pushes: Records, order: Ids, spans: Ids, sums: bool) -> tuple[Records, Ids, int, int]:
    """Returns the work, its memory, and the number of ids that were pushed in all and to any one table."""
    all_work, ids, most, words = zeros(len(descriptors), _WORK), 0, 0, 3 + TERM_WORDS if sums else 1
    for i in range(len(pushes)):
        ids += pushes[i].count
    scratch, ids = empty(ids * words, np.int64), 0
    for k in range(len(descriptors)):
        work, table = all_work[k], table_at(descriptors[k])
        work.table_at, work.rows_at = descriptors[k], np.int64(scratch.ctypes.data) + 8 * words * ids
        work.first, work.stop, work.known = spans[2 * k], spans[2 * k + 1], _ALL_ROWS
        for at in range(work.first, work.stop):
            push = pushes[order[at]]
            work.count, work.ids_at, work.grads_at = work.count + push.count, push.ids_at, push.grads_at
            if push.table_at != descriptors[k] or push.moves != table.moves:
                work.known = _NO_ROWS
            elif push.end != table.end:  # An id that was absent may have been stored since.
                work.known = min(work.known, _SOME_ROWS)
        if sums:
            work.ids_at, work.heads_at = work.rows_at + 8 * work.count, work.rows_at + 16 * work.count
            work.terms_at = work.rows_at + 24 * work.count
        ids, most = ids + work.count, max(most, work.count)
    return all_work, scratch, ids, most


@kernel
def _group(
    all_work: Records, pushes: Records, order: Ids, weights: np.ndarray, start: int, stop: int
) -> tuple[int, int]:
    """Does all three passes of grouping for one table after another, while that table's work is in the cache."""
    missing, unknown = 0, 0
    for k in range(start, stop):
        _list_terms(all_work, pushes, order, weights, k, k + 1)
        if all_work[k].stop - all_work[k].first > 1:
            _link(all_work[k], ids_at(all_work[k].ids_at, all_work[k].count), ids_at(0, 0))
        more_missing, more_unknown = _keep_first(all_work, k, k + 1)
        missing, unknown = missing + more_missing, unknown + more_unknown
    return missing, unknown


@kernel
def _list_terms(all_work: Records, pushes: Records, order: Ids, weights: np.ndarray, start: int, stop: int) -> None:
    """Joins the ids and the known rows of each table's pushes, and makes each gradient a chain of one term."""
    for k in range(start, stop):
        work, at = all_work[k], 0
        table = table_at(work.table_at)
        for number in range(work.first, work.stop):
            push = pushes[order[number]]
            count, grads_at, row_bytes = push.count, push.grads_at, 4 * table.width
            located, rows = ids_at(push.rows_at, count if work.known else 0), ids_at(work.rows_at + 8 * at, count)
            for i in range(len(located)):
                rows[i] = located[i]
            if work.heads_at:
                weight = np.float32(1 if table.reduce == SUM else weights[push.step])
                given, ids = ids_at(push.ids_at, count), ids_at(work.ids_at + 8 * at, count)
                heads, terms = (
                    ids_at(work.heads_at + 8 * at, count),
                    array_at(work.terms_at + 8 * TERM_WORDS * at, count, TERM),
                )
                for i in range(len(given)):
                    ids[i], heads[i] = given[i], 1  # Until `_keep_first`, a head says whether its id is here first.
                    terms[i].grad_at, terms[i].next, terms[i].weight = grads_at + i * row_bytes, 0, weight
            at += count


@kernel
def _link_terms(all_work: Records, tables: int, start: int, stop: int) -> None:
    """Links the terms of those ids whose hashes fall into these slices. The result does not depend on the slices."""
    for k in range(tables):
        ids = ids_at(all_work[k].ids_at, all_work[k].count)
        chosen, positions, count = empty(len(ids), np.int64), empty(len(ids), np.int64), np.uint64(0)
        for i in range(len(ids)):
            chosen[count], positions[count] = ids[i], i
            its_slice = scaled(mix(~np.uint64(ids[i])), SLICES)
            count += np.uint64((start <= its_slice) & (its_slice < stop))
        _link(all_work[k], chosen[:count], positions)


@inline_with_arrays
def _link(work: Record, ids: Ids, positions: Ids) -> None:
    """Joins the terms of equal ids, in the order of their steps. Without `positions`, the ids are all of the work's."""
    last, numbers = empty(len(ids), np.int64), empty(len(ids), np.int64)
    number_distinct(ids, last, numbers)
    heads, terms, seen = ids_at(work.heads_at, 0), array_at(work.terms_at, 0, TERM), 0
    for i in range(len(ids)):
        number, position = np.uint64(numbers[i]), positions[i] if len(positions) else i
        if numbers[i] < seen:
            terms[np.uint64(last[number])].next, heads[np.uint64(position)] = position, 0
        last[number], seen = position, max(seen, numbers[i] + 1)


@kernel
def _keep_first(all_work: Records, start: int, stop: int) -> tuple[int, int]:
    """Leaves each id once. Returns how many are known to be absent, and how many need a look-up."""
    missing, unknown = 0, 0
    for k in range(start, stop):
        work, absent = all_work[k], 0
        rows, ids, heads = ids_at(work.rows_at, 0), ids_at(work.ids_at, 0), ids_at(work.heads_at, 0)
        if work.heads_at:
            count = np.uint64(0)
            for i in range(work.count):
                is_first = heads[i]
                rows[count], ids[count], heads[count] = rows[i], ids[i], i
                count += np.uint64(is_first)
            work.count = count
        for i in range(work.count):
            absent += rows[i] < 0
        if work.known == _ALL_ROWS:
            missing += absent
        else:
            unknown += absent if work.known else work.count
    return missing, unknown


@kernel
def _find_rows(all_work: Records, start: int, stop: int) -> int:
    missing = 0
    for k in range(len(all_work)):
        work = all_work[k]
        low, high = work.count * start // SLICES, work.count * stop // SLICES
        if low == high or work.known == _ALL_ROWS:
            continue
        ids, rows = ids_at(work.ids_at + 8 * low, high - low), ids_at(work.rows_at + 8 * low, high - low)
        wanted, places, count, knows_none = empty(len(ids), np.int64), empty(len(ids), np.int64), 0, not work.known
        for i in range(len(ids)):
            pointer(wanted, 0)[count], pointer(places, 0)[count] = ids[i], i
            count += (rows[i] < 0) | knows_none
        found = empty(count, np.int64)
        missing += find(work.table_at, wanted[:count], found)
        for i in range(count):
            rows[places[i]] = found[i]
    return missing


@kernel
def _append_new(all_work: Records, start: int, stop: int) -> bool:
    """Gives new ids the next rows where a table has room and no hooks. Returns whether any lacked only room."""
    any_full = False
    for k in range(start, stop):
        work, missing = all_work[k], 0
        table, ids, rows = table_at(work.table_at), ids_at(work.ids_at, work.count), ids_at(work.rows_at, work.count)
        end, absent = table.end, empty(len(rows) + 1, np.int64)
        for i in range(len(rows)):
            pointer(absent, 0)[missing] = i
            missing += rows[i] < 0
        if missing and (table.hooked or end + missing > table.room):
            work.missing, any_full = missing, any_full or not table.hooked
        elif missing:
            new_ids = ids_at(table.ids_at + 8 * end, missing)
            for i in range(missing):
                new_ids[i], rows[absent[i]] = ids[absent[i]], end + i
                absent[i] = end + i
            insert(work.table_at, new_ids, absent)
            table.end, work.missing, work.appended = end + missing, 0, missing
    return any_full


@kernel
def _fill_new(all_work: Records, narrow: bool | None, start: int, stop: int) -> None:
    """Initialises a range of the appended rows, counted through all tables. So the cores share one table's rows too."""
    for k in range(len(all_work)):
        work, table = all_work[k], table_at(all_work[k].table_at)
        count = min(stop, work.appended) - max(start, 0)
        if count > 0:
            first, rows = table.end - work.appended + max(start, 0), empty(count, np.int64)
            for i in range(count):
                rows[i] = first + i
            ids, values = ids_at(table.ids_at + 8 * first, count), floats_at(table.values_at, 0)
            fill_initial(work.table_at, ids, rows, values, table.stride, narrow)
        start, stop = start - work.appended, stop - work.appended


@brief_kernel
def _jobs(all_work: Records, weights: np.ndarray, counts: bool) -> tuple[Records, Ids, int]:
    jobs, costs, hooked = zeros(len(all_work), JOB), zeros(len(all_work) + 1, np.int64), 0
    for k in range(len(all_work)):
        job, work, table = jobs[k], all_work[k], table_at(all_work[k].table_at)
        table.t += counts  # Every shard counts the round, even if it got no row, so that all have the same `t`.
        job.values_at, job.state_at = table.values_at, table.values_at + 4 * table.words
        job.ids_at, job.key, job.powers_at = work.ids_at, table.key, table.powers_at
        job.rows_at, job.grads_at, job.count = work.rows_at, work.grads_at, work.count
        job.heads_at, job.terms_at, job.factor = work.heads_at, work.terms_at, 1
        job.divisor = weights[-1] if len(weights) and table.reduce == MEAN else table.reduce == SUM
        job.width, job.stride, job.state_stride = table.width, table.stride, table.stride
        job.t, job.cost = table.t, JUMP + table.stride
        job.hooked = work.missing > 0 or table.hooked > 0
        costs[k + 1], hooked = costs[k] + job.count * job.cost, hooked + job.hooked
    return jobs, costs, hooked
