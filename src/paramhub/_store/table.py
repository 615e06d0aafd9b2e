"""One shard of a table."""

from collections.abc import Iterator

import numpy as np

from paramhub._core.jit import kernel
from paramhub._core.spec import LARGEST, TableSpec
from paramhub._store.arrays import Floats, Ids, Mask
from paramhub._store.compiling import RowKind
from paramhub._store.decay import set_stamps, stamps_in
from paramhub._store.descriptor import TABLE
from paramhub._store.formats import ARRAY_TYPES, CODES, RowFormat
from paramhub._store.initial import Initial, fill_initial
from paramhub._store.intrinsics import AHEAD, prefetch
from paramhub._store.placement import positions_in_shard
from paramhub._store.reading import TableReader
from paramhub._store.recency import ROUND_SHIFT
from paramhub._store.rows import Observer, Rows
from paramhub._store.shard import CHUNK, Part, Shard

_LEAST_SPILLED = 3  # A row of fewer words takes less memory than knowing where it is.
_FEWEST_WAITING = 2**14
_NO_IDS = np.empty(0, np.int64)


class TableShard(Shard[TableSpec]):
    """Each row lies beside its optimiser state, so that an update takes one trip to memory."""

    def __init__(self, spec: TableSpec, shard: int, shards: int, mapped: bool = False) -> None:
        """A `mapped` table only notes where the rows of its parts are, and keeps those arrays alive."""
        super().__init__(spec, spec.dim, TABLE, RowKind(spec.dtype, spec.decay is not None))
        self.format = RowFormat(spec.dim, spec.dtype, mapped, spec.decay)
        self.rows = Rows(self.format.words + spec.rule.state_width(spec.dim), self.descriptor)
        self.descriptor[["dtype", "mapped", "words"]] = CODES[spec.dtype], mapped, self.format.words
        self.descriptor["powers_at"], self.is_narrow = self.format.powers_at, spec.dtype != "float32"
        self.spillable = self.rows if self.rows.width >= _LEAST_SPILLED else None
        self._values, self._state = slice(0, self.format.words), slice(self.format.words, self.rows.width)
        self._mapped: list[np.ndarray] = []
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

    def like(self, spec: TableSpec) -> "TableShard":
        """An empty shard of the same place and round."""
        shard = TableShard(spec, self._shard, self._shards)
        shard.t, shard.partial_write = self.t, self.partial_write
        return shard

    def remove_observer(self, observer: Observer) -> None:
        """The lists are replaced and not changed, as a write may be going through one."""
        for store in self.stores.values():
            store.observers = [each for each in store.observers if each is not observer]
        self.rehook()

    def enforce_limits(self) -> None:
        before = len(self)
        for store in self.stores.values():
            store.trim()
        self.evictions += before - len(self)
        self.after_round(pushed=False)

    def check(self, ids: Ids, values: Floats) -> None:
        if len(values) != len(ids) * self.spec.dim:
            raise ValueError(f"{len(ids)} rows of {self.spec.name!r} cannot have {len(values)} values")
        self.check_range(values)

    def check_range(self, values: Floats) -> None:
        largest = LARGEST.get(self.spec.dtype)
        if largest and max(values.max(initial=0), -values.min(initial=0)) > largest:
            raise ValueError(f"{self.spec.name!r} is stored as {self.spec.dtype}, which ends at ±{largest:g}")

    def disk_use(self) -> tuple[int, int, int]:
        """The bytes of its file, the ids that were read, and the rows that had to come from the disk."""
        paging = self.rows.paging
        return paging.file.nbytes if paging else 0, self.descriptor["ids_read"].item(), paging.misses if paging else 0

    def has_layout_of(self, other: "TableShard") -> bool:
        return (self.format, self.rows.width) == (other.format, other.rows.width)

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
        if self.rows.paging:
            rows[:] = self.rows.slots(rows)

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
        self.rows.put(rows, self.format.pack(values.reshape(-1, self.spec.dim), self.t))

    def delete(self, ids: Ids) -> None:
        for store in self.stores.values():
            store.delete(ids)

    def chunk(self, start: int) -> tuple[Ids, Floats, int]:
        """Copies of the ids and values from row number `start` on, and the number to go on from, or 0 at the end."""
        rows, stop = self._occupied_from(start)
        return self.rows.index.ids[rows], self._values_in(rows), stop * (stop < self.rows.index.end)

    @property
    def rows_a_chunk(self) -> int:
        return max(CHUNK // self.spec.dim, 1)

    def columns_of(self, slot: int | None) -> tuple[RowFormat, slice]:
        """How and where a row has its values, or a slot."""
        if slot is None:
            return self.format, self._values
        start, stop, _ = self.slot_columns(slot, self.spec.dim).indices(self.rows.width)
        return RowFormat(stop - start, "float32"), slice(self._state.start + start, self._state.start + stop)

    def chunks(self, slot: int | None, writing_at: int | None = None) -> Iterator[tuple[Ids, Floats]]:
        (format, columns), start = self.columns_of(slot), 0
        while start < self.rows.index.end:
            rows, start = self._occupied_from(start)
            if len(rows):
                if writing_at is not None:
                    self.rows.slots(rows)  # This spares cold rows a second read.
                yield self.rows.index.ids[rows], (values := format.unpack(self.rows.take(rows, columns), self.t))
                if writing_at is not None:
                    self.rows.announce_write(rows)
                    self.rows.put(rows, format.pack(values, self.t), columns.start)

    def saved_form(self, matrix: Floats) -> Part:
        """Returns the arrays that a part has for these stored rows."""
        if self.format.is_plain:
            return {"rows": matrix}
        values, state = self.format.to_array(matrix[:, self._values]), matrix[:, self._state]
        part = {"rows": values, "state": state.copy()} if self.is_narrow else {"rows": np.hstack([values, state])}
        return part | {"decayed": stamps_in(matrix[:, self._values])} if self.spec.decay else part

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
        ages = part[prefix + "ages"] if store.recency else np.zeros(ids.shape, np.int64)
        values = part[prefix + "rows"] if prefix else self._stored_form(part)
        found = (values.dtype.name, values.shape, ages.dtype.name, ages.shape)
        if found != ("float32", (ids.size, store.width), "int64", ids.shape):
            raise ValueError(f"its arrays do not fit {self.spec}")
        if len(mine := self.own_positions(ids)) < len(ids):
            ids, values, ages = ids[mine], values[mine], ages[mine]
        if fresh:
            self.require(store.growth(len(ids), 0))
        store.restore(ids, values, stamps := (self.t << ROUND_SHIFT) - ages, fresh)
        self.last_stamp = int(stamps.max(initial=self.last_stamp))

    def take_values(self, other: "TableShard", with_state: bool = False) -> None:
        """Copies the rows and admission counts of another table, with their ages."""
        self.expect(len(other))
        for part, store in (("values", self.rows), ("waiting", self.waiting)):
            start = None
            while start != 0:
                state = other.read_part("state", start or 0)[:1] if with_state and part == "values" else ()
                values, ids, ages, start = other.read_part(part, start or 0)
                if len(ids):
                    values = np.hstack([self.format.pack(values, self.t), *state]) if part == "values" else values
                    store.restore(ids, values, self._stamps(ids, ages), fresh=True)
        self.last_stamp = other.last_stamp + (self.t - other.t << ROUND_SHIFT)
        self.enforce_limits()

    def read_part(self, part: str, start: int) -> tuple[Floats, Ids, Ids, int]:
        store, columns = self._place_of(part)
        stop = min(start + max(CHUNK // store.width, 1), store.index.end)
        rows = start + np.flatnonzero(store.index.occupied(start, stop)) if start < stop else _NO_IDS
        ages = (self.t << ROUND_SHIFT) - store.recency.stamps.array[rows] if store.recency else _NO_IDS
        values = self._values_in(rows) if part == "values" else store.take(rows, columns)
        return values, store.index.ids[rows], ages, stop * (stop < store.index.end)

    def check_part(self, part: str, ids: Ids, values: Floats, ages: Ids) -> None:
        if len(values) != len(ids) * self._width_of(part) or len(ages) not in (0, len(ids)):
            raise ValueError(f"the {part} that was sent for {self.spec.name!r} does not fit {self.spec}")
        if part == "values":
            self.check_range(values)

    def replace_part(self, part: str, ids: Ids, values: Floats, ages: Ids, rounds: int, now: int) -> None:
        store, matrix = self._place_of(part)[0], values.reshape(len(ids), self._width_of(part))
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
            for piece in store.pieces(store.index.end):
                store.announce_write(
                    rows := piece.start + np.flatnonzero(store.index.occupied(piece.start, piece.stop))
                )
                if store.recency:
                    store.recency.restore(rows, store.recency.stamps.array[rows] + shift)
                if store is self.rows and self.spec.decay:
                    set_stamps(packed := store.take(rows, self._values), stamps_in(packed) + rounds - self.t)
                    store.put(rows, packed)
                if store is self.rows and self._width_of("state"):
                    store.put(rows, np.zeros((len(rows), self._width_of("state")), np.float32), self._state.start)
        self.t, self.last_stamp = rounds, self.last_stamp + shift

    def own_positions(self, ids: Ids) -> Ids:
        return positions_in_shard(ids, self._shard, self._shards, self.spec.placement == "modulo")

    def expect(self, rows: int) -> None:
        """Makes room at once for rows that are about to be restored."""
        (self.rows.index if self.rows.settle else self.rows).reserve(rows)

    def _needs_hooks(self) -> bool:
        return bool(self.rows.observers or self.rows.recency or self.rows.paging or self.spec.min_count > 1)

    def _place_of(self, part: str) -> tuple[Rows, slice]:
        if part == "waiting":
            return self.waiting, slice(0, 1)
        return self.rows, self._values if part == "values" else self._state

    def _width_of(self, part: str) -> int:
        return {"values": self.spec.dim, "state": self._state.stop - self._state.start}.get(part, 1)

    def _values_in(self, rows: Ids) -> Floats:
        return self.format.unpack(self.rows.take(rows, self._values), self.t)

    def _stored_form(self, part: Part) -> Floats:
        """The inverse of `saved_form`, for a part of any type. A table with no rule leaves the state out."""
        rows, dim = part["rows"], self.spec.dim
        if rows.ndim != 2 or rows.shape[1] < dim or rows.dtype.name not in ARRAY_TYPES.values():
            raise ValueError(f"its arrays do not fit {self.spec}")
        if self.format.mapped:
            self._mapped.append(rows)
        if self.spec.rule.code and self.format.is_plain:
            return rows
        values = self.format.from_array(rows[:, :dim], part.get("decayed"))
        return np.hstack([values, part.get("state", rows[:, dim:])]) if self.spec.rule.code else values

    def _stamps(self, ids: Ids, ages: Ids) -> Ids:
        """The stamps of rows that have these ages or, with none, of rows that were written in this round."""
        return (self.t << ROUND_SHIFT) - (ages if len(ages) else np.zeros_like(ids))

    def _set_state(self, ids: Ids, state: Floats, ages: Ids) -> None:
        """An id that is not stored gets its initial row, unless its state is all zeros."""
        rows = self.rows.index.find(ids)[0]
        if len(absent := np.flatnonzero((rows < 0) & state.any(1))):
            self._store(ids, rows, absent, self.t << ROUND_SHIFT)
            rows = self.rows.index.find(ids)[0]  # At the limit, the new rows have evicted others.
            new = rows[absent][rows[absent] >= 0]
            self.rows.put(new, self.format.pack(self._values_in(new), self.t))  # This gives them a stamp.
        stored = rows >= 0
        self.rows.put(rows[stored], state[stored], self._state.start)
        if self.rows.recency and len(ages):
            self.rows.recency.restore(rows[stored], stamps := self._stamps(ids, ages)[stored])
            self.last_stamp = int(stamps.max(initial=self.last_stamp))

    def _occupied_from(self, start: int) -> tuple[Ids, int]:
        stop = max(min(start + self.rows_a_chunk, self.rows.index.end), start)
        return start + np.flatnonzero(self.rows.index.occupied(start, stop)), stop

    def _store(self, ids: Ids, rows: Ids, absent: Ids, stamp: int) -> int:
        """Stores the initial rows of `ids[absent]`, enters them in `rows`, and returns how many found room."""
        new_ids, before = ids[absent], len(self)
        new_rows = self.rows.add(new_ids, stamp)
        self.evictions += before + len(new_rows) - len(self)
        slots, narrow = self.rows.slots(new_rows), self.is_narrow or None
        fill_initial(self.address, new_ids[: len(new_rows)], slots, self.rows.values, self.rows.width, narrow)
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
