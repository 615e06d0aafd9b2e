"""A shard's descriptor: a record that tells kernels where the shard's memory is.

With the addresses of their descriptors, one kernel call serves any number of tables or tensors, so Python's cost is
paid once a request. A shard updates its descriptor whenever its memory moves.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paramhub._core.jit import inline, inline_with_arrays, kernel
from paramhub._store.arrays import Floats, Ids
from paramhub._store.intrinsics import array_at

Records = NDArray[Any]  # an array of one `record_type`
Record = Any  # one element of such an array, whose fields are attributes inside a kernel


def record_type(*fields: str, floats: tuple[str, ...] = ()) -> np.dtype:
    """Returns a type of record with int64 and float32 fields. A field whose name ends in `_at` holds an address."""
    return np.dtype([*((name, np.int64) for name in fields), *((name, np.float32) for name in floats)], align=True)


SUM, MEAN, MEAN_OF_PUSHERS = range(3)
_ANY_SHARD = (
    "values_at",
    "width",  # A row or a block has this many values.
    "reduce",  # `SUM`, `MEAN` or `MEAN_OF_PUSHERS`
    "t",  # the number of the parameter's rounds
    "hooked",  # 1 if a round must call the shard's Python methods
    "has_rule",  # 1 while the rule is compiled for its present settings
)
TABLE = record_type(
    *_ANY_SHARD,
    "stride",  # the words of 32 bits in a row with its optimiser state
    *("dtype", "mapped", "words"),  # how the values are stored, and the words that they take; see `formats.py`
    "powers_at",  # 0 unless the rows decay; see `decay.py`
    *("ids_read", "ids_unknown"),  # counts of all reads, and of the ids in them that were not stored
    *("places_at", "uses_at"),  # 0 unless some rows may be on the disk; see `paging.py`
    *("buckets_at", "buckets", "earlier_buckets", "frontier"),  # the hash index; see `index.py`
    "ids_at",  # the id of each row
    "end",  # the rows in use, including those that deletions left vacant
    "room",  # Kernels may append rows up to this number.
    "moves",  # the number of changes to the index, other than appending
    *("key", "knots_at", "knots"),  # the initial rows; see `initial.py`
)
IDS_READ_AT, IDS_UNKNOWN_AT = (TABLE.fields[name][1] for name in ("ids_read", "ids_unknown"))  # type: ignore[index]
TENSOR = record_type(
    *_ANY_SHARD,
    *("state_at", "state_stride"),  # the optimiser's state, and its values for each block
    "blocks_at",  # the numbers 0, 1, 2 and so on, by which a rule's loop addresses the blocks
    "size",  # the number of values on this shard
    "version",  # the log position of the last write
)


@inline
def table_at(address: int) -> Record:
    return array_at(address, 1, TABLE)[0]


@inline
def tensor_at(address: int) -> Record:
    return array_at(address, 1, TENSOR)[0]


@inline_with_arrays
def ids_at(address: int, count: int) -> Ids:
    return array_at(address, count, np.int64)  # type: ignore[no-any-return]


@inline_with_arrays
def floats_at(address: int, count: int) -> Floats:
    return array_at(address, count, np.float32)  # type: ignore[no-any-return]


@kernel
def view_ids(address: int, count: int) -> Ids:
    """`ids_at` for callers in Python, who must keep the memory alive."""
    return ids_at(address, count)
