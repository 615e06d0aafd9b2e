"""One shard of a tensor."""

from collections.abc import Iterator

import numpy as np

from paramhub._spec import TensorSpec
from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, zeros
from paramhub._store.cores import in_parts
from paramhub._store.placement import tensor_range
from paramhub._store.shard import CHUNK, PART, Part, Push, Shard

_PIECE = 2**16  # values summed at a time, so that the sum stays in the cache


class TensorShard(Shard[TensorSpec]):
    """A run of blocks. `version` is the position of its last write. The state lies block by block, slot by slot."""

    def __init__(self, spec: TensorSpec, shard: int, shards: int) -> None:
        super().__init__(spec, min(spec.size, spec.block))
        self.start, stop = tensor_range(spec, shard, shards)
        self.version = 0
        self._state_start = spec.state_before(self.start)
        self.values = _zeros(stop - self.start)
        self._state = _zeros(spec.state_before(stop) - self._state_start)
        self._full_blocks = np.arange(len(self.values) // spec.block)
        self._total = np.empty(0, np.float32)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self._state.nbytes

    def check(self, ids: Ids, values: Floats) -> None:
        if len(values) != len(self.values):
            raise ValueError(f"this shard of {self.spec.name!r} has {len(self.values)} values, not {len(values)}")

    def values_of(self, ids: Ids) -> Floats:
        return self.values.copy()

    def aggregate(self, pushes: list[Push], weights: list[float]) -> tuple[Ids, Floats]:
        if len(weights) == 1:
            return pushes[0].ids, pushes[0].grads
        if len(self._total) < len(self.values):
            self._total = _zeros(len(self.values))
        factors, divisor = self.weigh(pushes, weights)

        def add_up(first: int, stop: int) -> None:
            for start in range(first * _PIECE, stop * _PIECE, _PIECE):
                total = self._total[start : start + _PIECE]
                total.fill(0)
                for push, factor in zip(pushes, factors, strict=True):
                    moves.add_scaled(push.grads[start : start + _PIECE], total, factor)
                total /= divisor

        in_parts(add_up, -(-len(self.values) // _PIECE), _PIECE)
        return pushes[0].ids, self._total

    def update(self, ids: Ids, grads: Floats, now: int) -> None:
        rule, block = self.prepare(), self.spec.block
        self.version = now
        if self.spec.rule.whole:
            if len(self.values):
                rule.whole(self.values, self._state, grads, self.spec.shape, self.t)
            return
        state_stride, done = self.spec.rule.state_width(block), len(self._full_blocks) * block

        def update_blocks(start: int, stop: int) -> None:
            blocks = self._full_blocks[start:stop]
            rule.rows(self.values, block, self._state, state_stride, blocks, grads[start * block :], block, self.t)

        if done:
            in_parts(update_blocks, len(self._full_blocks), block)
        if rest := len(self.values) - done:
            state = self._state[len(self._full_blocks) * state_stride :]
            rule.rows(self.values[done:], 0, state, 0, _FIRST, grads[done:], rest, self.t)

    def assign(self, ids: Ids, values: Floats, now: int) -> None:
        self.values[:], self.version = values, now

    def chunks(self, slot: int | None, writing_at: int | None = None) -> Iterator[tuple[Ids, Floats]]:
        for start, stored in self._runs(slot):
            rows = stored.reshape(-1, 1).copy()
            yield np.arange(self.start + start, self.start + start + len(rows)), rows
            if writing_at is not None:
                stored[:], self.version = rows.reshape(stored.shape), writing_at

    def parts(self, now: int) -> Iterator[Part]:
        for key, (first, array) in self._arrays().items():
            for start in range(0, len(array), PART):
                yield {"start": np.array([first + start], np.int64), key: array[start : start + PART]}

    def restore(self, part: Part, now: int) -> None:
        key = "values" if "values" in part else "state"
        (first, array), saved, (start,) = self._arrays()[key], part[key], part["start"].tolist()
        total = self.spec.size if key == "values" else self.spec.state_before(self.spec.size)
        if (saved.dtype.name, saved.ndim, type(start)) != ("float32", 1, int) or not 0 <= start <= total - len(saved):
            raise ValueError(f"its arrays do not fit {self.spec}")
        low, high = max(start, first), min(start + len(saved), first + len(array))
        if low < high:
            array[low - first : high - first] = saved[low - start : high - start]

    def _arrays(self) -> dict[str, tuple[int, Floats]]:
        return {"values": (self.start, self.values), "state": (self._state_start, self._state)}

    def _runs(self, slot: int | None) -> Iterator[tuple[int, Floats]]:
        """Views of the values or of a slot, each with the position in this shard where it starts."""
        if slot is None:
            yield from ((start, self.values[start : start + CHUNK]) for start in range(0, len(self.values), CHUNK))
            return
        block = self.spec.block
        self.slot_columns(slot, block)
        for start in range(0, len(self.values), block):
            state = self._state[self.spec.state_before(start) :]
            yield start, state[self.slot_columns(slot, min(block, len(self.values) - start))]


_FIRST = np.zeros(1, np.int64)


def _zeros(count: int) -> Floats:
    return zeros(count, np.float32) if count > _PIECE else np.zeros(count, np.float32)
