"""How a table stores the values of a row: as float32, in a narrower type, or as their address in a mapped file."""

from typing import NamedTuple

import numpy as np

from paramhub._core.jit import kernel
from paramhub._core.spec import Decay, Dtype
from paramhub._store import moves, narrowing
from paramhub._store.arrays import Floats, Ids
from paramhub._store.decay import STAMP_WORDS, catch_up, powers_of, set_stamps
from paramhub._store.descriptor import floats_at, ids_at
from paramhub._store.intrinsics import AHEAD, empty, part, prefetch_row
from paramhub._store.narrowing import round_to_nearest, widen_row

CODES: dict[Dtype, int] = {
    "float32": narrowing.FLOAT32,
    "bfloat16": narrowing.BFLOAT16,
    "float16": narrowing.FLOAT16,
    "int8": narrowing.INT8,
}
# NumPy has no bfloat16, so such values are held as their bits.
ARRAY_TYPES: dict[Dtype, str] = {"float32": "float32", "bfloat16": "uint16", "float16": "float16"}
_BLOCK_WORDS = 2**14
_DTYPES = {name: dtype for dtype, name in ARRAY_TYPES.items()}


class RowFormat(NamedTuple):
    """A row's values are packed into `words` of 32 bits, which lie in arrays of float32 whatever they stand for.

    With `decay`, the last of those words are the row's stamp, and `t` is the table's round.
    """

    dim: int
    dtype: Dtype
    mapped: bool = False
    decay: Decay | None = None

    @property
    def is_plain(self) -> bool:
        return self.dtype == "float32" and not (self.mapped or self.decay)

    @property
    def words(self) -> int:
        by_dtype = {"float32": self.dim, "int8": 1 + (self.dim + 3) // 4}.get(self.dtype, (self.dim + 1) // 2)
        return (2 if self.mapped else by_dtype) + (STAMP_WORDS if self.decay else 0)

    @property
    def powers_at(self) -> int:
        return powers_of(self.decay).ctypes.data if self.decay else 0

    def pack(self, values: Floats, t: int = 0) -> Floats:
        """Rounds a matrix to the nearest values that this format has."""
        if self.decay:
            return self._stamped(self._replace(decay=None).pack(values), t)
        if self.is_plain:
            return values
        packed = np.zeros((len(values), self.words), np.float32)
        if self.dtype == "int8":
            with np.errstate(all="ignore"):  # A row that is not finite gets such a scale, and so stays that way.
                packed[:, :1] = scales = np.abs(values).max(1, keepdims=True) / 127
                levels = np.rint(values / np.where(scales > 0, scales, 1)).clip(-127, 127)
                packed.view(np.int8)[:, 4 : 4 + self.dim] = levels
        else:
            _round_rows(np.ascontiguousarray(values).reshape(-1), self.dim, CODES[self.dtype], packed.reshape(-1))
        return packed

    def unpack(self, packed: Floats, t: int = 0) -> Floats:
        if self.is_plain:
            return packed
        values, source = np.empty((len(packed), self.dim), np.float32), np.ascontiguousarray(packed).reshape(-1)
        arguments = self.dim, CODES[self.dtype], int(self.mapped), self.words, self.powers_at, t
        gather_wide(source, self.words, np.arange(len(packed)), values.reshape(-1), *arguments)
        return values

    def to_array(self, packed: Floats) -> np.ndarray:
        """Returns the matrix that a saved model has for these rows."""
        return np.ascontiguousarray(np.ascontiguousarray(packed).view(ARRAY_TYPES[self.dtype])[:, : self.dim])

    def from_array(self, array: np.ndarray, stamps: Ids | None = None) -> Floats:
        """Packs a saved matrix of any type. For a mapped format, the caller must keep that array alive."""
        if self.decay:
            assert stamps is not None
            return self._stamped(self._replace(decay=None).from_array(array), stamps)
        if self.mapped:
            addresses = array.ctypes.data + array.strides[0] * np.arange(len(array))
            return addresses.view(np.float32).reshape(-1, 2)
        if (dtype := _DTYPES[array.dtype.name]) != self.dtype:
            return self.pack(widened(array))
        if dtype == "float32":
            return array
        packed = np.zeros((len(array), self.words), np.float32)
        packed.view(array.dtype)[:, : self.dim] = array
        return packed

    def _stamped(self, words: Floats, stamps: Ids | int) -> Floats:
        packed = np.empty((len(words), self.words), np.float32)
        packed[:, :-STAMP_WORDS] = words
        set_stamps(packed, stamps)
        return packed


def widened(array: np.ndarray) -> Floats:
    """Returns a saved matrix as float32."""
    if _DTYPES[array.dtype.name] == "bfloat16":
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)


@kernel
def gather_wide(
    source: Floats,
    stride: int,
    rows: Ids,
    target: Floats,
    dim: int,
    dtype: int,
    mapped: int,
    words: int,
    powers_at: int,
    t: int,
) -> None:
    """`moves.gather` for rows of any format.

    It first only copies a block of rows, as the processor waits for more of them at once in a loop that does little.
    """
    block, in_file = max(_BLOCK_WORDS // words, 1), dim if dtype == narrowing.FLOAT32 else (dim + 1) // 2
    packed = empty(min(block, len(rows)) * words, np.float32)
    addresses, apart = ids_at(packed.ctypes.data, 0), words // 2
    first_at: int = np.int64(packed.ctypes.data)  # type: ignore[assignment]
    for first in range(0, len(rows), block):
        some = part(rows, first, min(block, len(rows) - first))
        moves.gather(source, stride, some, packed, words)
        for i in range(len(some)):
            if mapped and i + AHEAD < len(some) and some[i + AHEAD] >= 0:
                prefetch_row(floats_at(addresses[(i + AHEAD) * apart], 0), 0, in_file)
            if some[i] >= 0:
                address = addresses[i * apart] if mapped else first_at + 4 * words * i
                widen_row(target, (first + i) * dim, floats_at(address, 0), 0, dim, dtype)
                if powers_at:
                    stamps = floats_at(packed.ctypes.data, 0)
                    catch_up(target, (first + i) * dim, dim, stamps, (i + 1) * words - STAMP_WORDS, powers_at, t)


@kernel
def _round_rows(values: Floats, dim: int, dtype: int, packed: Floats) -> None:
    for i in range(len(values) // dim):
        round_to_nearest(packed, i * ((dim + 1) // 2), values, i * dim, dim, dtype, 0)
