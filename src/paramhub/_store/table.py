"""One shard of a table."""

from collections.abc import Iterator

import numpy as np

from paramhub._core import memory
from paramhub._core.jit import kernel
from paramhub._core.spec import TableSpec
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.descriptor import TABLE
from paramhub._store.initial import Initial, fill_initial
from paramhub._store.intrinsics import AHEAD, prefetch
from paramhub._store.placement import positions_in_shard
from paramhub._store.reading import TableReader
from paramhub._store.recency import ROUND_SHIFT
from paramhub._store.rows import Rows
from paramhub._store.shard import CHUNK, Part, Shard

_FEWEST_WAITING = 2**14
_NO_IDS = np.empty(0, np.int64)


class TableShard(Shard[TableSpec]):
    """Each row lies beside its optimiser state, so that an update takes one trip to memory."""

    def __init__(self, spec: TableSpec, shard: int, shards: int) -> None:
        super().__init__(spec, spec.dim, TABLE)
        self.rows = Rows(spec.dim + spec.rule.state_width(spec.dim), self.descriptor)
        # For `min_count`, this counts the rounds that have pushed each id that is not stored yet.
        self.waiting = Rows(1)
        self.evictions = 0  # This counts the rows that `max_rows` or `expire_after` removed.
        self._shard, self._shards = shard, shards
        self.last_stamp = 0  # Each assignment within a round gets the next one.
        self._initial = Initial(spec)
        self._initial.describe(self.descriptor)
        self.respecify(spec)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.waiting.nbytes

    @property
    def stores(self) -> dict[str, Rows]:
        """The rows and the admission counts, by the prefix that their arrays have in a part."""
        return {"": self.rows, "waiting_": self.waiting}

    def respecify(self, spec: TableSpec) -> None:
        limit = None if spec.max_rows is None else (spec.max_rows + self._shards - 1 - self._shard) // self._shards
        expires, stamp = spec.expire_after is not None, self.t << ROUND_SHIFT
        self.rows.set_limit(limit, expires, stamp)
        self.waiting.set_limit(None if limit is None else max(2 * limit, _FEWEST_WAITING), expires, stamp)
        if spec.min_count == 1 and len(self.waiting):
            self.waiting.remove(np.flatnonzero(self.waiting.index.occupied(0, self.waiting.index.end)))
        super().respecify(spec)

    def enforce_limits(self) -> None:
        before = len(self)
        for store in self.stores.values():
            store.trim()
        self.evictions += before - len(self)
        self.after_round(pushed=False)

    def check(self, ids: Ids, values: Floats) -> None:
        if len(values) != len(ids) * self.spec.dim:
            raise ValueError(f"{len(ids)} rows of {self.spec.name!r} cannot have {len(values)} values")

    def contains(self, ids: Ids) -> Mask:
        return self.rows.index.find(ids)[0] >= 0

    def growth(self, ids: Ids, others: int) -> int:
        """The most bytes that a write to these distinct ids adds. See `Rows.growth` for `others`."""
        rows, absent = self.rows.index.find(ids)
        waiting = self.waiting.index.find(ids[rows < 0])[1] if self.spec.min_count > 1 else 0
        return self.rows.growth(absent, others) + self.waiting.growth(waiting, others)

    def values_of(self, ids: Ids) -> Floats:
        values = np.empty(len(ids) * self.spec.dim, np.float32)
        TableReader([self], [False]).read(np.array([len(ids)]), ids, values)
        return values

    def before_round(self, ids: Ids, rows: Ids, missing: int) -> None:
        stamp = self.last_stamp = self.t << ROUND_SHIFT
        if self.rows.trim():
            rows[:], missing = self.rows.index.find(ids)
        if len(absent := self.rows.begin_write(rows, missing, stamp)):
            admitted = absent[self._admit(ids[absent], stamp)] if self.spec.min_count > 1 else absent
            self._store(ids, rows, admitted, stamp)

    def after_round(self, pushed: bool) -> None:
        if self.spec.expire_after is not None:
            before = (self.t - self.spec.expire_after + 1) << ROUND_SHIFT
            self.evictions += self.rows.expire(before)
            self.waiting.expire(before)

    def assign(self, ids: Ids, values: Floats, now: int) -> None:
        first = self.t << ROUND_SHIFT
        stamp = self.last_stamp = min(max(self.last_stamp, first) + 1, first + (1 << ROUND_SHIFT) - 1)
        rows, absent = self.rows.find_to_write(ids, stamp)
        if len(absent) and len(self.waiting):
            self.waiting.delete(ids[absent])
        if len(absent) and self._store(ids, rows, absent, stamp) < len(absent):
            rows, values = rows[rows >= 0], values.reshape(len(ids), -1)[rows >= 0].reshape(-1)
        moves.scatter(values, self.spec.dim, rows, self.rows.values, self.rows.width)

    def delete(self, ids: Ids) -> None:
        for store in self.stores.values():
            store.delete(ids)

    def chunk(self, start: int) -> tuple[Ids, Floats, int]:
        """Copies of the ids and values from row number `start` on, and the number to go on from, or 0 at the end."""
        rows, stop = self._occupied_from(start)
        return self.rows.index.ids[rows], self.rows.matrix[rows, : self.spec.dim], stop * (stop < self.rows.index.end)

    def chunks(self, slot: int | None, writing_at: int | None = None) -> Iterator[tuple[Ids, Floats]]:
        columns = slice(0, self.spec.dim)
        if slot is not None:
            in_state = self.slot_columns(slot, self.spec.dim)
            columns = slice(self.spec.dim + in_state.start, self.spec.dim + in_state.stop)
        start = 0
        while start < self.rows.index.end:
            rows, stop = self._occupied_from(start)
            place = slice(start, stop) if len(rows) == stop - start else rows
            if len(rows):
                yield self.rows.index.ids[rows], (values := self.rows.matrix[place, columns].copy())
                if writing_at is not None:
                    self.rows.announce_write(rows)
                    self.rows.matrix[place, columns] = values
            start = stop

    def restore(self, part: Part, fresh: bool = False) -> None:
        prefix = "" if "ids" in part or "deleted" in part else "waiting_"
        store, values_only = self.stores[prefix], not self.spec.rule.code
        if prefix and values_only:
            return
        ids = part[prefix + "deleted" if prefix + "deleted" in part else prefix + "ids"]
        if (ids.dtype.name, ids.ndim) != ("int64", 1):
            raise ValueError(f"its ids do not fit {self.spec}")
        if prefix + "deleted" in part:
            store.delete(ids)
            return
        values = part[prefix + "rows"]
        if values_only and values.ndim == 2:
            values = values[:, : store.width]
        ages = part[prefix + "ages"] if store.recency else np.zeros(ids.shape, np.int64)
        found = (values.dtype.name, values.shape, ages.dtype.name, ages.shape)
        if found != ("float32", (ids.size, store.width), "int64", ids.shape):
            raise ValueError(f"its arrays do not fit {self.spec}")
        if len(mine := self.own_positions(ids)) < len(ids):
            ids, values, ages = ids[mine], values[mine], ages[mine]
        if fresh:
            memory.require(store.growth(len(ids), 0))
        store.restore(ids, values, stamps := (self.t << ROUND_SHIFT) - ages, fresh)
        self.last_stamp = int(stamps.max(initial=self.last_stamp))

    def take_values(self, other: "TableShard") -> None:
        """Copies the rows and admission counts of another table, with their ages but without its rule's state."""
        self.expect(len(other))
        for part, store in (("values", self.rows), ("waiting", self.waiting)):
            start = None
            while start != 0:
                values, ids, ages, start = other.read_part(part, start or 0)
                if len(ids):
                    store.restore(ids, values, self._stamps(ids, ages), fresh=True)
        self.last_stamp = other.last_stamp + (self.t - other.t << ROUND_SHIFT)
        self.enforce_limits()

    def read_part(self, part: str, start: int) -> tuple[Floats, Ids, Ids, int]:
        store, columns = self._place_of(part)
        stop = min(start + max(CHUNK // store.width, 1), store.index.end)
        rows = start + np.flatnonzero(store.index.occupied(start, stop)) if start < stop else _NO_IDS
        ages = (self.t << ROUND_SHIFT) - store.recency.stamps.array[rows] if store.recency else _NO_IDS
        return store.matrix[rows, columns], store.index.ids[rows], ages, stop * (stop < store.index.end)

    def check_part(self, part: str, ids: Ids, values: Floats, ages: Ids) -> None:
        columns = self._place_of(part)[1]
        if len(values) != len(ids) * (columns.stop - columns.start) or len(ages) not in (0, len(ids)):
            raise ValueError(f"the {part} that was sent for {self.spec.name!r} does not fit {self.spec}")

    def replace_part(self, part: str, ids: Ids, values: Floats, ages: Ids, rounds: int, now: int) -> None:
        store, columns = self._place_of(part)
        matrix = values.reshape(len(ids), columns.stop - columns.start)
        if part == "state":
            self.clear_state(rounds)
            self._set_state(ids, matrix, ages)
            return
        kept = store.index.occupied(0, store.index.end)
        rows = store.index.find(ids)[0]
        kept[rows[rows >= 0]] = False
        store.remove(np.flatnonzero(kept))
        if part == "values":
            self.assign(ids, values, now)
        elif len(ids) and self.spec.min_count > 1:
            store.restore(ids, matrix, self._stamps(ids, ages), fresh=False)

    def clear_state(self, rounds: int) -> None:
        """Zeroes the state of every row, and counts the rounds on from this number. Rows keep their ages."""
        shift = rounds - self.t << ROUND_SHIFT
        for store in self.stores.values():
            store.announce_write(rows := np.flatnonzero(store.index.occupied(0, store.index.end)))
            if store.recency:
                store.recency.restore(rows, store.recency.stamps.array[rows] + shift)
        self.rows.matrix[:, self.spec.dim :] = 0
        self.t, self.last_stamp = rounds, self.last_stamp + shift

    def own_positions(self, ids: Ids) -> Ids:
        return positions_in_shard(ids, self._shard, self._shards, self.spec.placement == "modulo")

    def expect(self, rows: int) -> None:
        """Makes room at once for rows that are about to be restored."""
        self.rows.reserve(rows)

    def _needs_hooks(self) -> bool:
        return bool(self.rows.observers or self.rows.recency or self.spec.min_count > 1)

    def _place_of(self, part: str) -> tuple[Rows, slice]:
        dim = self.spec.dim
        if part == "waiting":
            return self.waiting, slice(0, 1)
        return self.rows, slice(0, dim) if part == "values" else slice(dim, self.rows.width)

    def _stamps(self, ids: Ids, ages: Ids) -> Ids:
        """The stamps of rows that have these ages or, with none, of rows that were written in this round."""
        return (self.t << ROUND_SHIFT) - (ages if len(ages) else np.zeros_like(ids))

    def _set_state(self, ids: Ids, state: Floats, ages: Ids) -> None:
        """An id that is not stored gets its initial row, unless its state is all zeros."""
        rows = self.rows.index.find(ids)[0]
        if len(absent := np.flatnonzero((rows < 0) & state.any(1))):
            self._store(ids, rows, absent, self.t << ROUND_SHIFT)
            rows = self.rows.index.find(ids)[0]  # At the limit, the new rows have evicted others.
        stored = rows >= 0
        self.rows.matrix[rows[stored], self.spec.dim :] = state[stored]
        if self.rows.recency and len(ages):
            self.rows.recency.restore(rows[stored], stamps := self._stamps(ids, ages)[stored])
            self.last_stamp = int(stamps.max(initial=self.last_stamp))

    def _occupied_from(self, start: int) -> tuple[Ids, int]:
        stop = max(min(start + max(CHUNK // self.spec.dim, 1), self.rows.index.end), start)
        return start + np.flatnonzero(self.rows.index.occupied(start, stop)), stop

    def _store(self, ids: Ids, rows: Ids, absent: Ids, stamp: int) -> int:
        """Stores the initial rows of `ids[absent]`, enters them in `rows`, and returns how many found room."""
        new_ids, before = ids[absent], len(self)
        new_rows = self.rows.add(new_ids, stamp)
        self.evictions += before + len(new_rows) - len(self)
        fill_initial(self.address, new_ids[: len(new_rows)], new_rows, self.rows.values, self.rows.width)
        rows[absent[: len(new_rows)]] = new_rows
        return len(new_rows)

    def _admit(self, ids: Ids, stamp: int) -> Ids:
        """Counts this round for ids that are not stored, and returns the positions of those that now may be."""
        rows, absent = self.waiting.find_to_write(ids, stamp)
        admitted = _count_again(self.waiting.values, rows, self.spec.min_count)
        self.waiting.remove(rows[admitted])
        first_time = self.waiting.add(ids[absent], stamp)
        self.waiting.values[first_time] = 1
        return admitted


@kernel
def _count_again(counts: Floats, rows: Ids, enough: int) -> Ids:
    admitted, found = np.empty(len(rows), np.int64), 0
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch(counts, rows[i + AHEAD])
        if rows[i] >= 0:
            counts[rows[i]] += 1
            admitted[found] = i
            found += counts[rows[i]] >= enough
    return admitted[:found]
