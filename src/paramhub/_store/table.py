"""One shard of a table."""

from collections.abc import Iterator

import numpy as np

from paramhub._jit import kernel
from paramhub._spec import TableSpec
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids
from paramhub._store.cores import JUMP, in_parts
from paramhub._store.initial import Initial
from paramhub._store.intrinsics import AHEAD, prefetch
from paramhub._store.merge import Merge
from paramhub._store.placement import positions_in_shard
from paramhub._store.rows import Rows, split
from paramhub._store.shard import CHUNK, PART, Part, Push, Shard

_FEWEST_WAITING = 2**14


class TableShard(Shard[TableSpec]):
    """Each row lies beside its optimiser state, so that an update takes one trip to memory."""

    def __init__(self, spec: TableSpec, shard: int, shards: int) -> None:
        super().__init__(spec, spec.dim)
        self._place = (shard, shards, spec.placement == "modulo")
        self._initial = Initial(spec)
        limit = None if spec.max_rows is None else (spec.max_rows + shards - 1 - shard) // shards
        self._rows = Rows(spec.dim + spec.rule.state_width(spec.dim), limit)
        # For `min_count`: in how many rounds each id that is not stored yet was pushed.
        self._waiting = Rows(1, None if limit is None else max(2 * limit, _FEWEST_WAITING))
        self._writes_what_it_read = False  # likely, if the last round was one worker's step

    def __len__(self) -> int:
        return self._rows.index.count

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes + self._waiting.nbytes

    def check(self, ids: Ids, values: Floats) -> None:
        if len(values) != len(ids) * self.spec.dim:
            raise ValueError(f"{len(ids)} rows of {self.spec.name!r} cannot have {len(values)} values")

    def pull(self, ids: Ids, out: Floats, zeros: bool = False) -> None:
        self.check(ids, out)
        dim = self.spec.dim
        found = in_parts(lambda a, b: self._gather(ids[a:b], out[a * dim : b * dim], zeros), len(ids), 2 * JUMP + dim)
        if self._writes_what_it_read:
            self._rows.remember(ids, found)

    def _gather(self, ids: Ids, out: Floats, zeros: bool) -> tuple[Ids, int]:
        dim = self.spec.dim
        rows, missing = self._rows.index.find(ids)
        moves.gather(self._rows.values, self._rows.width, rows, out, dim)
        if missing:
            _, absent = split(rows, missing)
            if zeros:
                out.reshape(-1, dim)[absent] = 0
            else:
                self._initial.fill(ids[absent], absent, out, dim)
        return rows, missing

    def values_of(self, ids: Ids) -> Floats:
        values = np.empty(len(ids) * self.spec.dim, np.float32)
        self.pull(ids, values)
        return values

    def aggregate(self, pushes: list[Push], weights: list[float]) -> tuple[Ids, Floats]:
        self._writes_what_it_read = len(pushes) == 1
        if len(weights) == 1:
            return pushes[0].ids, pushes[0].grads
        dim, merge = self.spec.dim, Merge(np.concatenate([push.ids for push in pushes]))
        factors, divisor = self.weigh(pushes, weights)
        by_row = self.spec.rule.replaces and self.spec.reduce == "mean"
        total = np.zeros((len(merge.distinct), dim), np.float32)
        divisors, start = np.zeros((len(total) if by_row else 0, 1), np.float32), 0
        for push, factor in zip(pushes, factors, strict=True):
            rows = merge.inverse[start : start + len(push.ids)]
            moves.scatter_add(push.grads, dim, rows, total.reshape(-1), factor)
            start += len(rows)
            if by_row:
                divisors[rows] += factor
        total /= divisors if by_row else divisor
        return merge.distinct, total.reshape(-1)

    def update(self, ids: Ids, grads: Floats, now: int) -> None:
        rule, dim, stride = self.prepare(), self.spec.dim, self._rows.width
        rows, absent = self._rows.find_to_write(ids, now)
        if len(absent):
            self._store(ids, rows, absent[self._admit(ids[absent], now)] if self.spec.min_count > 1 else absent, now)

        def update_rows(start: int, stop: int) -> None:
            values = self._rows.values
            rule.rows(values, stride, values[dim:], stride, rows[start:stop], grads[start * dim :], dim, self.t)

        in_parts(update_rows, len(rows), JUMP + stride)

    def assign(self, ids: Ids, values: Floats, now: int) -> None:
        rows, absent = self._rows.find_to_write(ids, now)
        if len(absent) and self._store(ids, rows, absent, now) < len(absent):
            rows, values = rows[rows >= 0], values.reshape(len(ids), -1)[rows >= 0].reshape(-1)
        moves.scatter(values, self.spec.dim, rows, self._rows.values, self._rows.width)

    def chunk(self, start: int, columns: slice) -> tuple[Ids, Floats]:
        """Copies of the stored ids and rows from row number `start` on; empty past the last."""
        stop = min(start + max(CHUNK // self.spec.dim, 1), len(self))
        return self._rows.index.ids[start:stop].copy(), self._rows.matrix(start, stop)[:, columns].copy()

    def chunks(self, slot: int | None, writing_at: int | None = None) -> Iterator[tuple[Ids, Floats]]:
        columns = slice(0, self.spec.dim)
        if slot is not None:
            in_state = self.slot_columns(slot, self.spec.dim)
            columns = slice(self.spec.dim + in_state.start, self.spec.dim + in_state.stop)
        start = 0
        while start < len(self):
            ids, rows = self.chunk(start, columns)
            yield ids, rows
            if writing_at is not None:
                self._rows.matrix(start, start + len(rows))[:, columns] = rows
            start += len(rows)

    def parts(self, now: int) -> Iterator[Part]:
        for prefix, rows in (("", self._rows), ("waiting_", self._waiting)):
            step = max(PART // (rows.width + 4), 1)
            for start in range(0, rows.index.count, step):
                yield {prefix + key: array for key, array in rows.export(start, start + step, now).items()}

    def restore(self, part: Part, now: int) -> None:
        prefix, rows = ("", self._rows) if "ids" in part else ("waiting_", self._waiting)
        ids, values = part[prefix + "ids"], part[prefix + "rows"]
        ages = part[prefix + "ages"] if rows.limit is not None else np.zeros(ids.shape, np.int64)
        found = (ids.dtype.name, ids.ndim, values.dtype.name, values.shape, ages.dtype.name, ages.shape)
        if found != ("int64", 1, "float32", (ids.size, rows.width), "int64", ids.shape):
            raise ValueError(f"its arrays do not fit {self.spec}")
        mine = positions_in_shard(ids, *self._place)
        if len(mine) < len(ids):
            ids, values, ages = ids[mine], values[mine], ages[mine]
        rows.restore(ids, values, now - ages)

    def expect(self, rows: int) -> None:
        """Makes room at once for rows that are about to be restored."""
        self._rows.reserve(rows)

    def _store(self, ids: Ids, rows: Ids, absent: Ids, now: int) -> int:
        """Stores the initial rows of `ids[absent]`, enters them in `rows`, and returns how many found room."""
        new_ids = ids[absent]
        new_rows = self._rows.add(new_ids, now)
        self._initial.fill(new_ids[: len(new_rows)], new_rows, self._rows.values, self._rows.width)
        rows[absent[: len(new_rows)]] = new_rows
        return len(new_rows)

    def _admit(self, ids: Ids, now: int) -> Ids:
        """Counts this round for ids that are not stored, and returns the positions of those that now may be."""
        rows, absent = self._waiting.find_to_write(ids, now)
        first_time = self._waiting.add(ids[absent], now)
        self._waiting.values[first_time] = 1
        return _count_again(self._waiting.values, rows, self.spec.min_count)


@kernel
def _count_again(counts: Floats, rows: Ids, enough: int) -> Ids:
    admitted, found = np.empty(len(rows), np.int64), 0
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch(counts, rows[i + AHEAD])
        if rows[i] >= 0:
            count = counts[rows[i]] + 1
            counts[rows[i]] = count * (count < enough)  # an id that leaves the table starts again
            admitted[found] = i
            found += count >= enough
    return admitted[:found]
