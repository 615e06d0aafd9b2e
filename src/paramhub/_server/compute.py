"""Running a function over a shard, beside the matching parts of the other parameters that it is given."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from paramhub import functions
from paramhub._core import code, limits
from paramhub._core.errors import blame
from paramhub._core.function import Function, require_matching
from paramhub._protocol import values
from paramhub._protocol.queries import Compute
from paramhub._server.parameters import ParameterStore
from paramhub._store import vectors
from paramhub._store.arrays import Bytes
from paramhub._store.scan import Chunk, matching
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

_OF_VECTORS = {functions.dot.key, functions.axpy.key, functions.copy.key}


def operands_of(parameters: ParameterStore, query: Compute) -> list[AnyShard]:
    operands = [parameters.get(name) for _, name in query.operands]
    for operand in operands:
        require_matching(parameters.get(query.name).spec, operand.spec)
    return operands


def takes_whole_shard(parameters: ParameterStore, query: object) -> bool:
    """Whether this is a built-in function that is as quick as a pull, and so needs no snapshot."""
    if not (isinstance(query, Compute) and query.code in _OF_VECTORS and query.slot is None):
        return False
    return len(query.operands) == 1 and isinstance(parameters.by_name.get(query.name), TensorShard)


def compute(
    parameters: ParameterStore,
    query: Compute,
    arguments: Bytes,
    writing_at: int | None = None,
    scan: Iterable[Chunk] | None = None,
) -> Bytes:
    """Returns the encoded results of each chunk. Without `writing_at`, a writing function changes only copies.

    Without a `scan`, it goes through the shard as it is now.
    """
    function = code.find(query.code)
    if not isinstance(function, Function):
        raise TypeError(f"{function.__name__} is a rule, not a function")
    args, kwargs = values.decode(arguments)
    shard, operands = (None, []) if scan else (parameters.get(query.name), operands_of(parameters, query))

    def failed(error: BaseException) -> BaseException:
        note = "Nothing was changed." if function.writes else ""
        if shard is not None and writing_at is not None:  # Earlier chunks, and other shards, are written by now.
            shard.partial_write = f"the function {function.__name__} passed its trial run, and then failed"
            note = shard.partial_write_report()
        return blame(f"the function {function.__name__}", error, note)

    def bind(others: Iterable[object]) -> None:
        for (place, _), other in zip(query.operands, others, strict=True):
            (kwargs if isinstance(place, str) else args)[place] = other

    if isinstance(shard, TensorShard) and takes_whole_shard(parameters, query):
        bind(operands)
        try:
            given = function.__signature__.bind(*args, **kwargs).arguments
            return values.join([values.encode(_on_vectors(function, shard, writing_at, **given))])
        except (TypeError, ValueError) as error:
            raise failed(error) from None
    if shard is not None:
        chunks = shard.chunks(query.slot, writing_at)
        scan = ((ids, rows, *(matching(each, ids) for each in operands)) for ids, rows in chunks)
    results: list[Bytes] = []
    for ids, rows, *others in scan or ():
        rows.flags.writeable = function.writes
        for other in others:
            other.flags.writeable = False
        bind(others)
        try:
            result = function.function(ids, rows, *args, **kwargs)
            if function.writes and not np.isfinite(rows).all():
                raise ValueError("it gave NaN or infinity")
            if function.writes and query.slot is None and isinstance(shard, TableShard):
                shard.check_range(rows)
            results.append(values.encode(result))
        except (Exception, SystemExit) as error:
            raise failed(error) from None
    return values.join(results)


def _on_vectors(
    function: Function, shard: TensorShard, writing_at: int | None, other: Any, alpha: Any = 1.0
) -> float | None:
    alpha = limits.real("alpha", alpha, -3e38, 3e38)
    if not function.writes:
        return vectors.dot(shard.values, other.values)
    if writing_at is not None:
        shard.announce_write()
    finite = vectors.combine(shard.values, other.values, alpha, function is functions.axpy, writing_at is not None)
    if writing_at is not None:
        shard.set_version(writing_at)
    if not finite:
        raise ValueError("it gave NaN or infinity")
    return None
