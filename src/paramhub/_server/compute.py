"""Running a user's function over a shard."""

from collections.abc import Iterable

import numpy as np

from paramhub._core import code
from paramhub._core.errors import blame
from paramhub._core.function import Function
from paramhub._protocol import values
from paramhub._protocol.queries import Compute
from paramhub._store.arrays import Bytes
from paramhub._store.scan import Chunk
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard


def compute(
    shard: AnyShard,
    query: Compute,
    arguments: Bytes,
    writing_at: int | None = None,
    chunks: Iterable[Chunk] | None = None,
) -> Bytes:
    """The encoded results of each chunk. Without `writing_at`, a writing function changes only copies.

    The `chunks` are by default the shard's as it is now.
    """
    function = code.find(query.code)
    if not isinstance(function, Function):
        raise TypeError(f"{function.__name__} is a rule, not a function")
    args, kwargs = values.decode(arguments)
    results: list[Bytes] = []
    for ids, rows in shard.chunks(query.slot, writing_at) if chunks is None else chunks:
        rows.flags.writeable = function.writes
        try:
            result = function.function(ids, rows, *args, **kwargs)
            if function.writes and not np.isfinite(rows).all():
                raise ValueError("it gave NaN or infinity")
            if function.writes and query.slot is None and isinstance(shard, TableShard):
                shard.check_range(rows)
            results.append(values.encode(result))
        except (Exception, SystemExit) as error:
            note = "Nothing was changed." if function.writes else ""
            if writing_at is not None:  # Earlier chunks, and other shards, are written by now.
                shard.partial_write = f"the function {function.__name__} passed its trial run, and then failed"
                note = shard.partial_write_report()
            raise blame(f"the function {function.__name__}", error, note) from None
    return values.join(results)
