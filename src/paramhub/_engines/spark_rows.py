"""A Spark DataFrame's rows, from the executors to the workers. The driver sees only how many there are."""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:  # Workers import this module to unpickle `load`, and these are slow to import.
    import pyarrow as pa
    from pyspark.sql import Column, DataFrame
    from pyspark.sql.types import StructField

    from paramhub._engines import Engine

Arrays = tuple[np.ndarray, ...]
_BatchId = tuple[int, int]  # A partition, and a batch's number in it.


class _Batch(NamedTuple):
    """What the driver learns of some consecutive rows."""

    batch_id: _BatchId
    rows: int
    empty_columns: Arrays  # They show the columns' types and widths.
    problem: str


@contextlib.contextmanager
def loader(frame: "DataFrame", engine: "Engine", workers: int) -> Iterator[Callable[[int, int], Arrays]]:
    """Yields `load(rank, size)`, which on a worker of this engine returns its rows as one array for each column.

    The parts are consecutive in the frame's order, and of the sizes that `np.array_split` gives.
    """
    from pyspark import StorageLevel

    from paramhub._engines.on_spark import SparkEngine

    if not isinstance(engine, SparkEngine):
        raise ValueError(
            'a Spark DataFrame needs Cluster(engine="spark"), so that its rows reach the workers without passing '
            "through the driver"
        )
    plain = frame.toDF(*(f"c{number}" for number in range(len(frame.columns))))  # Names may repeat or hold dots.
    plain = plain.select(*map(_as_numbers, plain.schema, frame.columns))
    packed = plain.mapInArrow(functools.partial(_pack, frame.columns), "batch binary, arrays binary").rdd
    packed.persist(StorageLevel.MEMORY_AND_DISK)  # It is read twice, and a frame may differ each time.
    try:
        batches: list[_Batch] = packed.map(lambda row: pickle.loads(row[0])).collect()
        _check(batches, frame.columns)
        starts = list(itertools.accumulate((batch.rows for batch in batches), initial=0))
        share, rest = divmod(starts[-1], workers)
        bounds = [rank * share + min(rank, rest) for rank in range(workers + 1)]
        cut = functools.partial(
            _cut, {batch.batch_id: start for batch, start in zip(batches, starts, strict=False)}, bounds
        )
        stdin_rdd = packed.flatMap(cut).partitionBy(workers, int).values()
        engine.context.runJob(stdin_rdd, lambda _: [], [0])  # This shuffles now, while the workers' slots are free.
        engine.stdin_rdd = stdin_rdd
        yield functools.partial(_load, bounds, batches[0].empty_columns)
    finally:
        engine.stdin_rdd = None
        packed.unpersist()


def _as_numbers(field: "StructField", name: str) -> "Column":
    from pyspark.ml.functions import vector_to_array
    from pyspark.sql import functions, types

    column, kind = functions.col(field.name), field.dataType
    if type(kind).__name__ == "VectorUDT":  # Both pyspark.ml and pyspark.mllib have one.
        return functions.when(column.isNotNull(), vector_to_array(column)).alias(field.name)
    item = kind.elementType if isinstance(kind, types.ArrayType) else kind
    if isinstance(item, types.DecimalType):
        return column.cast("double" if item is kind else "array<double>")
    if not isinstance(item, types.NumericType | types.BooleanType):
        raise TypeError(
            f"column {name!r} is of type {kind.simpleString()}, but fit takes numbers, booleans, arrays of those and "
            "vectors; select the columns to train on, and turn strings into ids with xxhash64"
        )
    return column


def _pack(names: list[str], batches: Iterable["pa.RecordBatch"]) -> Iterator["pa.RecordBatch"]:
    import pyarrow as pa
    from pyspark import TaskContext

    task = TaskContext.get()
    assert task
    for number, batch in enumerate(batch for batch in batches if batch.num_rows):
        try:
            arrays, problem = tuple(map(_to_numpy, batch.columns, names)), ""
        except ValueError as error:  # If raised here, Spark would retry the task and wrap it in a Java error.
            arrays, problem = (), str(error)
        summary = _Batch((task.partitionId(), number), batch.num_rows, tuple(array[:0] for array in arrays), problem)
        yield pa.record_batch({"batch": [pickle.dumps(summary)], "arrays": [pickle.dumps(arrays)]})


def _to_numpy(column: Any, name: str) -> np.ndarray:
    if column.null_count:
        raise ValueError(f"column {name!r} holds a null; drop or fill it, as with frame.dropna()")
    if not hasattr(column, "value_lengths"):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    lengths = np.unique(column.value_lengths().to_numpy())
    if len(lengths) > 1:
        raise ValueError(_ragged(name, lengths[0], lengths[-1]))
    return _to_numpy(column.flatten(), name).reshape(len(column), lengths[0])


def _ragged(name: str, one: int, other: int) -> str:
    return f"column {name!r} has {one} values in one row and {other} in another; all rows need the same number"


def _check(batches: list[_Batch], names: list[str]) -> None:
    if not batches:
        raise ValueError("the DataFrame has no rows")
    for batch in batches:
        if batch.problem:
            raise ValueError(batch.problem)
        for name, first, array in zip(names, batches[0].empty_columns, batch.empty_columns, strict=True):
            if first.shape != array.shape:
                raise ValueError(_ragged(name, first.shape[1], array.shape[1]))


def _cut(starts: dict[_BatchId, int], bounds: list[int], row: tuple[bytes, bytes]) -> Iterator[tuple[int, bytes]]:
    """A batch's rows for each rank that gets some, with their position in that rank's part."""
    batch, arrays = map(pickle.loads, row)
    start = starts[batch.batch_id]
    for rank, (low, high) in enumerate(itertools.pairwise(bounds)):
        if (first := max(low, start)) < (last := min(high, start + batch.rows)):
            yield rank, pickle.dumps((first - low, [array[first - start : last - start] for array in arrays]))


_loaded: list[Arrays] = []  # Standard input can be read only once, so its rows are kept.


def _load(bounds: list[int], empty_columns: Arrays, rank: int, size: int) -> Arrays:
    if not _loaded:
        missing = bounds[rank + 1] - bounds[rank]
        columns = tuple(np.empty((missing, *empty.shape[1:]), empty.dtype) for empty in empty_columns)
        with open(0, "rb", closefd=False) as stdin:
            while stdin.peek(1):
                position, arrays = pickle.load(stdin)
                for column, array in zip(columns, arrays, strict=True):
                    column[position : position + len(array)] = array
                missing -= len(arrays[0])
        if missing:
            raise ValueError("the DataFrame gave other rows when Spark computed it again; checkpoint it first")
        _loaded.append(columns)
    return _loaded[0]
