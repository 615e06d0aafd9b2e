"""One shard of a tensor."""

from collections.abc import Callable, Iterator

import numpy as np

from paramhub._core.spec import TensorSpec
from paramhub._store import codec
from paramhub._store.arrays import Bytes, Floats, Ids, zeros
from paramhub._store.compiling import RowKind
from paramhub._store.descriptor import TENSOR
from paramhub._store.placement import tensor_range
from paramhub._store.shard import CHUNK, Part, Shard


class TensorShard(Shard[TensorSpec]):
    """A run of a tensor's blocks. The optimiser's state lies block by block, and within a block slot by slot.

    Below 8 bits, workers see `published`. Each round moves it towards the values by a quantised change, and the rest
    is carried to the next round. `change` is the last of these, with the version that it leads from.
    """

    def __init__(self, spec: TensorSpec, shard: int, shards: int) -> None:
        super().__init__(spec, min(spec.size, spec.block), TENSOR, RowKind())
        self.start, stop = tensor_range(spec, shard, shards)
        self._state_start = spec.state_before(self.start)
        self.values = _zeros(stop - self.start)
        self.state = _zeros(spec.state_before(stop) - self._state_start)
        self.observers: list[Callable[[], None]] = []  # Each is called before a write.
        self.remainder: Callable[[int, int], None] | None = None  # see `finish_round`
        self.published: Floats | None = None
        self.change: tuple[int, Bytes] | None = None
        self._published_version = 0
        self._blocks = np.arange(len(self.values) // spec.block + 1)
        descriptor = self.descriptor
        self._version: Ids = descriptor["version"]
        descriptor["values_at"], descriptor["size"] = self.values.ctypes.data, len(self.values)
        descriptor["state_at"], descriptor["state_stride"] = self.state.ctypes.data, spec.rule.state_width(self._width)
        descriptor["blocks_at"] = self._blocks.ctypes.data
        self.respecify(spec)

    @property
    def version(self) -> int:
        """The log position of the last write."""
        return self._version.item()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in self.arrays(published=True).values())

    def arrays(self, published: bool) -> dict[str, tuple[int, Floats]]:
        """The arrays by their key in a part, each with the position in the whole tensor's array where it starts."""
        arrays = {"values": (self.start, self.values), "state": (self._state_start, self.state)}
        if published and self.published is not None:
            arrays["published"] = self.start, self.published
        return arrays

    def respecify(self, spec: TensorSpec) -> None:
        if spec.bits >= 8:
            self.published = None
        elif self.published is None or spec.bits != self.spec.bits:
            self.published, self.change = self.values.copy(), None
        super().respecify(spec)

    def set_version(self, now: int, republish: bool = True) -> None:
        """Notes a write outside a round, such as an assignment. Workers then pull the whole tensor again."""
        self._version[0] = self._published_version = now
        self.change = None
        if republish and self.published is not None:
            self.published[:] = self.values

    def finish_round(self, start: int, stop: int) -> None:
        """Call it before reading these values, if the last round may have left a `Remainder`."""
        if remainder := self.remainder:
            remainder(start, stop)

    def check(self, ids: Ids, values: Floats) -> None:
        if len(values) != len(self.values):
            raise ValueError(f"this shard of {self.spec.name!r} has {len(self.values)} values, not {len(values)}")

    def values_of(self, ids: Ids) -> Floats:
        return self.values.copy()

    def before_round(self, ids: Ids, rows: Ids, missing: int) -> None:
        self.announce_write()

    def after_round(self, pushed: bool) -> None:
        if pushed and self.published is not None:
            code = codec.encode_blocks(self.values - self.published, self.spec.bits)
            codec.add_blocks(code, self.spec.bits, self.published)
            self.change, self._published_version = (self._published_version, code), self.version

    def remove_observer(self, observer: Callable[[], None]) -> None:
        """The list is replaced and not changed, as a write may be going through it."""
        self.observers = [each for each in self.observers if each != observer]
        self.rehook()

    def announce_write(self) -> None:
        for observer in self.observers:
            observer()

    def assign(self, ids: Ids, values: Floats, now: int) -> None:
        self.announce_write()
        self.values[:] = values
        self.set_version(now)

    def chunks(self, slot: int | None, writing_at: int | None = None) -> Iterator[tuple[Ids, Floats]]:
        try:
            for start, stored in self.runs(slot):
                positions, rows = self.chunk_of(start, stored)
                yield positions, rows
                if writing_at is not None:
                    self.announce_write()
                    stored[:] = rows.reshape(stored.shape)
        finally:
            if writing_at is not None:
                self.set_version(writing_at)

    def chunk_of(self, start: int, run: Floats) -> tuple[Ids, Floats]:
        """The positions of one of the `runs`, and a copy of its values as rows."""
        return np.arange(self.start + start, self.start + start + run.size), run.reshape(-1, 1).copy()

    def restore(self, part: Part, fresh: bool = False) -> None:
        key = next((key for key in ("values", "published") if key in part), "state")
        if key == "state" and not self.spec.rule.code:
            return
        (first, array), saved, (start,) = self.arrays(published=True)[key], part[key], part["start"].tolist()
        total = self.spec.state_before(self.spec.size) if key == "state" else self.spec.size
        if (saved.dtype.name, saved.ndim, type(start)) != ("float32", 1, int) or not 0 <= start <= total - len(saved):
            raise ValueError(f"its arrays do not fit {self.spec}")
        low, high = max(start, first), min(start + len(saved), first + len(array))
        if low < high:
            self.require(4 * (high - low) * fresh)
            array[low - first : high - first] = saved[low - start : high - start]

    def read_part(self, part: str, start: int) -> tuple[Floats, Ids, Ids, int]:
        array, nothing = self.values if part == "values" else self.state, np.empty(0, np.int64)
        return array[start : start + CHUNK].copy(), nothing, nothing, (start + CHUNK) * (start + CHUNK < len(array))

    def check_part(self, part: str, ids: Ids, values: Floats, ages: Ids) -> None:
        if part == "waiting" or len(values) != len(self.values if part == "values" else self.state):
            raise ValueError(f"the {part} that was sent for {self.spec.name!r} does not fit {self.spec}")

    def replace_part(self, part: str, ids: Ids, values: Floats, ages: Ids, rounds: int, now: int) -> None:
        if part == "values":
            self.assign(ids, values, now)
        else:
            self.announce_write()
            self.state[:], self.t = values, rounds

    def _needs_hooks(self) -> bool:
        return bool(self.observers) or self.published is not None

    def runs(self, slot: int | None) -> Iterator[tuple[int, Floats]]:
        """Views of the values or of a slot, each with the position in this shard where it starts."""
        if slot is None:
            yield from ((start, self.values[start : start + CHUNK]) for start in range(0, len(self.values), CHUNK))
            return
        block = self.spec.block
        self.slot_columns(slot, block)
        for start in range(0, len(self.values), block):
            state = self.state[self.spec.state_before(start) :]
            yield start, state[self.slot_columns(slot, min(block, len(self.values) - start))]


def _zeros(count: int) -> Floats:
    return zeros(count, np.float32) if count > 2**16 else np.zeros(count, np.float32)
